"""The fingerprints of a checkpoint's tensors, in the types that they are delivered in."""

from __future__ import annotations

from neuronpar.layouts.contents import Contents
from neuronpar.plan import Held, Limits, Memory, Source, View, row_major
from neuronpar.plan.boxes import chunks
from neuronpar.plan.compose import box

_AT_A_TIME = 1 << 22  # elements


def fingerprints(contents: Contents, limits: Limits) -> dict[str, int]:
    """The engine hashes stored bytes, so a tensor that is widened on the way goes through memory."""
    source, types = contents.source, contents.dtypes
    widened = {
        piece.name
        for held in contents.held
        for piece in held.pieces
        if types.get(piece.name, held.view.dtype) is not held.view.dtype
    }
    prints = source.select(name for name in source.shapes if name not in widened).fingerprints(limits)
    return prints | {name: _through_memory(contents, name, limits) for name in widened}


def _through_memory(contents: Contents, name: str, limits: Limits) -> int:
    from ctypes import addressof, create_string_buffer

    source, dtype = contents.source.select([name]), contents.dtypes[name]
    buffer = create_string_buffer(_AT_A_TIME * dtype.size)
    total = 0
    for offset, extent in chunks(source.shapes[name], _AT_A_TIME):
        view = View(Memory(name, addressof(buffer), buffer), 0, dtype, extent, row_major(extent, dtype.size))
        held = [Held(name, view, box(name, offset, extent).pieces)]
        source.fill(held, limits)
        total += Source(source.shapes, held).fingerprints(limits)[name]
    return total % 2**64
