"""Which boxes of whole tensors a rank's shard holds, for each `ParamType`. Both directions use these.

A whole tensor is a Hugging Face handle or real data; only its shape matters here. A shape that does not fit
raises ValueError.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from neuronpar.arithmetic import block, grouped_qkv_runs


class Seat(NamedTuple):
    rank: int
    ranks: int


ALL = Seat(0, 1)


class Patch(NamedTuple):
    """`data` is a view of the shard, and equals the box of `whole` that starts at `offset`."""

    whole: Tensor
    offset: tuple[int, ...]
    data: Tensor

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.data.shape, strict=True))


def _rows(whole: Tensor, first: int, data: Tensor) -> Patch:
    return Patch(whole, (first, *[0] * (whole.ndim - 1)), data)


def _expect(shard: Tensor, whole: Sequence[int], *cuts: tuple[int, Seat]) -> None:
    """Checks that `shard` is what remains of the shape `whole` after each (axis, share) of `cuts`."""
    shape = list(whole)
    for axis, (_, ranks) in cuts:
        if ranks > 1:
            if axis >= len(shape) or shape[axis] % ranks:
                raise ValueError(f"axis {axis} of {shape} does not divide over {ranks} ranks")
            shape[axis] //= ranks
    if list(shard.shape) != shape:
        raise ValueError(
            f"this rank's share of {list(whole)} is {shape}, but Megatron's is {list(shard.shape)}"
        )


def along(shard: Tensor, whole: Tensor, axis: int, share: Seat) -> Iterator[Patch]:
    """A block of one axis."""
    _expect(shard, whole.shape, (axis, share))
    yield Patch(whole, tuple(share.rank * size * (at == axis) for at, size in enumerate(shard.shape)), shard)


def vocabulary(shard: Tensor, whole: Tensor, share: Seat) -> Iterator[Patch]:
    """A block of rows, after padding at the end. The padding is in no part."""
    padded = len(shard) * share.ranks
    if padded < len(whole):
        raise ValueError(f"Megatron's vocabulary has {padded} rows, too few for {len(whole)} tokens")
    _expect(shard, (padded, *whole.shape[1:]), (0, share))
    first = share.rank * len(shard)
    if first < len(whole):
        yield _rows(whole, first, shard[: len(whole) - first])


def merged(shard: Tensor, wholes: Sequence[Tensor], share: Seat) -> Iterator[Patch]:
    """A block of each whole's rows, one after the other."""
    _expect(shard, (sum(map(len, wholes)), *wholes[0].shape[1:]), (0, share))
    for whole, data in zip(wholes, shard.split([len(whole) // share.ranks for whole in wholes]), strict=True):
        yield from along(data, whole, 0, share)


def fused_qkv(
    shard: Tensor, wholes: Sequence[Tensor], heads: int, groups: int, share: Seat
) -> Iterator[Patch]:
    """A block of Q, K and V interleaved by group. With more ranks than groups, it is part of one group."""
    query, key, value = wholes
    head_dim = len(query) // heads
    if [len(query), len(key), len(value)] != [count * head_dim for count in (heads, groups, groups)]:
        raise ValueError(
            f"Q, K and V have {[len(whole) for whole in wholes]} rows, "
            f"which does not fit args' {heads} heads in {groups} groups"
        )
    total = sum(map(len, wholes))
    _expect(shard, (total, *query.shape[1:]), (0, share))
    at = -block(total, share.ranks, share.rank).start  # where the next run lies, relative to the shard
    for which, run in grouped_qkv_runs(heads, groups, head_dim):
        start, stop = max(at, 0), min(at + len(run), len(shard))
        if start < stop:
            yield _rows(wholes[which], run.start + start - at, shard[start:stop])
        at += len(run)


def by_group(shard: Tensor, whole: Tensor, share: Seat) -> Iterator[Patch]:
    """A shard of [groups, sections, rows, ...], whose whole has the sections outermost and is flat."""
    groups, sections, rows = shard.shape[:3]
    if whole.ndim == 1 and shard.shape[3:] == (1,):
        shard = shard[..., 0]
    if (groups * share.ranks * sections * rows, *shard.shape[3:]) != whole.shape:
        raise ValueError(
            f"{share.ranks} ranks with {groups} groups of {[sections * rows, *shard.shape[3:]]} each "
            f"do not make {list(whole.shape)}"
        )
    for section in range(sections):
        for group in range(groups):
            first = ((section * share.ranks + share.rank) * groups + group) * rows
            yield _rows(whole, first, shard[group, section])


def stacked_experts(shard: Tensor, whole: Tensor, experts: Seat, share: Seat) -> Iterator[Patch]:
    """Local experts against transposed ones: [e, 2, f, H] in [E, H, 2F], or [e, H, f] in [E, F, H]."""
    count, inputs, outputs = whole.shape
    first = experts.rank * len(shard)
    if shard.ndim == 3:
        _expect(shard, (count, outputs, inputs), (0, experts), (2, share))
        yield Patch(whole, (first, share.rank * shard.shape[2], 0), shard.mT)
        return
    _expect(shard, (count, 2, outputs // 2, inputs), (0, experts), (2, share))
    for half in range(2):
        yield Patch(whole, (first, 0, (half * share.ranks + share.rank) * shard.shape[2]), shard[:, half].mT)
