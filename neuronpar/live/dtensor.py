"""Which elements of a DTensor this rank holds, worked out from its placements."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import product
from operator import add
from typing import Any

import numpy

from neuronpar.plan import Piece, crop


def is_dtensor(tensor: object) -> bool:
    modules = (sys.modules.get(f"torch.distributed.{name}") for name in ("tensor", "_tensor"))
    return any(isinstance(tensor, getattr(module, "DTensor", ())) for module in modules)


def local(tensor: Any) -> Any:
    """The tensor that has this rank's bytes."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def local_pieces(tensor: Any, pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces of the local tensor, given those of the global one. Raises ValueError if there are none."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    kept = [numpy.arange(size) for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(f"is placed as {placement!r}; redistribute it to Shard or Replicate")
        # FSDP2 over tensor parallelism takes its chunk of each of the blocks that a later placement cuts.
        blocks = int(getattr(placement, "split_factor", 1))
        chunks = (
            _chunk(_chunk(kept[placement.dim], blocks, block), mesh.size(axis), coordinate[axis])
            for block in range(blocks)
        )
        kept[placement.dim] = numpy.concatenate(list(chunks))
    shape, expected = list(local(tensor).shape), [len(indices) for indices in kept]
    if shape != expected and (0 not in shape or 0 not in expected):
        raise ValueError(f"has the local shape {shape}, but {tensor.placements} gives {expected}")
    found = []
    for runs in product(*map(_runs, kept)):
        at, offset, extent = (tuple(run[i] for run in runs) for i in range(3))
        found += [part._replace(at=tuple(map(add, part.at, at))) for part in crop(pieces, offset, extent)]
    return found


def _chunk(indices: Any, count: int, which: int) -> Any:
    """As torch.chunk cuts: the last chunks may be short or empty."""
    size = -(-len(indices) // count)
    return indices[which * size : (which + 1) * size]


def _runs(indices: Any) -> list[tuple[int, int, int]]:
    """Of each run of consecutive indices: its position, its first index and its length."""
    starts = numpy.flatnonzero(numpy.diff(indices, prepend=-2) != 1).tolist()
    ends = [*starts[1:], len(indices)]
    return [(start, int(indices[start]), end - start) for start, end in zip(starts, ends, strict=False)]
