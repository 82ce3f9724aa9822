"""Replaces single methods of a class that stays in place, so that its subclasses and instances follow."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from neuronpar.compat.patch import contracts
from neuronpar.compat.patch.contracts import Definition


class Wrapper(NamedTuple):
    """Stands for a class method. `function` takes the original, then the class, then the arguments."""

    function: Callable[..., Any]

    def around(self, original: Any) -> Any:
        @functools.wraps(original.__func__)
        def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return self.function(original.__func__, cls, *args, **kwargs)

        return classmethod(method)


class MethodSwap:
    def __init__(self, owner: type, name: str, ours: Any) -> None:
        self._owner, self._name, self._original = owner, name, vars(owner)[name]
        setattr(owner, name, ours.around(self._original) if isinstance(ours, Wrapper) else ours)

    def undo(self) -> None:
        setattr(self._owner, self._name, self._original)


def with_methods(definitions: dict[str, Definition]) -> dict[str, Definition]:
    """A module's definitions, and those of its classes' methods as `Class.method`."""
    return definitions | {
        f"{name}.{node.name}": node
        for name, definition in definitions.items()
        if isinstance(definition, ast.ClassDef)
        for node in definition.body
        if isinstance(node, ast.FunctionDef)
    }


def difference(theirs: Definition, ours: Any) -> str | None:
    """`contracts.difference` for a method, which must also be bound in the same way."""
    assert isinstance(theirs, ast.FunctionDef)
    decorators = {ast.unparse(node) for node in theirs.decorator_list}
    kind = "classmethod" if isinstance(ours, Wrapper) else type(ours).__name__
    if (decorators & {"classmethod", "staticmethod", "property"} or {"function"}) != {kind}:
        return f"is not a {kind}, as neuronpar's is"
    if not isinstance(ours, Wrapper):
        return contracts.difference(theirs, getattr(ours, "__func__", ours))
    if inspect.getfullargspec(ours.function).varkw:  # it passes keywords on, whichever they are
        theirs = copy.copy(theirs)
        theirs.args = copy.copy(theirs.args)
        theirs.args.kwonlyargs = []
    return contracts.difference(theirs, functools.partial(ours.function, None))
