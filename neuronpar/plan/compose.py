"""Building stored tensors of any rank. These functions and `crop` are what places a piece."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from operator import mul

from neuronpar.plan.boxes import crop, narrow, split
from neuronpar.plan.piece import Piece, Shape, Tensor, whole
from neuronpar.plan.stores import row_major


def put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def box(name: str, offset: Shape, extent: Shape) -> Tensor:
    """A box of a logical tensor, stored by itself. What lies past the logical shape is padding."""
    return Tensor(name, extent, (Piece(name, offset, *whole(name, extent).pieces[0][2:]),))


def stretch(name: str, shape: Shape, axis: int, run: range) -> Tensor:
    """The box that has a run of one axis, and all of the others."""
    return box(name, put((0,) * len(shape), axis, run.start), put(shape, axis, len(run)))


def part(tensor: Tensor, offset: Shape, extent: Shape) -> Tensor:
    """A box of a stored tensor."""
    return Tensor(tensor.name, extent, crop(tensor.pieces, offset, extent))


def concat(name: str, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    pieces, size = [*tensors[0].pieces], tensors[0].shape[axis]
    for tensor in tensors[1:]:
        for logical, offset, extent, at, axes, steps in tensor.pieces:
            pieces.append(Piece(logical, offset, extent, put(at, axis, at[axis] + size), axes, steps))
        size += tensor.shape[axis]
    return Tensor(name, put(tensors[0].shape, axis, size), pieces)


def stack(name: str, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Tensors of one shape, along a new axis."""
    pieces = [
        Piece(
            logical,
            offset,
            extent,
            (*at[:axis], i, *at[axis:]),
            tuple([a + (a >= axis) for a in axes]),
            steps,
        )
        for i, tensor in enumerate(tensors)
        for logical, offset, extent, at, axes, steps in tensor.pieces
    ]
    shape = tensors[0].shape
    return Tensor(name, (*shape[:axis], len(tensors), *shape[axis:]), pieces)


def in_turns(name: str, tensors: Sequence[Tensor], turns: int) -> Tensor:
    """The rows of each tensor in `turns` equal parts: all the first parts, then all the second, and so on."""
    if turns == 1:
        return concat(name, tensors)
    if all(tensor.shape[0] == turns for tensor in tensors):
        return flatten(stack(name, tensors, 1), 2)
    runs = [(tensor, tensor.shape[0] // turns) for tensor in tensors]
    return concat(name, [rows(tensor, turn * size, size) for turn in range(turns) for tensor, size in runs])


def rows(tensor: Tensor, start: int, count: int) -> Tensor:
    return part(tensor, put((0,) * len(tensor.shape), 0, start), put(tensor.shape, 0, count))


def rebased(piece: Piece, name: str, homes: Iterable[Piece]) -> Iterator[Piece]:
    """The same elements as a box of the tensor `name`, in which theirs lies at `homes`, with steps of one."""
    for home in homes:
        inside, _ = split(piece, home.offset, home.extent)
        if inside:
            offset = narrow(home, inside.offset, inside.extent).at
            own = {axis: i for i, axis in enumerate(home.axes)}
            spans = [
                (inside.extent[own[a]], inside.axes[own[a]], inside.steps[own[a]]) if a in own else (1, 0, 1)
                for a in range(len(offset))
            ]
            extent, axes, steps = zip(*spans, strict=True)
            yield Piece(name, offset, extent, inside.at, axes, steps)


def permute(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Axis `i` of the result is the tensor's axis `order[i]`."""
    pieces = [
        Piece(name, offset, extent, tuple([at[old] for old in order]), tuple(map(order.index, axes)), steps)
        for name, offset, extent, at, axes, steps in tensor.pieces
    ]
    return Tensor(tensor.name, tuple(tensor.shape[old] for old in order), pieces)


def transpose(tensor: Tensor) -> Tensor:
    """With the axes reversed, so a vector stays as it is."""
    return permute(tensor, range(len(tensor.shape))[::-1])


def flatten(tensor: Tensor, count: int | None = None) -> Tensor:
    """With the first `count` axes, or all of them, merged into one in row-major order."""
    count = len(tensor.shape) if count is None else count
    pitches = row_major(tensor.shape[:count], 1)
    pieces = [
        piece._replace(
            at=(sum(map(mul, piece.at, pitches)), *piece.at[count:]),
            axes=tuple(max(axis - count + 1, 0) for axis in piece.axes),
            steps=tuple(
                step * pitches[axis] if axis < count else step
                for axis, step in zip(piece.axes, piece.steps, strict=True)
            ),
        )
        for piece in tensor.pieces
    ]
    return Tensor(tensor.name, (prod(tensor.shape[:count]), *tensor.shape[count:]), pieces)
