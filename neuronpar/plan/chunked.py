"""Stored tensors whose bytes lie in several places, as when each rank saved a part."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import itemgetter
from typing import NamedTuple

from neuronpar.dtypes import DType
from neuronpar.plan.boxes import Box, crop, spans
from neuronpar.plan.cover import covers
from neuronpar.plan.piece import Piece, Shape, whole
from neuronpar.plan.stores import Held, Store, View, row_major

Chunk = tuple[Shape, View]  # the offset of a box, and its bytes


class Chunked(NamedTuple):
    """A stored tensor made of boxes. Those that overlap are replicas. `dtype` may be wider than theirs."""

    shape: Shape
    dtype: DType
    chunks: Sequence[Chunk]

    @property
    def store(self) -> Store:
        """Where it begins, for a message."""
        return self.chunks[0][1].store


Stored = View | Chunked


def assembled(shape: Shape, chunks: Sequence[Chunk]) -> Stored:
    """The tensor that one or more chunks make up."""
    first = chunks[0][1]
    if 0 in shape:
        return first._replace(shape=shape, strides=row_major(shape, first.dtype.size))
    filled = [chunk for chunk in chunks if 0 not in chunk[1].shape]
    if len(filled) == 1 and filled[0][1].shape == shape:
        return filled[0][1]
    return Chunked(shape, first.dtype, filled or chunks)


def chunks_in(stored: Stored) -> Sequence[Chunk]:
    return stored.chunks if isinstance(stored, Chunked) else [((0,) * len(stored.shape), stored)]


def widened(stored: Stored, dtype: DType) -> Stored:
    """To be delivered in a type that holds all of its values."""
    return stored if stored.dtype is dtype else Chunked(stored.shape, dtype, chunks_in(stored))


def is_widened(stored: Stored) -> bool:
    return isinstance(stored, Chunked) and stored.dtype is not stored.chunks[0][1].dtype


def is_complete(stored: Stored) -> bool:
    """Whether every element is in a chunk."""
    return covered(stored.shape, *((offset, view.shape) for offset, view in chunks_in(stored)))


@lru_cache(maxsize=64)
def covered(shape: Shape, *boxes: Box) -> bool:
    return bool(boxes) and covers(shape, *boxes)


def unflattened(shape: Shape, elements: range, vector: View, at: int) -> Iterator[Chunk]:
    """The chunks of a range of a tensor's elements in row-major order, which `vector` has from index `at` on."""
    (stride,) = vector.strides
    strides = row_major(shape, stride)
    for offset, extent in spans(shape, elements.start, elements.stop):
        yield offset, vector._replace(offset=vector.offset + at * stride, shape=extent, strides=strides)
        at += prod(extent)


def stretch_of(vector: Sequence[Chunk], start: int, shape: Shape) -> Stored | None:
    """The tensor that lies from `start` on in a vector whose chunks are in order, if any of them has a part of it."""
    stop = start + prod(shape)
    chunks: list[Chunk] = []
    for index in range(max(bisect_right(vector, (start,), key=itemgetter(0)) - 1, 0), len(vector)):
        (first,), view = vector[index]
        if first >= stop:
            break
        low, high = max(first, start), min(first + view.shape[0], stop)
        chunks += unflattened(shape, range(low - start, high - start), view, low - first)
    return assembled(shape, chunks) if chunks else None


def holding(name: str, stored: Stored, pieces: Sequence[Piece] | None = None) -> list[Held]:
    """What holds a stored tensor's `pieces`, which by default are all of the logical tensor `name`."""
    pieces = whole(name, stored.shape).pieces if pieces is None else pieces
    if isinstance(stored, View):
        return [Held(name, stored, pieces)]
    if len(pieces) == 1 and pieces[0] == whole(pieces[0].name, stored.shape).pieces[0]:
        logical, _, _, at, axes, steps = pieces[0]
        return [
            Held(f"{name} in {view.store.name}", view, [Piece(logical, offset, view.shape, at, axes, steps)])
            for offset, view in stored.chunks
            if 0 not in view.shape
        ]
    # A stack of experts has many pieces, and each of its many chunks meets few of them.
    described = [(piece.name, piece[1:], *_rows(piece)) for piece in pieces]
    held = []
    for offset, view in stored.chunks:
        low, high = (offset[0], offset[0] + view.shape[0]) if offset else (0, 1)
        own = [
            Piece(logical, *part)
            for logical, form, first, last in described
            if first < high and last >= low
            for part in _cropped(form, offset, view.shape)
        ]
        if own:
            held.append(Held(f"{name} in {view.store.name}", view, own))
    return held


@lru_cache(maxsize=1 << 14)
def _cropped(form: tuple[Shape, ...], offset: Shape, extent: Shape) -> list[tuple[Shape, ...]]:
    """`crop` for a piece without its name, since every layer is cut alike."""
    return [part[1:] for part in crop([Piece("", *form)], offset, extent)]


def _rows(piece: Piece) -> tuple[int, int]:
    """The first and the last index that a piece has on the first stored axis."""
    first = piece.at[0] if piece.at else 0
    along = zip(piece.axes, piece.extent, piece.steps, strict=True)
    return first, first + sum((size - 1) * step for axis, size, step in along if axis == 0)
