"""Generates docs/reference.md from the public names' docstrings: python -m tests.reference_page

A docstring has paragraphs, perhaps a list under "Arguments:" or "Fields:", and an example of `>>>` lines.
"""

import enum
import inspect
import re
from pathlib import Path
from textwrap import fill

import neuronpar
import neuronpar.testing
from neuronpar.layouts import Layout

PAGE = Path(__file__).parents[1] / "docs/reference.md"
INTRODUCTION = """\
# Reference

<!-- Generated from the docstrings by `python -m tests.reference_page`. Edit those, not this page. -->

This page has every public name, with the text that `help()` shows for it. [The Python API](api.md) says what is
public and how errors are reported, and [Layouts](layouts.md#words) defines the words. The examples run in a clone,
after `import neuronpar as npar, neuronpar.testing, numpy as np`. Those that import torch need the `train` extra.
"""
# Each section has the names of these modules of `neuronpar._EXPORTS`, or of the modules within them.
SECTIONS = {
    "Jobs on files": "jobs.convert jobs.verify jobs.inspect jobs.open_checkpoint jobs.latest_checkpoint jobs.recover",
    "Jobs in a trainer": "jobs.load_shard jobs.load_into jobs.save_shard live jobs.sync jobs.verify_shards",
    "Layouts": "layouts",
    "Parts of reports": "checkpoint.reports layouts.fitting",
    "Errors": "errors",
    "Array functions": "ops",
    "Describing an architecture": "models",
    "Drop-in replacements": "compat _core",
}
# These are what a job returns, and nobody else constructs them.
RESULTS = {"Checkpoint", "LazyTensor", "Distance", "Fit", "Health", "Mismatch", "OptimizerInfo", "TensorInfo"}


def sections():
    """By title, the public names, each with its module."""
    title_of = {module: title for title, modules in SECTIONS.items() for module in modules.split()}
    found = {title: [] for title in SECTIONS}
    for module, names in neuronpar._EXPORTS.items():
        title = title_of.get(module) or title_of[module.partition(".")[0]]
        found[title] += [(neuronpar, name) for name in names]
    return found | {"Testing": [(neuronpar.testing, name) for name in neuronpar.testing.__all__]}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("neuronpar")


def docstring(thing):
    """Its own, and not one that it inherits or that a dataclass makes up."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    return inspect.cleandoc(text or "")


def parameter(one):
    stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
    if one.default is one.empty:
        return stars + one.name
    shown = repr(one.default)
    return f"{one.name}={'...' if '<' in shown else shown}"


def signature(name, function):
    """Without annotations, whose text differs between Pythons."""
    parts = []
    for one in inspect.signature(function).parameters.values():
        if one.name == "self" or one.name.startswith("_"):
            continue
        if one.kind is one.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(parameter(one))
    return f"{name}({', '.join(parts)})"


def heading(name, thing):
    """How it is called, or what it is."""
    if not inspect.isclass(thing):
        return signature(name, thing)
    if issubclass(thing, enum.Enum):
        return f"enum {name}: {', '.join(thing.__members__)}"
    if issubclass(thing, (BaseException, neuronpar.Report)) and thing is not neuronpar.Report:
        return f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
    if name in RESULTS or thing is neuronpar.Report:
        return f"class {name}"
    mixin = neuronpar.NeuronTrainingArgumentsMixin
    if (
        issubclass(thing, mixin) and thing is not mixin
    ):  # whose other fields differ between transformers' releases
        return f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
    return signature(name, thing)


def markdown(paragraph):
    title, _, rest = paragraph.partition("\n")
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if title not in ("Arguments:", "Fields:"):
        return paragraph
    rows = [f"| {title[:-2]} | Meaning |", "| --- | --- |"]
    for entry in re.sub(r"\n {8}", " ", rest).splitlines():
        names, _, meaning = entry.strip().partition(": ")
        rows.append(f"| `{names.replace(', ', '`, `')}` | {meaning} |")
    return "\n".join(rows)


def members(cls):
    """The methods and properties that it has from neuronpar, but for those of a base that has its own entry."""
    listed = [base for base in cls.__mro__[1:] if getattr(neuronpar, base.__name__, None) is base]
    own = [base for base in cls.__mro__ if is_ours(base) and not any(issubclass(one, base) for one in listed)]
    found = {key: value for base in reversed(own) for key, value in vars(base).items()}
    for key, value in sorted(found.items()):
        if (key.startswith("_") and key != "__call__") or key in getattr(cls, "__dataclass_fields__", ()):
            continue
        if isinstance(value, property):
            yield key, docstring(value)
        elif inspect.isroutine(value):
            yield signature(key, getattr(cls, key)), inspect.getdoc(getattr(cls, key)) or ""


def entry(module, name):
    thing = getattr(module, name)
    title = f"### {name}" if module is neuronpar else f"### testing.{name}"
    if not is_ours(thing):
        return f"{title}\n\nThis is `{thing.__module__}.{thing.__name__}`, under the name that optimum-neuron gives it."
    call = fill(heading(name, thing), 100, subsequent_indent="    ", break_on_hyphens=False)
    parts = [title, f"```text\n{call}\n```", *map(markdown, docstring(thing).split("\n\n"))]
    if inspect.isclass(thing) and not issubclass(thing, (Layout, enum.Enum)):
        lines = [f"- `{key}`: {' '.join(text.split())}".removesuffix(": ") for key, text in members(thing)]
        parts += ["\n".join(lines)] if lines else []
    return "\n\n".join(parts)


def page():
    parts = [INTRODUCTION.strip()]
    for title, names in sections().items():
        parts += [f"## {title}", *(entry(module, name) for module, name in names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
