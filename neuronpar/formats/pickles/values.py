"""What stands in for the classes, functions and instances that a pickle names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class Global(NamedTuple):
    """The name of a class or function."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Record:
    """A call or instance of `kind`. An `argparse.Namespace` has no `args` and a dict as its `state`.

    `items` is what was added to it, if it is a container. Records can form cycles, so they compare by
    identity and their repr stops at their kind.
    """

    __slots__ = ("args", "items", "kind", "state")

    def __init__(self, kind: Global, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.kind = kind
        self.args = args
        self.state = state
        self.items: list[Any] | None = None

    def __repr__(self) -> str:
        return f"<{self.kind}>"


PERSISTENT = Global("pickle", "persistent_id")  # the kind of a reference to something outside the pickle
ORDERED_DICT = Global("collections", "OrderedDict")
SIZE = Global("torch", "Size")
ENCODE = Global("_codecs", "encode")  # how protocol 2 spells bytes


def size(shape: Sequence[int]) -> Record:
    """A `torch.Size`, to be written."""
    return Record(SIZE, (tuple(shape),))
