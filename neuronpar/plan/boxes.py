"""Cutting pieces: by a box of their stored tensor, or by one another."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple, Protocol

from neuronpar.plan.piece import Piece, Shape

Box = tuple[Shape, Shape]  # offset and extent


class HasPieces(Protocol):
    @property
    def pieces(self) -> Sequence[Piece]: ...


class Move(NamedTuple):
    """A box that a source and a target both hold. The two pieces have the same name, offset and extent."""

    source: int
    source_piece: Piece
    target: int
    target_piece: Piece


def narrow(piece: Piece, offset: Shape, extent: Shape) -> Piece:
    """The part of `piece` that holds a box within its own."""
    at = list(piece.at)
    for axis, step, old, new in zip(piece.axes, piece.steps, piece.offset, offset, strict=True):
        at[axis] += (new - old) * step
    return Piece(piece.name, offset, extent, tuple(at), piece.axes, piece.steps)


def overlap(a: Box, b: Box) -> bool:
    for i, n, j, m in zip(*a, *b, strict=False):  # noqa: SIM110  a generator takes twice as long
        if i >= j + m or j >= i + n:
            return False
    return True


def meet(a: Piece, b: Piece) -> bool:
    """Whether two pieces of one logical tensor have an element in common."""
    return overlap(a[1:3], b[1:3])


def _along(piece: Piece, axis: int, first: int, stop: int) -> Piece:
    """Keeps steps `first` to `stop` of one logical axis."""
    offset, extent = list(piece.offset), list(piece.extent)
    offset[axis] += first
    extent[axis] = stop - first
    return narrow(piece, tuple(offset), tuple(extent))


def split(piece: Piece, offset: Shape, extent: Shape) -> tuple[Piece | None, list[Piece]]:
    """The part of `piece` inside a logical box, if any, and the parts outside it."""
    outside = []
    inside = piece
    for axis, (start, size) in enumerate(zip(offset, extent, strict=True)):
        own = piece.extent[axis]
        first, stop = max(start - piece.offset[axis], 0), min(start + size - piece.offset[axis], own)
        if first >= stop:
            return None, [piece]
        if first:
            outside.append(_along(inside, axis, 0, first))
        if stop < own:
            outside.append(_along(inside, axis, stop, own))
        if stop - first < own:
            inside = _along(inside, axis, first, stop)
    return inside, outside


def _between(piece: Piece, stored: int, low: int, high: int) -> Iterator[Piece]:
    """The parts of `piece` whose index on one stored axis is in `range(low, high)`."""
    start = piece.at[stored]
    # Several logical axes run along one stored axis where a tensor is stored flattened.
    along = [i for i, axis in enumerate(piece.axes) if axis == stored and piece.extent[i] > 1]
    reach = sum((piece.extent[i] - 1) * piece.steps[i] for i in along)
    if start >= high or start + reach < low:
        return
    if low <= start and start + reach < high:
        yield piece
        return
    outer = max(along, key=piece.steps.__getitem__)
    step, count = piece.steps[outer], piece.extent[outer]
    inner = reach - (count - 1) * step

    def steps_below(index: int) -> int:
        return min(max(-((start - index) // step), 0), count)

    first = steps_below(low)
    stop = max(steps_below(high - inner), first)
    for index in range(steps_below(low - inner), first):
        yield from _between(_along(piece, outer, index, index + 1), stored, low, high)
    if first < stop:
        yield _along(piece, outer, first, stop)
    for index in range(stop, steps_below(high)):
        yield from _between(_along(piece, outer, index, index + 1), stored, low, high)


def crop(pieces: Iterable[Piece], offset: Shape, extent: Shape) -> list[Piece]:
    """The pieces of a box of a stored tensor, with `at` relative to that box."""
    parts = [piece for piece in pieces if 0 not in piece.extent and 0 not in extent]
    for stored, (low, size) in enumerate(zip(offset, extent, strict=True)):
        parts = [part for piece in parts for part in _between(piece, stored, low, low + size)]
    return [p._replace(at=tuple(at - low for at, low in zip(p.at, offset, strict=True))) for p in parts]


class _Neighbours:
    """The pieces of one logical tensor, searchable along the axis on which they start in most places."""

    def __init__(self, pieces: list[tuple[int, Piece]]) -> None:
        starts = [len(set(column)) for column in zip(*(piece.offset for _, piece in pieces), strict=True)]
        self.axis = starts.index(max(starts)) if starts else None
        self.pieces = pieces
        self.spans = sorted((*self._span(piece), i) for i, (_, piece) in enumerate(pieces))
        self.reach = list(accumulate((stop for _, stop, _ in self.spans), max))

    def _span(self, piece: Piece) -> tuple[int, int]:
        if self.axis is None:
            return 0, 1
        return piece.offset[self.axis], piece.offset[self.axis] + piece.extent[self.axis]

    def near(self, piece: Piece) -> list[tuple[int, Piece]]:
        """Those that may overlap `piece`, in their original order."""
        low, high = self._span(piece)
        spans = self.spans[bisect_right(self.reach, low) : bisect_right(self.spans, (high,))]
        return [self.pieces[i] for i in sorted(i for _, stop, i in spans if stop > low)]


def moves(
    shapes: Mapping[str, Shape], sources: Iterable[HasPieces], targets: Iterable[HasPieces]
) -> list[Move]:
    """Intersects pieces, in the order of the targets. Padding, and what no source holds, has no move.

    An element comes from the first source that holds it.
    """
    by_name: dict[str, list[tuple[int, Piece]]] = {}
    for index, source in enumerate(sources):
        for piece in source.pieces:
            if piece.name in shapes:
                by_name.setdefault(piece.name, []).append((index, piece))
    indexes = {name: _Neighbours(pieces) for name, pieces in by_name.items()}
    found = []
    for target, tensor in enumerate(targets):
        for piece in tensor.pieces:
            if piece.name not in indexes:
                continue
            real, _ = split(piece, (0,) * len(piece.offset), shapes[piece.name])
            wanted = [real] if real else []
            for index, offered in indexes[piece.name].near(piece):
                rest = []
                for part in wanted:
                    common, outside = split(part, offered.offset, offered.extent)
                    if common:
                        found.append(
                            Move(index, narrow(offered, common.offset, common.extent), target, common)
                        )
                    rest += outside
                wanted = rest
    return found


def spans(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up a range of a tensor's elements in row-major order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    inner = prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if rows := 0 if within else (stop - start) // inner:
            yield (row,) + (0,) * len(shape[1:]), (rows, *shape[1:])
            start += rows * inner
            continue
        end = min(stop - row * inner, inner)
        for offset, extent in spans(shape[1:], within, end):
            yield (row, *offset), (1, *extent)
        start = row * inner + end


def read_elements(
    shape: Shape, itemsize: int, offset: int, buffer: memoryview, write: Callable[[Box, memoryview], None]
) -> None:
    """Fills `buffer` with a range of a row-major tensor's bytes, of which `write` gives a box at a time."""
    first, stop = offset // itemsize, -(-(offset + len(buffer)) // itemsize)
    if (stop - first) * itemsize != len(buffer):
        entire = memoryview(bytearray((stop - first) * itemsize))
        read_elements(shape, itemsize, first * itemsize, entire, write)
        buffer[:] = entire[offset % itemsize :][: len(buffer)]
        return
    for box in spans(shape, first, stop):
        length = prod(box[1]) * itemsize
        write(box, buffer[:length])
        buffer = buffer[length:]


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, start + count) for start, count in zip(*box, strict=True))


def chunks(shape: Shape, most: int) -> Iterator[Box]:
    """Boxes of at most `most` elements that tile a tensor, of whole rows where a row fits."""
    row = next(size for axis in range(len(shape) + 1) if (size := prod(shape[axis:])) <= most)
    step, total = most - most % max(row, 1), prod(shape)
    for start in range(0, total, step):
        yield from spans(shape, start, min(start + step, total))
