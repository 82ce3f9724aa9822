"""The layouts' options as flags, and a layout from those that were given."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields
from typing import Any

from neuronpar.errors import LayoutError
from neuronpar.layouts import LAYOUTS, Layout
from neuronpar.layouts.base import Option


def add(
    convert: argparse.ArgumentParser, consolidate: argparse.ArgumentParser, readers: Iterable[Any]
) -> None:
    writable = [name for name, layout in LAYOUTS.items() if layout.writable]
    convert.add_argument("--to", choices=writable, default="hf", help="the layout (default: hf)")
    groups: dict[str, Any] = {}
    for name, takers in _takers().items():
        title = "with " + " or ".join(f"--to {layout}" for layout in takers)
        groups[title] = groups.get(title) or convert.add_argument_group(title)
        _add(groups[title], name, takers)
        if "hf" in takers:
            _add(consolidate, name, {"hf": takers["hf"]}, *(["-f"] if name == "format" else []))
    for parser in readers:
        for layout in LAYOUTS.values():
            for name, option in layout.source_options.items():
                parser.add_argument(_flag(f"source_{name}"), choices=option.choices, help=option.help)


def take(options: dict[str, Any]) -> Layout:
    """Removes the layouts' options, and builds the one named by `to` from them."""
    to, takers = options["to"], _takers()
    given = {name: options.pop(name) for name in takers if name in options}
    for name, value in list(given.items()):
        if to in takers[name]:
            continue
        if not any(name in layout.source_options for layout in LAYOUTS.values()):
            flag = _flag(f"no_{name}" if value is False else name)
            raise LayoutError(
                f"{flag} does not apply to --to {to}; it goes with --to {' or '.join(takers[name])}"
            )
        options.setdefault(f"source_{name}", given.pop(name))  # it can only be the source's
    return LAYOUTS[to](**given)


def _takers() -> dict[str, dict[str, Field[Any]]]:
    """Each option's field in each layout that has it."""
    takers: dict[str, dict[str, Field[Any]]] = {}
    for layout in LAYOUTS.values():
        for field in fields(layout):
            takers.setdefault(field.name, {})[layout.name] = field
    return takers


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add(parser: Any, name: str, takers: Mapping[str, Field[Any]], *short: str) -> None:
    helps = {layout: _help(field) for layout, field in takers.items()}
    alike = len(set(helps.values())) == 1
    help = (
        next(iter(helps.values()))
        if alike
        else "; ".join(f"{layout}: {text}" for layout, text in helps.items())
    )
    field = next(iter(takers.values()))
    option: Option = field.metadata["option"]
    if option.least is not None:
        parser.add_argument(_flag(name), type=int, metavar="N", help=help)
    elif option.choices or option.metavar:
        metavar = option.metavar or name.upper()
        parser.add_argument(
            *short, _flag(name), choices=(alike and option.choices) or None, metavar=metavar, help=help
        )
    elif field.default is None:
        parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=help)
    elif field.default:
        parser.add_argument(_flag(f"no_{name}"), dest=name, action="store_false", help=help)
    else:
        parser.add_argument(_flag(name), action="store_true", help=help)


def _help(field: Field[Any]) -> str:
    option: Option = field.metadata["option"]
    text = f"{' or '.join(option.choices)}, {option.help}" if option.choices else option.help
    return (
        text
        if field.default is None or isinstance(field.default, bool)
        else f"{text} (default: {field.default})"
    )
