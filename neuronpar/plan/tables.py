"""Lowers pieces of any rank to the core's tables of matrices, which csrc/core/job.h describes."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, product
from math import prod
from operator import lt, mul
from struct import Struct
from typing import NamedTuple

from neuronpar.errors import CheckpointError, plain
from neuronpar.plan.boxes import narrow, split
from neuronpar.plan.piece import Piece, Shape
from neuronpar.plan.stores import Checksum, File, Frame, Held, Memory, Store, View, row_major

NONE = -1
_ROWS = {width: Struct(f"{width}q").pack for width in (2, 3, 4, 7, 10)}
_pack_rect = _ROWS[10]


def pack(rows: Iterable[Shape]) -> bytes:
    return array("q", chain.from_iterable(rows)).tobytes()


def _fits(piece: Piece, bounds: Shape) -> bool:
    last = narrow(piece, tuple(o + n - 1 for o, n in zip(piece.offset, piece.extent, strict=True)), ()).at
    return (
        len(last) == len(bounds)
        and all(map(lt, last, bounds))
        and min(piece.at, default=0) >= 0
        and min(piece.steps, default=1) > 0
    )


def _matrices(
    piece: Piece, shape: Shape, strides: Shape, merge: bool
) -> Iterator[tuple[Shape, Shape, Shape]]:
    """Cuts a piece of a tensor of `shape` into matrices: the box, first stored index and strides of each."""
    lift = max(2 - len(shape), 0)
    shape, extent, offset = (1,) * lift + shape, (1,) * lift + piece.extent, (0,) * lift + piece.offset
    moves = [0] * lift + [strides[axis] * step for axis, step in zip(piece.axes, piece.steps, strict=True)]
    moves = [move if count > 1 else 0 for move, count in zip(moves, extent, strict=True)]
    outer = len(shape) - 2
    rows, row_stride = extent[outer], moves[outer]
    while merge and outer:
        if extent[outer - 1] > 1:
            if rows != prod(shape[outer:-1]) or (rows > 1 and moves[outer - 1] != rows * row_stride):
                break
            row_stride = row_stride if rows > 1 else moves[outer - 1]
        outer -= 1
        rows *= extent[outer]
    pitches = row_major(shape[:-1], 1)
    for index in product(*(range(o, o + n) for o, n in zip(offset[:outer], extent, strict=False))):
        first = index + offset[outer:]
        box = (sum(map(mul, first, pitches)), offset[-1], rows, extent[-1])
        yield box, narrow(piece, first[lift:], ()).at, (row_stride, moves[-1])


class _Matrix(NamedTuple):
    real: bool  # not padding
    box: Shape
    at: Shape
    start: int  # bytes from the view's offset
    strides: Shape


def _lowered(piece: Piece, shape: Shape, view: View, padded: bool) -> Iterator[_Matrix]:
    if len(shape) != len(piece.extent):
        raise AssertionError(f"internal error: {piece} is not of a tensor of shape {shape}")
    if 0 in piece.extent:
        return
    origin = (0,) * len(shape)
    real, padding = split(piece, origin, shape)
    parts = [(True, shape, real)] if real else []
    parts += [(False, part.extent, part._replace(offset=origin)) for part in padding if padded]
    for is_real, whole, part in parts:
        if not _fits(part, view.shape):
            raise AssertionError(f"internal error: {part} does not lie within a stored shape of {view.shape}")
        for box, at, strides in _matrices(part, whole, view.strides, merge=view.scale is None):
            start = sum(map(mul, at, view.strides))
            yield _Matrix(is_real, box if is_real else (0, 0, *box[2:]), at, start, strides)


class Tables:
    """The tables of one job, with what their indexes stand for."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self.tensors: dict[str, int] = {}
        self.stores: list[Store] = []
        self.checksums: list[tuple[int, Checksum, str]] = []  # with its store and the first tensor in it
        self.stored_names: list[str] = []
        self.sources = bytearray()
        self.targets = bytearray()
        self._store_ids: dict[object, int] = {}
        self._checksum_ids: dict[tuple[int, Checksum], int] = {}
        self._held_ids: dict[int, int] = {}
        self._factor_ids: dict[Shape, int] = {}
        self._lowered: dict[object, list[_Matrix]] = {}
        self._stored = bytearray()
        self._factors = bytearray()
        self._files = bytearray()
        self._slots = bytearray()
        self._patches = bytearray()

    @cached_property
    def packed(self) -> tuple[bytes, ...]:
        """Every table but that of the stores, in the binding's order. Nothing can be added afterwards."""
        shapes = (self.shapes[name] for name in self.tensors)
        tables = [
            pack((store, *checksum) for store, checksum, _ in self.checksums),
            pack((prod(shape[:-1]), shape[-1] if shape else 1) for shape in shapes),
        ]
        for ids in (self._store_ids, self._checksum_ids, self._held_ids, self._factor_ids, self._lowered):
            ids.clear()
        for rows in (
            self._stored,
            self._factors,
            self.sources,
            self.targets,
            self._files,
            self._slots,
            self._patches,
        ):
            tables.append(bytes(rows))
            rows.clear()
        return tuple(tables)

    def add_inputs(self, rects: bytearray, pieces: Iterable[tuple[Held, Piece]]) -> None:
        """Adds pieces to be read. Each `Held` must outlive the calls, which recognize it by identity."""
        for held, piece in pieces:
            stored = self._held_ids.get(id(held))
            if stored is None:
                stored = self._held_ids[id(held)] = self._add_view(held.name, held.view)
            self._add_piece(rects, piece, stored, held.view, padded=False)

    def add_target(self, held: Held) -> None:
        if not isinstance(held.view.store, Memory) or held.view.scale:
            raise TypeError(f"{plain(held.name)}: only an unscaled view of Memory can be filled")
        stored = self._add_view(held.name, held.view._replace(checksum=None))
        for piece in held.pieces:
            self._add_piece(self.targets, piece, stored, held.view, padded=True)

    def add_whole(self, name: str) -> None:
        """Adds a whole tensor to the targets of a job that needs only their boxes."""
        shape = self.shapes[name]
        if all(shape):
            box = (0, 0, prod(shape[:-1]), shape[-1] if shape else 1)
            self.targets += _pack_rect(
                self.tensors.setdefault(name, len(self.tensors)), *box, NONE, 0, 0, 0, NONE
            )

    def add_file(self, frame: Frame) -> None:
        file, data = len(self._files) // 24, 0
        patches = []
        for entry, position, crc_at in frame.slots:
            name, dtype, shape, pieces = entry
            size, slot = prod(shape) * dtype.size, len(self._slots) // 24
            stored = self._add_stored(name, file, position + data, dtype.code, NONE)
            self._slots += _ROWS[3](stored, size, position)
            patches += [(at, slot) for at in crc_at]
            view = View(_NOWHERE, position + data, dtype, shape, row_major(shape, dtype.size))
            for piece in pieces:
                self._add_piece(self.targets, piece, stored, view, padded=True)
            data += size
        for at, slot in sorted(patches):
            self._patches += _ROWS[2](slot, at)
        self._files += _ROWS[3](len(frame.data), len(frame.slots), len(patches))

    def _add_stored(self, name: str, store: int, offset: int, dtype: int, checksum: int) -> int:
        self._stored += _ROWS[4](store, offset, dtype, checksum)
        self.stored_names.append(name)
        return len(self.stored_names) - 1

    def _add_store(self, store: Store) -> int:
        index = self._store_ids.setdefault(store if isinstance(store, File) else id(store), len(self.stores))
        if index == len(self.stores):
            self.stores.append(store)
        return index

    def _add_view(self, name: str, view: View) -> int:
        store, checksum = self._add_store(view.store), NONE
        if view.checksum:
            checksum = self._checksum_ids.setdefault((store, view.checksum), len(self.checksums))
            if checksum == len(self.checksums):
                self.checksums.append((store, view.checksum, name))
        return self._add_stored(name, store, view.offset, view.dtype.code, checksum)

    def _add_piece(self, rects: bytearray, piece: Piece, stored: int, view: View, padded: bool) -> None:
        name, scale = piece.name, view.scale
        shape = self.shapes.get(name)
        if shape is None:
            raise CheckpointError(f"the source has no tensor {plain(name)}")
        geometry = (shape, piece[1:], view.shape, view.strides, padded, not scale)
        matrices = self._lowered.get(geometry)  # layers and experts repeat a few of them
        if matrices is None:
            matrices = self._lowered[geometry] = list(_lowered(piece, shape, view, padded))
        for real, box, at, start, strides in matrices:
            tensor = self.tensors.setdefault(name, len(self.tensors)) if real else NONE
            factors = self._add_factors(self.stored_names[stored], view, piece, box, at) if scale else NONE
            rects += _pack_rect(tensor, *box, stored, view.offset + start, *strides, factors)

    def _add_factors(self, name: str, view: View, piece: Piece, box: Shape, at: Shape) -> int:
        """Turns a scale, whose blocks are of the stored tensor's last axes, to face the matrix at `at`."""
        assert view.scale
        scale = view.scale.view
        blocks = ((1,) * len(at) + view.scale.block)[-len(at) :]
        strides = ((0,) * len(at) + scale.strides)[-len(at) :]
        axes, steps = (NONE, NONE, *piece.axes)[-2:], (1, 1, *piece.steps)[-2:]
        sides = []
        for axis, step, first, count in zip(axes, steps, box[:2], box[2:], strict=True):
            block = blocks[axis]
            if count == 1:
                sides.append((0, 1, -first))
            elif (block % step and step % block) or (axes[0] == axes[1] and min(box[2:]) > 1):
                raise CheckpointError(f"{plain(name)}: its scale's blocks do not line up with its layout")
            else:
                phase = at[axis] % block // step
                sides.append((strides[axis] * max(step // block, 1), max(block // step, 1), phase - first))
        offset = scale.offset + sum(i // block * s for i, block, s in zip(at, blocks, strides, strict=True))
        row = tuple(value for pair in zip(*sides, strict=True) for value in pair)
        key = (self._add_store(scale.store), offset, scale.dtype.code, *row)
        if key not in self._factor_ids:
            self._factor_ids[key] = len(self._factor_ids)
            self._factors += _ROWS[7](self._add_view(name, scale._replace(offset=offset)), *row)
        return self._factor_ids[key]


_NOWHERE = File("", 0)  # the store of a slot's view, which only describes positions
