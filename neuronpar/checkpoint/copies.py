"""Measuring the copies of a tensor that are known to differ."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import inf, isfinite
from operator import add
from typing import Any, NamedTuple

from neuronpar import dtypes
from neuronpar.checkpoint.reports import faults
from neuronpar.errors import plain
from neuronpar.plan import Held, Limits, Memory, Piece, Source, View
from neuronpar.plan.boxes import chunks
from neuronpar.plan.compose import box

_AT_A_TIME = 1 << 19  # elements


class Apart(NamedTuple):
    """How far a tensor's copies are from its first."""

    distance: float = 0.0  # at most; infinite where that is not a number
    value: float = 0.0  # what the first copy has there


def faulty_copies(source: Source, names: Iterable[str]) -> dict[str, tuple[Held, str]]:
    """For each of these tensors that has a NaN or an infinity, a stored part that has one, also in words."""
    found: dict[str, tuple[Held, str]] = {}
    wanted = {name: source.shapes[name] for name in names}
    for one in source.held if wanted else ():
        own = {piece.name: wanted[piece.name] for piece in one.pieces if piece.name in wanted}
        surveyed = Source(own, [one]).survey() if own and one.view.dtype.castable else {}
        for name, (measures, first) in surveyed.items():
            if first is not None and name not in found:
                part = one._replace(pieces=[piece for piece in one.pieces if piece.name == name])
                found[name] = (
                    part,
                    f"{plain(one.name)} has {faults(measures.nans, measures.infinities, first)}",
                )
    return found


def largest_differences(source: Source, names: Collection[str], limits: Limits) -> dict[str, Apart]:
    largest = dict.fromkeys(names, Apart())
    for one in source.held if names else ():
        for piece in one.pieces:
            if piece.name in largest:
                apart = _distance(source.select([piece.name]), one._replace(pieces=[piece]), limits)
                largest[piece.name] = max(largest[piece.name], apart)
    return largest


def _distance(first: Source, copy: Held, limits: Limits) -> Apart:
    import numpy

    (piece,) = copy.pieces
    if not copy.view.dtype.castable:
        return Apart(inf)
    largest, other = Apart(), Source(first.shapes, [copy])
    for start, extent in chunks(piece.extent, _AT_A_TIME):
        (chunk,) = box(piece.name, tuple(map(add, piece.offset, start)), extent).pieces
        ours, theirs = _values(first, chunk, limits), _values(other, chunk, limits)
        if (differing := ours.view("u8") != theirs.view("u8")).any():
            gaps = numpy.abs(ours[differing] - theirs[differing])
            distance, value = float(gaps.max()), float(ours[differing][gaps.argmax()])
            largest = max(largest, Apart(distance, value) if isfinite(distance) else Apart(inf))
    return largest


def _values(source: Source, piece: Piece, limits: Limits) -> Any:
    import numpy

    values = numpy.empty(piece.extent)
    view = View(
        Memory(piece.name, values.ctypes.data, values), 0, dtypes.FLOAT64, values.shape, values.strides
    )
    source.fill([Held(piece.name, view, [piece])], limits)
    return values
