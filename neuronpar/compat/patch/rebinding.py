"""Replaces objects wherever modules have bound them, and puts them back."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any


class Rebinding:
    """Swaps objects of `package` for ours, in every module's globals and as bases of existing classes."""

    def __init__(self, package: str, pairs: list[tuple[Any, Any]]) -> None:
        self._package = package
        self._pairs = pairs
        replacement = {id(theirs): ours for theirs, ours in pairs}
        self._names: list[tuple[dict[Any, Any], Any]] = []
        for module, namespace in self._namespaces():
            if not _within(module, "neuronpar"):
                self._names += _rebind(namespace, replacement)
        # A class built on the original would fail the isinstance() checks that now name ours.
        self._classes = [
            child for theirs, _ in pairs for child in _children(theirs) if id(child) not in replacement
        ]
        for child in self._classes:
            _rebase(child, replacement)

    def undo(self) -> None:
        """Also restores what the package has bound since. Elsewhere, ours may have been asked for by name."""
        original = {id(ours): theirs for theirs, ours in self._pairs}
        for namespace, key in self._names:
            if id(namespace.get(key)) in original:
                namespace[key] = original[id(namespace[key])]
        for module, namespace in self._namespaces():
            if _within(module, self._package):
                _rebind(namespace, original)
        for _, ours in self._pairs:
            for child in _children(ours):
                if child in self._classes or _within(child.__module__, self._package):
                    _rebase(child, original)

    def _namespaces(self) -> Iterator[tuple[str, dict[Any, Any]]]:
        """Every module's globals, and the package's global dicts, which include its registries of classes."""
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), ModuleType):
                namespace = object.__getattribute__(module, "__dict__")  # does not wake a lazy module
                yield name, namespace
                if _within(name, self._package):
                    yield from ((name, value) for value in list(namespace.values()) if type(value) is dict)


def _within(module: str, package: str) -> bool:
    return module.partition(".")[0] == package


def _rebind(namespace: dict[Any, Any], replacement: dict[int, Any]) -> list[tuple[dict[Any, Any], Any]]:
    changes = {key: replacement[id(old)] for key, old in list(namespace.items()) if id(old) in replacement}
    namespace.update(changes)
    return [(namespace, key) for key in changes]


def _children(parent: Any) -> list[type]:
    return type.__subclasses__(parent) if isinstance(parent, type) else []


def _rebase(child: type, replacement: dict[int, Any]) -> None:
    # Python refuses when the instances' memory layouts differ, as between a Python and a C class.
    with suppress(TypeError):
        child.__bases__ = tuple(replacement.get(id(base), base) for base in child.__bases__)
