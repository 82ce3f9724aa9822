"""Fingerprints of what ranks hold, which add up to those of the whole tensors.

Ranks may hold overlapping boxes of different shapes. So every tensor is cut into cells at the edges of all
its boxes: two ranks then hold a cell both wholly, and are compared on it, or have none of it in common.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from neuronpar import dtypes
from neuronpar.checkpoint.fingerprints import after_cast
from neuronpar.checkpoint.reports import Mismatch
from neuronpar.live.fill import convertible
from neuronpar.live.tensor import real_pieces
from neuronpar.plan import Held, Limits, Piece, Shape, Source, compose, narrow


class Cell(NamedTuple):
    """A box of a logical tensor."""

    name: str
    offset: Shape
    extent: Shape

    def piece(self) -> Piece:
        """The box, stored as a tensor of its own."""
        return compose.box(*self).pieces[0]


class Print(NamedTuple):
    cell: Cell
    stored: str  # the tensor that holds it
    dtype: str
    value: int


def boxes_of(pieces: Iterable[Piece], shapes: Mapping[str, Shape]) -> list[Cell]:
    return [Cell(*piece[:3]) for piece in real_pieces(pieces, shapes)]


class Grid:
    """The cells that all ranks' boxes make."""

    def __init__(self, boxes: Iterable[Cell]) -> None:
        self._boxes = Counter(boxes)
        edges: dict[str, list[set[int]]] = {}
        for name, offset, extent in self._boxes:
            axes = edges.setdefault(name, [set() for _ in offset])
            for axis, start, size in zip(axes, offset, extent, strict=True):
                axis.update((start, start + size))
        self._edges = {name: list(map(sorted, axes)) for name, axes in edges.items()}

    def cells(self, box: Cell) -> Iterator[Cell]:
        """A tensor that the grid has not seen is not cut."""
        if box.name not in self._edges:
            yield box
            return
        runs = [
            pairwise(edges[bisect_left(edges, start) : bisect_left(edges, start + size) + 1])
            for edges, start, size in zip(self._edges[box.name], box.offset, box.extent, strict=True)
        ]
        for cell in product(*runs):
            yield Cell(box.name, tuple(low for low, _ in cell), tuple(high - low for low, high in cell))

    def replicated(self) -> set[str]:
        """The tensors with a cell that is held more than once."""
        held: Counter[Cell] = Counter()
        for box, count in self._boxes.items():
            held.update(dict.fromkeys(self.cells(box), count))
        return {cell.name for cell, count in held.items() if count > 1}


def take(
    shapes: Mapping[str, Shape], held: Iterable[Held], grid: Grid, limits: Limits, cast: Mapping[str, str]
) -> list[Print]:
    """The print of every cell held of the tensors in `shapes`, as the type named in `cast` where it can be."""
    prints: list[Print] = []
    plain = {}
    for tensor in held:
        stored = dtypes.FLOAT32 if tensor.view.scale else tensor.view.dtype
        for piece in real_pieces((piece for piece in tensor.pieces if piece.name in shapes), shapes):
            wanted = dtypes.parse(cast.get(piece.name, stored))
            if not convertible(stored, wanted):
                wanted = stored
            for cell in grid.cells(Cell(*piece[:3])):
                # Under a name of its own, so that the engine does not take it for a replica and skip it.
                key = str(len(prints))
                one = tensor._replace(pieces=[narrow(piece, cell.offset, cell.extent)._replace(name=key)])
                value = 0
                if wanted is tensor.view.dtype and not tensor.view.scale:
                    plain[key] = one
                else:
                    value = after_cast(Source({key: shapes[cell.name]}, [one]), one.pieces[0], wanted, limits)
                prints.append(Print(cell, tensor.name, wanted.name, value))
    source = Source({key: shapes[prints[int(key)].cell.name] for key in plain}, plain.values())
    for key, value in source.fingerprints(limits).items():
        prints[int(key)] = prints[int(key)]._replace(value=value)
    return prints


class Total(NamedTuple):
    """Of one logical tensor, over the first copy of each cell."""

    dtype: str
    value: int
    elements: int


def add_up(prints: Iterable[tuple[str, Sequence[Print]]]) -> tuple[dict[str, Total], list[Mismatch]]:
    """The tensors' totals, and their copies that differ. Each holder of `prints` has a name, like "rank 3"."""
    first: dict[Cell, tuple[str, Print]] = {}
    totals: dict[str, Total] = {}
    drifted: dict[str, Mismatch] = {}
    for holder, held in prints:
        for one in held:
            name = one.cell.name
            owner, known = first.setdefault(one.cell, (holder, one))
            if known is one:
                dtype, value, elements = totals.get(name, (one.dtype, 0, 0))
                totals[name] = Total(dtype, (value + one.value) % 2**64, elements + prod(one.cell.extent))
            elif known.value != one.value and name not in drifted:
                detail = f"its copies differ: {known.stored} of {owner} against {one.stored} of {holder}"
                drifted[name] = Mismatch(name, "replicas", detail)
    return totals, list(drifted.values())
