"""Files to one rank's tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from neuronpar import dtypes
from neuronpar.errors import listing
from neuronpar.jobs.casting import Casting
from neuronpar.jobs.contents import make_limits
from neuronpar.jobs.finding import PathLike
from neuronpar.jobs.live.filling import Filling, HostBuffer, convertible
from neuronpar.jobs.live.meta import materialize, stale_buffers
from neuronpar.jobs.live.parts import Part
from neuronpar.jobs.live.share import Share, position
from neuronpar.jobs.live.state import State, own_config, own_position
from neuronpar.jobs.opening import open_weights
from neuronpar.jobs.replicas import Policy
from neuronpar.jobs.reports import warn
from neuronpar.jobs.weights import Weights
from neuronpar.layouts import HuggingFace, Layout, Rank
from neuronpar.models.config import ConfigLike
from neuronpar.ops.tensors import empty
from neuronpar.plan import Limits, Source, whole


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
    warn([*weights.warnings, *_fill(weights, casting.source(), list(parts.values()), limits)])
    return shard


def load_into(
    module_or_dict: State,
    src: PathLike,
    layout: Layout | str | None = None,
    rank: Rank | None = None,
    config: ConfigLike | None = None,
    *,
    device: Any = None,
    ignore: Collection[str] = (),
    threads: int | None = None,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
) -> None:
    """Fills one rank's tensors in place, in their own types, from a checkpoint in any layout.

    A whole Hugging Face model, or one made of DTensors, needs no `layout` or `rank`. Meta tensors are
    replaced by new ones on `device`. Names that match a glob pattern in `ignore` are left alone. If any
    other tensor is missing, unexpected or misshapen, one LayoutError lists them and nothing is written.
    """
    limits = make_limits(threads)
    weights = open_weights(
        src,
        config,
        fallback_config=own_config(module_or_dict),
        drop=drop,
        kv_order=source_kv_order,
        replicas=replicas,
    ).settled(limits)

    def objection(part: Part) -> str | None:
        for name in {piece.name for piece in part.pieces}:
            stored = weights.dtypes.get(name)
            if stored is None:
                return "the checkpoint has no such scales"
            if not convertible(dtypes.FLOAT32 if _dequantized(weights, name, part) else stored, part.dtype):
                return f"it is {part.dtype}, and the checkpoint's {stored} cannot be cast to that"
        return None

    layout, rank = own_position(module_or_dict, layout, rank)
    share = Share(weights.model, layout, rank, written=True, ignore=ignore, offered=weights.extras)
    share.bind(module_or_dict, objection)
    warnings = [*weights.warnings, *stale_buffers(module_or_dict)]
    stored_bits = weights.source  # which refuses a checkpoint with gaps
    if share.has_meta:
        warnings += materialize(module_or_dict, share, device)
        share.bind(module_or_dict)
    wide = [part for part in share.parts if any(_dequantized(weights, p.name, part) for p in part.pieces)]
    if wide:
        warnings += _fill(weights, Casting(weights, dtypes.FLOAT32).source(), wide, limits)
    done = set(wide)
    warn(warnings + _fill(weights, stored_bits, [part for part in share.parts if part not in done], limits))


def _dequantized(weights: Weights, name: str, part: Part) -> bool:
    return name in weights.scaled and part.dtype.size > 1


def _fill(weights: Weights, source: Source, parts: Sequence[Part], limits: Limits) -> list[str]:
    """Returns warnings."""
    targets = [(part, part.pieces) for part in parts]
    outcome = Filling(source, targets, HostBuffer(), limits, check_replicas=True).run()
    weights.require_agreement(outcome.differences)
    return overflow_warning(outcome.overflowed)


def overflow_warning(names: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(names))
    return [f"overflow: the cast made finite values infinite in {listing(names)}"] if names else []
