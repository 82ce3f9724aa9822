"""One of Megatron's parameters: what it holds in full, and how ranks cut it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from neuronpar.layouts.megatron import names
from neuronpar.layouts.rules import blocks
from neuronpar.models import Param
from neuronpar.plan import Piece, Shape, Tensor
from neuronpar.plan.boxes import Box
from neuronpar.plan.compose import concat, part, put, stack

# From pieces of a weight in one place, gives those of the same weight in a layer and an expert.
Locate = Callable[[Sequence[Piece], int | None, int | None], list[Piece]]


class Weight:
    """A parameter, whole, in any one place. A cut of it is worked out once, and serves every layer and expert.

    `name` is the live model's, `key` is torch_dist's, and `spellings` are all that a reader accepts. Ranks cut
    each of the `sections` of `axis` by itself. With `endings`, torch_dist has a key for each of them.
    """

    def __init__(
        self,
        whole: Tensor,
        axis: int | None,
        locate: Locate,
        sections: Shape = (),
        params: Sequence[Param] = (),
    ) -> None:
        self.name = self.key = whole.name
        self.spellings: Sequence[str] = (self.name,)
        self.endings: Sequence[str] = ()
        self.shape, self.axis, self.sections = whole.shape, axis, sections
        self.params = params  # those of the model's table, if it has any
        self.routed = any(param.expert is not None for param in params)
        self._whole, self._locate = whole, locate
        self._cuts: dict[tuple[Box, Shape], Tensor] = {}
        self._shares: dict[tuple[int, int], Tensor] = {}

    def boxes(self, parts: int, rank: int) -> list[Box]:
        """The boxes that one of `parts` ranks holds: one for each section, such as gate and up."""
        origin, axis = (0,) * len(self.shape), self.axis
        if axis is None:
            return [(origin, self.shape)]
        runs = blocks(self.sections or [self.shape[axis]], parts, rank)
        return [(put(origin, axis, run.start), put(self.shape, axis, len(run))) for run in runs]

    def cut(self, box: Box, lead: Shape = ()) -> Tensor:
        """A box, as it lies at the index `lead` of a stored tensor's leading axes."""
        cut = self._cuts.get((box, lead))
        if cut is None:
            cut = part(self._whole, *box)
            for index in reversed(lead):
                cut = stack(self.name, [cut._replace(pieces=())] * index + [cut])
            self._cuts[box, lead] = cut
        return cut

    def share(self, parts: int, rank: int) -> Tensor:
        """A rank's boxes, one after the other, as its live model has them."""
        share = self._shares.get((parts, rank))
        if share is None:
            cuts = [self.cut(box) for box in self.boxes(parts, rank)]
            share = self._shares[parts, rank] = concat(self.name, cuts, self.axis or 0)
        return share

    def place(self, cut: Tensor, layer: int | None, expert: int | None) -> list[Piece]:
        """The pieces of a cut in one layer and expert."""
        return self._locate(cut.pieces, layer, expert)


class Block(NamedTuple):
    """The weights of one of Megatron's layers, which hold all or half of the model's `layer`."""

    layer: int | None
    weights: Sequence[Weight]
    routed: Sequence[Weight] = ()
    experts: str = names.EXPERTS  # goes in front of the routed ones


def in_place(pieces: Sequence[Piece], layer: int | None, expert: int | None) -> list[Piece]:
    """A `Locate` for a weight that occurs once."""
    return list(pieces)
