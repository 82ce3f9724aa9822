"""Reading a box of a tensor into a new array."""

from __future__ import annotations

from typing import Any

from neuronpar.checkpoint.replicas import require_agreement
from neuronpar.layouts.contents import Contents
from neuronpar.ops.tensors import describe, empty
from neuronpar.plan import Entry, Held, Limits, Memory, Shape, View, crop


def read_box(
    contents: Contents, entry: Entry, offset: Shape, extent: Shape, framework: str, limits: Limits
) -> Any:
    """A new array with a box of a stored tensor."""
    result = empty(extent, entry.dtype, framework)
    pieces = crop(entry.pieces, offset, extent)
    address, dtype, shape, strides, _ = describe(result)
    view = View(Memory(entry.name, address, result), 0, dtype, shape, strides)
    source = contents.source.select({piece.name for piece in pieces})
    require_agreement(contents, source.fill([Held(entry.name, view, pieces)], limits, True).differences)
    return result
