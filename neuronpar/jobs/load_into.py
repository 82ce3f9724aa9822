"""Files to the tensors that one rank has."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from neuronpar import dtypes
from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.contents import make_limits
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_weights
from neuronpar.checkpoint.replicas import Policy
from neuronpar.checkpoint.reports import warn
from neuronpar.checkpoint.weights import Weights
from neuronpar.layouts import Layout, Rank
from neuronpar.live.bind import Binding
from neuronpar.live.fill import convertible, fill_from
from neuronpar.live.meta_device import materialize, stale_buffers
from neuronpar.live.state_dict import State, own_config, own_position
from neuronpar.live.tensor import Part
from neuronpar.models.config import ConfigLike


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
    share = Binding(weights.model, layout, rank, written=True, ignore=ignore, offered=weights.extras)
    share.bind(module_or_dict, objection)
    warnings = [*weights.warnings, *stale_buffers(module_or_dict)]
    stored_bits = weights.source  # which refuses a checkpoint with gaps
    if share.has_meta:
        warnings += materialize(module_or_dict, share, device)
        share.bind(module_or_dict)
    wide = [part for part in share.parts if any(_dequantized(weights, p.name, part) for p in part.pieces)]
    if wide:
        warnings += fill_from(weights, Casting(weights, dtypes.FLOAT32).source(), wide, limits)
    done = set(wide)
    warn(
        warnings + fill_from(weights, stored_bits, [part for part in share.parts if part not in done], limits)
    )


def _dequantized(weights: Weights, name: str, part: Part) -> bool:
    return name in weights.scaled and part.dtype.size > 1
