"""A dict that DeepSpeed saved, whose entries are checked as they are taken."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from neuronpar.errors import CheckpointError, plain
from neuronpar.formats import limits, torchzip
from neuronpar.formats.limits import Malformed
from neuronpar.plan import Shape, View, require_readable

T = TypeVar("T")


class Saved(NamedTuple):
    path: str
    entries: dict[Any, Any]

    @classmethod
    def read(cls, path: str) -> Saved:
        return cls(path, {"content": torchzip.read(path)}).inner("content")

    def damaged(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is not as DeepSpeed 0.6 and later save it: its {plain(what)} is missing or of another kind"
        )

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = default if self.entries.get(key) is None else self.entries[key]
        if not isinstance(value, kind):
            raise self.damaged(key)
        return value

    def inner(self, key: str) -> Saved:
        return Saved(self.path, self.get(key, dict))

    def named(self, key: str) -> dict[str, Any]:
        """A dict by names, which may be absent."""
        return self.by_name(self.get(key, dict, {}), key)

    def by_name(self, value: object, what: str) -> dict[str, Any]:
        if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
            raise self.damaged(what)
        return value

    def counts(self, value: object, what: str) -> Shape:
        try:
            shape = limits.counts(value, what)
            limits.byte_count(shape, 8)
        except Malformed:
            raise self.damaged(what) from None
        return shape

    def shapes(self, value: object, what: str) -> dict[str, Shape]:
        return {name: self.counts(shape, what) for name, shape in self.by_name(value, what).items()}

    def tensor(self, value: object, what: str) -> View:
        if (view := torchzip.as_view(value)) is None:
            raise self.damaged(what)
        require_readable(what, view)
        return view
