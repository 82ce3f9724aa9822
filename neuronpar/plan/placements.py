"""Which boxes of a tensor a rank holds when torch's DTensor places it on a mesh."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from neuronpar.plan.piece import Shape


class Cut(NamedTuple):
    """One axis of the mesh gives this rank chunk number `which` of `count`, along the tensor's `axis`.

    FSDP2 over tensor parallelism takes its chunk of each of the `blocks` that a later cut makes.
    """

    axis: int
    count: int  # type: ignore[assignment]
    which: int
    blocks: int = 1


class LocalBox(NamedTuple):
    at: Shape  # in the rank's tensor
    offset: Shape  # in the global one
    extent: Shape


def local_boxes(shape: Shape, cuts: Iterable[Cut], local: Shape) -> list[LocalBox]:
    """Raises ValueError unless the cuts, in order, give a tensor of the shape `local`."""
    kept = [[range(size)] for size in shape]
    for axis, count, which, blocks in cuts:
        parts = (_chunk(_chunk(kept[axis], blocks, block), count, which) for block in range(blocks))
        kept[axis] = [run for part in parts for run in part]
    expected = tuple(sum(map(len, runs)) for runs in kept)
    if local != expected and (0 not in local or 0 not in expected):
        raise ValueError(f"has the local shape {list(local)}, but its placements give {list(expected)}")
    if 0 in expected:
        return []
    return [
        LocalBox(tuple(at for at, _ in box), tuple(r.start for _, r in box), tuple(len(r) for _, r in box))
        for box in product(*map(_positioned, kept))
    ]


def _positioned(runs: Sequence[range]) -> list[tuple[int, range]]:
    return list(zip(accumulate(map(len, runs), initial=0), runs, strict=False))


def _chunk(runs: Sequence[range], count: int, which: int) -> list[range]:
    """As torch.chunk cuts: the last chunks may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    low, high = which * size, (which + 1) * size
    return [part for at, run in _positioned(runs) if (part := run[max(low - at, 0) : max(high - at, 0)])]
