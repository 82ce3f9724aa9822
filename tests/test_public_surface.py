"""The public names are a promise. After adding to them: python -m tests.test_public_surface"""

import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import neuronpar
import neuronpar.testing
from neuronpar.cli import parser
from neuronpar.layouts import Layout

PINNED = Path(__file__).with_name("public_surface.txt")


def signature(function):
    """Without annotations, whose text differs between Pythons."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("neuronpar")


def is_public(cls):
    return cls.__name__ in neuronpar.__all__ and getattr(neuronpar, cls.__name__) is cls


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + signature(thing)
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{key}" for key in thing.__members__)
    elif issubclass(thing, BaseException):
        yield f"{name} is {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        # What other libraries' base classes add is theirs to promise, and a public one of ours has its own lines.
        inherits = any(base.__module__.startswith(("transformers", "accelerate")) for base in thing.__mro__)
        yield name + ("" if inherits else signature(thing))
        public = [b for b in thing.__mro__[1:] if is_public(b)]
        own = [b for b in thing.__mro__ if is_ours(b) and not any(issubclass(one, b) for one in public)]
        members = {key: value for base in own for key, value in vars(base).items() if key[0] != "_"}
        for key in (
            ()
            if issubclass(thing, Layout)
            else sorted(members.keys() - vars(thing).get("__dataclass_fields__", {}).keys())
        ):
            yield f"{name}.{key}" + (
                signature(getattr(thing, key)) if inspect.isroutine(members[key]) else ""
            )


def commands():
    (chooser,) = parser.build()._subparsers._group_actions
    for name, command in chooser.choices.items():
        yield f"$ neuronpar {name} " + " ".join(sorted(command._option_string_actions))


def surface():
    lines = list(commands())
    for module in (neuronpar, neuronpar.testing, import_module("neuronpar.compat.optimum_neuron.v0_4")):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return [re.sub(r" at 0x\w+", "", line) for line in lines]


def test_the_names_are_the_pinned_ones():
    pinned = {line.partition("(")[0].partition(" ")[0] for line in PINNED.read_text().splitlines()}
    assert {name.split(".")[1] for name in pinned - {"$"}} == {*neuronpar.__all__, "testing", "compat"}


@pytest.mark.torch
def test_the_signatures_are_the_pinned_ones():
    for needed in ("torch", "transformers", "accelerate"):
        pytest.importorskip(needed)
    assert surface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
