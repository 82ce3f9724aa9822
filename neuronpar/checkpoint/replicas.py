"""Copies of a tensor that differ: which differences are accepted, and how large they are."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from math import inf, isfinite
from operator import add
from typing import Any, Literal

from neuronpar import dtypes
from neuronpar.errors import listing, plain
from neuronpar.layouts.base import require_choice
from neuronpar.plan import Held, Limits, Memory, Piece, Shape, Source, View, moves, row_major, whole
from neuronpar.plan.boxes import chunks

# "first" accepts any difference and "strict" none. None accepts what the trainer is known to cause.
Policy = Literal["first", "strict"] | None

_AT_A_TIME = 1 << 19  # elements


def check_policy(replicas: object) -> None:
    require_choice("replicas", replicas, (None, "first", "strict"))


def first_copies(held: Sequence[Held], shapes: Mapping[str, Shape]) -> list[Held]:
    """`held` with only the first copy of each element of the tensors in `shapes`."""
    kept = [[piece for piece in one.pieces if piece.name not in shapes] for one in held]
    for move in moves(shapes, held, [whole(name, shape) for name, shape in shapes.items()]):
        kept[move.source].append(move.source_piece)
    return [one._replace(pieces=pieces) for one, pieces in zip(held, kept, strict=True) if pieces]


def largest_differences(source: Source, names: Collection[str], limits: Limits) -> dict[str, float]:
    """How far any copy of each tensor is from the first. Infinite where that is not a number."""
    largest = dict.fromkeys(names, 0.0)
    for one in source.held:
        for piece in one.pieces:
            if piece.name in largest:
                distance = _distance(source.select([piece.name]), one._replace(pieces=[piece]), limits)
                largest[piece.name] = max(largest[piece.name], distance)
    return largest


def _distance(first: Source, copy: Held, limits: Limits) -> float:
    import numpy

    (piece,) = copy.pieces
    if not copy.view.dtype.castable:
        return inf
    largest, other = 0.0, Source(first.shapes, [copy])
    for start, extent in chunks(piece.extent, _AT_A_TIME):
        box = whole(piece.name, extent).pieces[0]._replace(offset=tuple(map(add, piece.offset, start)))
        ours, theirs = _values(first, box, limits), _values(other, box, limits)
        differing = ours.view("u8") != theirs.view("u8")
        distance = float(numpy.abs(ours[differing] - theirs[differing]).max(initial=0.0))
        largest = max(largest, distance if isfinite(distance) else inf)
    return largest


def _values(source: Source, box: Piece, limits: Limits) -> Any:
    import numpy

    values = numpy.empty(box.extent)
    memory = Memory(box.name, values.ctypes.data, values)
    source.fill(
        [Held(box.name, View(memory, 0, dtypes.FLOAT64, box.extent, row_major(box.extent, 8)), [box])], limits
    )
    return values


def warning(names: Sequence[str], cause: str, largest: Mapping[str, float] | None = None) -> str:
    """Says that rank 0's copies were taken. A long list starts with one tensor of each kind."""
    size = ""
    if largest:
        worst = max(names, key=largest.__getitem__)
        size = f" The largest difference is {largest[worst]:.3g}, in {plain(worst)}."
    kinds: dict[str, str] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\d+", "", name), name)
    listed = listing(dict.fromkeys([*kinds.values(), *names]), max(len(kinds), 12))
    return f"the ranks' copies of {listed} differ, and rank 0's are taken: {cause}.{size}"
