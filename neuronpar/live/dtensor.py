"""Which elements of a DTensor this rank holds, worked out from its placements."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import add
from typing import Any

from neuronpar.plan import Piece, crop
from neuronpar.plan.placements import Cut, local_boxes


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
    cuts = []
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(f"is placed as {placement!r}; redistribute it to Shard or Replicate")
        blocks = int(getattr(placement, "split_factor", 1))
        cuts.append(Cut(placement.dim, mesh.size(axis), coordinate[axis], blocks))
    return [
        part._replace(at=tuple(map(add, part.at, at)))
        for at, offset, extent in local_boxes(tuple(tensor.shape), cuts, tuple(local(tensor).shape))
        for part in crop(pieces, offset, extent)
    ]
