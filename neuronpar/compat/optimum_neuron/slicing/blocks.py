"""A rank's tensor as blocks of full tensors. Cutting and merging both follow from that one description."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from neuronpar import ops
from neuronpar.arithmetic import choices, kv_multipliers, kv_slots
from neuronpar.errors import LayoutError, listing


def join(parts: Sequence[torch.Tensor], axis: int, out: torch.Tensor | None = None) -> torch.Tensor:
    """A new tensor, or `out`, outside autograd. The kernels reach only host memory, and promote no types."""
    on_host = all(tensor.is_cpu for tensor in (parts if out is None else (*parts, out)))
    with torch.no_grad():
        if on_host and len({part.dtype for part in parts}) == 1:
            return ops.unshard(parts, axis, out=out)
        return torch.cat(tuple(parts), axis, out=out)


class Blocks(NamedTuple):
    """An axis in `total` equal blocks, and the blocks that each rank holds, in its order."""

    axis: int
    total: int
    held: Sequence[Sequence[int]]

    def blocks(self, full: torch.Tensor, rank: int, name: str = "a weight") -> list[torch.Tensor]:
        """Views of what `rank` holds."""
        blocks = _divide(full, self.total, self.axis, name)
        return [blocks[number] for number in self.held[rank]]

    def local(self, full: torch.Tensor, rank: int) -> torch.Tensor:
        return join(self.blocks(full, rank), self.axis)

    def full(self, shards: Sequence[torch.Tensor], name: str = "a weight") -> torch.Tensor:
        """Of a block that several ranks hold, this takes the first rank's, since training lets them drift."""
        if len(shards) != len(self.held):
            raise LayoutError(f"{name} is cut over {len(self.held)} ranks, but has {len(shards)} shards")
        found: dict[int, torch.Tensor] = {}
        for shard, numbers in zip(shards, self.held, strict=True):
            for number, block in zip(numbers, _divide(shard, len(numbers), self.axis, name), strict=True):
                found.setdefault(number, block)
        return join([found[number] for number in range(self.total)], self.axis)


def _divide(tensor: torch.Tensor, count: int, axis: int, name: str) -> Sequence[torch.Tensor]:
    if tensor.shape[axis] % count:
        raise LayoutError(
            f"{name} has shape {tuple(tensor.shape)}, whose axis {axis} does not divide into {count} blocks"
        )
    return tensor.detach().tensor_split(count, axis)  # type: ignore[no-any-return]


def whole(tp: int) -> Blocks:
    return Blocks(0, 1, [[0]] * tp)


def split(axis: int, tp: int, stride: int = 1) -> Blocks:
    return Blocks(axis, tp * stride, [range(rank, tp * stride, tp) for rank in range(tp)])


def by_heads(tp: int, heads: int, kv_heads: int, multiplier: int) -> tuple[Blocks, Blocks]:
    """The rows of Q, and those of K or V, with each KV head copied `multiplier` times in tiled order."""
    if multiplier not in (possible := kv_multipliers(heads, kv_heads, tp)):
        raise LayoutError(
            f"{heads} heads and {kv_heads} KV heads do not divide over {tp} ranks with "
            f"kv_size_multiplier={multiplier}; it can be {choices(possible)}"
        )
    slots = kv_slots(heads, kv_heads, multiplier)
    each = len(slots) // tp
    ranks = [slots[first : first + each] for first in range(0, len(slots), each)]
    return (
        Blocks(0, heads, [[head for slot in own for head in slot.query_heads] for own in ranks]),
        Blocks(0, kv_heads, [[slot.kv_head for slot in own] for own in ranks]),
    )


class Section(NamedTuple):
    names: Sequence[str]  # several, where the parts of a fused layer must share one LoRA factor
    cut: Blocks
    length: int | None = None  # of a rank's share along the axis of joining; needed only among several parts


class Fusion(NamedTuple):
    """A tensor that every rank has: its share of each part, joined on `axis`."""

    name: str
    axis: int
    parts: Sequence[Section]

    @property
    def sources(self) -> list[str]:
        return [name for part in self.parts for name in part.names]

    def local(self, full: Mapping[str, torch.Tensor], rank: int) -> torch.Tensor:
        blocks = []
        for names, cut, length in self.parts:
            own = cut.blocks(_shared(full, names), rank, names[0])
            if length not in (None, found := sum(block.shape[self.axis] for block in own)):
                raise LayoutError(
                    f"{names[0]} has shape {tuple(full[names[0]].shape)}, which gives a rank {found} on axis "
                    f"{self.axis} where {self.name} has room for {length}"
                )
            blocks += own
        return join(blocks, self.axis)

    def full(self, shards: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        found = shards[0].shape[self.axis]
        lengths = [part.length or found for part in self.parts]
        if found != sum(lengths):
            raise LayoutError(
                f"{self.name} has shape {tuple(shards[0].shape)} on a rank, "
                f"but its spec has parts of {listing(lengths)} on axis {self.axis}"
            )
        shares = zip(*(shard.split(lengths, self.axis) for shard in shards), strict=True)
        return {
            name: part.cut.full(share, self.name)
            for part, share in zip(self.parts, shares, strict=True)
            for name in part.names
        }


def _shared(full: Mapping[str, torch.Tensor], names: Sequence[str]) -> torch.Tensor:
    first, *others = (full[name] for name in names)
    if not all(torch.equal(first, other) for other in others):
        raise LayoutError(
            f"Neuron fuses these into one tensor, but they differ: {listing(names)}. Averaging them would "
            "change the adapter; fold it into its base with `neuronpar convert --merge-adapter` instead"
        )
    return first
