"""The fingerprints of a checkpoint's tensors, in the types that they are delivered in."""

from __future__ import annotations

from math import prod
from operator import add

from neuronpar.dtypes import DType
from neuronpar.layouts.contents import Contents
from neuronpar.plan import Held, Limits, Memory, Piece, Source, View, row_major, whole
from neuronpar.plan.boxes import chunks
from neuronpar.plan.compose import box

_AT_A_TIME = 1 << 20  # elements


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
    return prints | {
        name: after_cast(source, whole(name, source.shapes[name]).pieces[0], types[name], limits)
        for name in widened
    }


def after_cast(source: Source, piece: Piece, dtype: DType, limits: Limits) -> int:
    """The share that a box has in its tensor's fingerprint, as another type than the source's."""
    from ctypes import addressof, create_string_buffer

    name, total = piece.name, 0
    buffer = create_string_buffer(min(prod(piece.extent), _AT_A_TIME) * dtype.size)
    for start, extent in chunks(piece.extent, _AT_A_TIME):
        view = View(Memory(name, addressof(buffer), buffer), 0, dtype, extent, row_major(extent, dtype.size))
        held = [Held(name, view, box(name, tuple(map(add, piece.offset, start)), extent).pieces)]
        source.fill(held, limits)
        total += Source({name: source.shapes[name]}, held).fingerprints(limits)[name]
    return total % 2**64
