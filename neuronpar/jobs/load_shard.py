"""Files to new tensors of one rank."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.contents import make_limits
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_weights
from neuronpar.checkpoint.replicas import Policy
from neuronpar.checkpoint.reports import warn
from neuronpar.layouts import HuggingFace, Layout, Rank
from neuronpar.live.bind import position
from neuronpar.live.fill import fill_from
from neuronpar.live.tensor import Part
from neuronpar.models.config import ConfigLike
from neuronpar.ops.tensors import empty
from neuronpar.plan import whole


def load_shard(
    src: PathLike,
    layout: Layout | str | None = None,
    rank: Rank | None = None,
    dtype: object = None,
    config: ConfigLike | None = None,
    framework: str = "numpy",
    *,
    threads: int | None = None,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
) -> dict[str, Any]:
    """One rank's tensors in `layout`, under its trainer's names, from a checkpoint in any layout.

    They are NumPy arrays, or torch tensors with `framework="torch"`. Tied names give the same object.
    """
    limits = make_limits(threads)
    weights = open_weights(src, config, drop=drop, kv_order=source_kv_order, replicas=replicas)
    layout, rank = position(layout, rank, weights.model)
    weights = weights.settled(limits)
    model, casting = weights.model, Casting(weights, dtype)
    if isinstance(layout, HuggingFace):
        spelling = layout.spelling(model, weights.spelling.record(model))
        tensors = [*spelling.tensors(model, tied_head=True), *(whole(*one) for one in weights.extras.items())]
    else:
        tensors = layout.tensors(model, rank)
    parts: dict[object, Part] = {}
    shard = {}
    for name, stored_as, shape, pieces in [entry for tensor in tensors for entry in casting.entries(tensor)]:
        if (key := tuple(pieces)) not in parts:
            parts[key] = Part(name, empty(shape, stored_as, framework), pieces)
        shard[name] = parts[key].tensor
    warn([*weights.warnings, *fill_from(weights, casting.source(), list(parts.values()), limits)])
    return shard
