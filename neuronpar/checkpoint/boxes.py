"""Reading a box of a tensor into a new array."""

from __future__ import annotations

from typing import Any

from neuronpar.checkpoint.contents import Contents
from neuronpar.ops.tensors import describe, empty
from neuronpar.plan import Entry, Held, Limits, Memory, Shape, Source, View, crop


def read_box(
    weights: Contents,
    source: Source,
    entry: Entry,
    offset: Shape,
    extent: Shape,
    framework: str,
    limits: Limits,
) -> Any:
    """A new array with a box of a stored tensor."""
    result = empty(extent, entry.dtype, framework)
    pieces = crop(entry.pieces, offset, extent)
    address, dtype, shape, strides, _ = describe(result)
    view = View(Memory(entry.name, address, result), 0, dtype, shape, strides)
    source = source.select({piece.name for piece in pieces})
    weights.require_agreement(
        source.fill([Held(entry.name, view, pieces)], limits, check_replicas=True).differences
    )
    return result
