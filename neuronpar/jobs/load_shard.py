"""Files to new tensors of one rank."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from neuronpar.checkpoint import crc, less_one
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_model
from neuronpar.checkpoint.replicas import settled
from neuronpar.errors import warn
from neuronpar.layouts import Layout, Rank
from neuronpar.layouts.contents import Policy
from neuronpar.live.bind import position
from neuronpar.live.fill import fill_from
from neuronpar.live.share import share_of
from neuronpar.live.tensor import Part
from neuronpar.models.config import ConfigLike
from neuronpar.ops.tensors import empty
from neuronpar.plan.budget import make_limits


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
    check_crc: bool = False,
) -> dict[str, Any]:
    """Reads one rank's tensors from a checkpoint in any layout, into a new dict under its trainer's names.

    Tied names give the same object.

    Arguments:
        layout, rank: How the model is cut, and which `Rank` to read. Without them it is the whole Hugging
            Face model.
        framework: "numpy" for NumPy arrays, or "torch" for tensors.
        check_crc: As in `load_into`.
        src, dtype, config, threads, drop, source_kv_order, replicas: As in `convert`.

    >>> shard = npar.load_shard("examples/tiny-llama", npar.Megatron(tp=2), npar.Rank(tp=1))
    >>> shard["decoder.layers.0.self_attention.linear_qkv.weight"].shape
    (24, 32)
    """
    limits = make_limits(threads)
    contents = opened = open_model(
        src,
        config,
        drop=drop,
        source_kv_order=source_kv_order,
        replicas=replicas,
        dequantize=dtype is not None,
        share=partial(share_of, layout, rank) if layout else None,
    )
    layout, rank = position(layout, rank, contents.model)
    contents = less_one.for_layout(cast(settled(contents, limits), dtype), layout)
    layout.placed(contents.model, stored=True)  # which refuses what was asked for and is not there
    tensors = layout.tensors(contents.model, rank)
    parts: dict[object, Part] = {}
    shard = {}
    for name, stored_as, shape, pieces in [entry for tensor in tensors for entry in contents.entries(tensor)]:
        if (key := tuple(pieces)) not in parts:
            parts[key] = Part(name, empty(shape, stored_as, framework), pieces)
        shard[name] = parts[key].tensor
    warnings = fill_from(contents, list(parts.values()), limits)
    pieces = [piece for part in parts.values() for piece in part.pieces]
    crc.check_loaded(opened, [contents], pieces, limits, check_crc)
    warn([*contents.warnings, *warnings])
    return shard
