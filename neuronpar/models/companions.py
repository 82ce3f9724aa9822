"""Tensors that go with a weight, such as its scales or its moments. They are cut wherever it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from neuronpar.errors import LayoutError
from neuronpar.plan import Piece, Shape, Tensor


class SplitBlock(LayoutError):
    """A cut or a joint lies inside a block, whose one value cannot be divided."""


class Companion(NamedTuple):
    """The logical tensor whose name is a weight's and `suffix`.

    It has a value for each `block` of the weight or, with no block, for each element.
    """

    suffix: str
    block: Shape = ()

    def shape(self, weight: Shape) -> Shape:
        """The last block on an axis may be short."""
        if not self.block:
            return weight
        return tuple(-(-size // step) for size, step in zip(weight, self.block, strict=True))

    def follow(self, tensor: Tensor, shapes: Mapping[str, Shape]) -> Tensor:
        """What goes with a stored weight. `shapes` has those of the weight's logical tensors."""
        if not self.block:
            pieces = [Piece(piece.name + self.suffix, *piece[1:]) for piece in tensor.pieces]
            return Tensor(tensor.name + self.suffix, tensor.shape, pieces)
        shape, pieces = list(tensor.shape), []
        for piece in tensor.pieces:
            at = list(piece.at)
            for i, step in enumerate(self.block):
                self._require_whole_blocks(tensor, piece, i, shapes[piece.name][i])
                axis = piece.axes[i]
                at[axis] //= step
                shape[axis] = -(-tensor.shape[axis] // step)
            offset, extent = self.shape(piece.offset), self.shape(piece.extent)
            pieces.append(Piece(piece.name + self.suffix, offset, extent, tuple(at), piece.axes, piece.steps))
        return Tensor(tensor.name + self.suffix, tuple(shape), pieces)

    def _require_whole_blocks(self, tensor: Tensor, piece: Piece, i: int, size: int) -> None:
        step, axis = self.block[i], piece.axes[i]
        start, stop, at = piece.offset[i], piece.offset[i] + piece.extent[i], piece.at[axis]
        short_edge = stop == size and at + piece.extent[i] == tensor.shape[axis]
        if start % step or at % step or piece.steps[i] != 1 or (stop % step and not short_edge):
            raise SplitBlock(
                f"{piece.name}: {'columns' if i else 'rows'} {start} to {stop} of {size}, placed at {at} in "
                f"{tensor.name}, cut through its scales' blocks of {' x '.join(map(str, self.block))}"
            )


MOMENTS, MASTER = ("exp_avg", "exp_avg_sq"), "master"
# What Adam keeps for a weight.
STATES = {kind: Companion(f":{kind}") for kind in (*MOMENTS, MASTER)}
