"""Keeps a small pickle from standing for a value too deep or too large to hash, compare or print."""

from __future__ import annotations

from typing import Any

from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles.values import Record

TOO_DEEP = f"it nests deeper than the limit of {limits.NESTING} levels, or contains itself"
_CONTAINERS = frozenset((dict, list, tuple, set, frozenset))


def check_graph(root: object, most: int) -> None:
    """Checks the depth of containers, and their weight with every shared part written out.

    Nothing looks into a `Record` unasked, so the contents of each count as a value of their own.
    """
    known: dict[int, tuple[int, int]] = {}
    records: set[Record] = set()
    todo: list[Any] = [(root,)]
    roots = []  # keeps the ids in `known` taken

    def measure(container: Any, depth: int) -> tuple[int, int]:
        if depth > limits.NESTING:
            raise Malformed(TOO_DEEP)
        height, weight = 0, 1 + len(container)
        for value in (*container, *container.values()) if type(container) is dict else container:
            kind = type(value)
            if kind is str or kind is bytes:
                weight += len(value)
            elif kind in _CONTAINERS:
                below = known.get(id(value)) or measure(value, depth + 1)
                height = max(height, below[0])
                weight += below[1]
            elif isinstance(value, Record) and value not in records:
                records.add(value)
                todo.append((value.args, value.state, value.items))
        if depth + height > limits.NESTING:
            raise Malformed(TOO_DEEP)
        if weight > most:
            raise Malformed(f"it repeats its parts until they number more than {most}")
        result = known[id(container)] = (height + 1, weight)
        return result

    while todo:
        roots.append(todo.pop())
        measure(roots[-1], 0)
