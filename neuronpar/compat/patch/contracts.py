"""Compares an upstream definition, read from its source, with the object that would replace it.

Ours may offer more. It must take the same fields and parameters, in the same order and with the same
defaults, and have every public method and constant. What a function's body does cannot be compared.
"""

import ast
import dataclasses
import inspect
from collections.abc import Iterator
from enum import Enum
from typing import Any

Definition = ast.ClassDef | ast.FunctionDef
_UNKNOWN = object()  # no default, or one that is not a literal
_Parameters = list[tuple[str, Any]]


def definitions(source: bytes) -> dict[str, Definition]:
    return {node.name: node for node in ast.parse(source).body if isinstance(node, Definition)}


def difference(theirs: Definition, ours: Any) -> str | None:
    """The first way in which `ours` could not stand in, as the end of a sentence about `theirs`."""
    compare = _class_differences if isinstance(theirs, ast.ClassDef) else _call_differences
    return next(compare(theirs, ours), None)  # type: ignore[arg-type]


def _class_differences(theirs: ast.ClassDef, ours: Any) -> Iterator[str]:
    constants = {
        ast.unparse(node.targets[0]): _literal(node.value)
        for node in theirs.body
        if isinstance(node, ast.Assign)
    }
    fields = [
        (node.target.id, _default(node.value, constants))
        for node in theirs.body
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    ]
    if dataclasses.is_dataclass(ours):
        yield from _order_differences(
            "field", fields, [(f.name, f.default) for f in dataclasses.fields(ours)]
        )
    for name, value in constants.items():
        if issubclass(ours, Enum):
            if name not in ours.__members__ or ours[name].value != value:
                shown = "..." if value is _UNKNOWN else repr(value)
                yield f"has the member {name} = {shown}, which neuronpar's lacks"
        elif not name.startswith("_") and value is not _UNKNOWN and getattr(ours, name, _UNKNOWN) != value:
            yield f"has the constant {name} = {value!r}, which neuronpar's lacks"
    for node in theirs.body:
        if isinstance(node, ast.FunctionDef):
            member = inspect.getattr_static(ours, node.name, None)
            member = getattr(member, "__func__", member)
            if inspect.isfunction(member):
                yield from _call_differences(node, member)
            elif member is None and not node.name.startswith("_"):
                yield f"has {node.name}, which neuronpar's lacks"


def _call_differences(theirs: ast.FunctionDef, ours: Any) -> Iterator[str]:
    positional = [argument.arg for argument in theirs.args.posonlyargs + theirs.args.args]
    defaults = [_literal(node) for node in theirs.args.defaults]
    defaults = [_UNKNOWN] * (len(positional) - len(defaults)) + defaults
    parameters = inspect.signature(ours).parameters
    named = [(name, p.default) for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    what = f"{theirs.name}() parameter"
    yield from _order_differences(what, list(zip(positional, defaults, strict=True)), named)
    for argument in theirs.args.kwonlyargs:
        if argument.arg not in parameters:
            yield f"has the {what} {argument.arg}, which neuronpar's lacks"


def _order_differences(what: str, theirs: _Parameters, ours: _Parameters) -> Iterator[str]:
    for position, (name, default) in enumerate(theirs):
        if position >= len(ours):
            yield f"has the {what} {name}, which neuronpar's lacks"
        elif name != ours[position][0]:
            yield f"has the {what} {name} where neuronpar's has {ours[position][0]}"
        elif default is not _UNKNOWN and default != ours[position][1]:
            yield f"has the {what} {name}={default!r} where neuronpar's default is {ours[position][1]!r}"


def _default(node: ast.expr | None, constants: dict[str, Any]) -> Any:
    """A field's default, which may name one of its class's constants."""
    if isinstance(node, ast.Call):  # dataclasses.field(default=...)
        node = next((keyword.value for keyword in node.keywords if keyword.arg == "default"), None)
    return constants.get(node.id, _UNKNOWN) if isinstance(node, ast.Name) else _literal(node)


def _literal(node: ast.expr | None) -> Any:
    try:
        return _UNKNOWN if node is None else ast.literal_eval(node)
    except ValueError:
        return _UNKNOWN
