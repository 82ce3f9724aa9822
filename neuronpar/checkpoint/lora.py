"""Folding a LoRA adapter into its base. Adapted weights are computed a tile at a time as they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy

from neuronpar import dtypes, ops
from neuronpar.checkpoint import lora_targets
from neuronpar.checkpoint.boxes import read_box
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.lora_settings import require_mergeable, scale_of
from neuronpar.checkpoint.lora_targets import Change
from neuronpar.checkpoint.tie import untied
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError
from neuronpar.layouts.contents import Contents, without
from neuronpar.plan import Entry, Limits, Piece, View, held_whole, row_major, whole

_ROWS_AT_A_TIME = 256


def merged(base: Contents, adapter: Contents, dtype: object) -> Contents:
    """`base` with the adapter folded in, and cast to `dtype` if that is given. Both must be settled."""
    order = "the base goes first, as the source, and the adapter after --merge-adapter"
    if base.model.is_adapter:
        raise CheckpointError(f"{base.root} is a LoRA adapter, not a model; {order}")
    if not adapter.model.is_adapter:
        raise CheckpointError(f"{adapter.root} is a model, not a LoRA adapter; {order}")
    require_mergeable(adapter)
    if base.scaled and dtype is None:
        raise CheckpointError(
            "an adapter cannot be folded into FP8 weights; dequantize them with --dtype bf16"
        )
    changes = lora_targets.changes(base.model, adapter.model)
    if base.model.tied and any(one.tensor.pieces[0].name == base.model.embedding.name for one in changes):
        note = "the adapter changes the embedding or the head alone, so they are no longer tied"
        base = untied(base).said(warnings=[note])
        changes = lora_targets.changes(base.model, adapter.model)
    base = cast(base, dtype)
    factor = lru_cache(maxsize=16)(lambda name: _rows(adapter, name, range(adapter.model.shapes[name][0])))
    computed = {}
    for change in changes:
        for piece in change.tensor.pieces:
            store = _Computed(
                piece, base.dtypes[piece.name], _computation(piece, change, base, adapter, factor)
            )
            view = View(store, 0, store.dtype, piece.extent, row_major(piece.extent, store.dtype.size))
            computed[piece.name] = held_whole(piece.name, view)
    own_tokenizer = adapter.side_files if "tokenizer_config.json" in adapter.side_files else {}
    return replace(
        base,
        held=[*without(base.held, computed), *computed.values()],
        files=[*base.files, *adapter.files],
        side_files={**base.side_files, **own_tokenizer},
    ).said(
        notes=[f"folded the adapter in {adapter.root} into {len(changes)} tensors"],
        warnings=[*adapter.warnings, *lora_targets.tie_warning(base.model, changes)],
    )


def _computation(
    piece: Piece, change: Change, base: Contents, adapter: Contents, factor: Callable[[str], Any]
) -> Callable[[range], Any]:
    """A function from a run of the logical tensor's rows to their merged values, as a matrix of float32."""
    down, up, saved = change.down, change.up, change.saved
    scale = numpy.float32(
        scale_of(adapter.config, change.module, adapter.model.shapes[down][0]) if down else 0
    )
    first = piece.at[piece.axes[0]]  # where the piece starts among the rows of a fused layer

    def summed(rows: range) -> Any:
        own = slice(first + rows.start, first + rows.stop)
        if saved and piece.axes[0]:  # stored transposed
            values = factor(saved).T[own].copy()
        else:
            values = (
                _rows(adapter, saved, range(own.start, own.stop)) if saved else _rows(base, piece.name, rows)
            )
        if down and up:
            left, right = (factor(down).T, factor(up).T) if change.by_input else (factor(up), factor(down))
            values += (left[own] @ right) * scale
        return values

    @cache
    def column_norms() -> Any:
        rows = range(piece.extent[0])
        runs = (rows[start : start + _ROWS_AT_A_TIME] for start in rows[::_ROWS_AT_A_TIME])
        return sum(numpy.square(summed(run)).sum(axis=0) for run in runs) ** 0.5

    def with_magnitude(rows: range) -> Any:
        values, magnitude = summed(rows), factor(str(change.magnitude)).reshape(-1)
        if change.by_input:
            return values * (magnitude / column_norms())
        return (
            values
            * (magnitude[first + rows.start : first + rows.stop] / numpy.linalg.norm(values, axis=1))[:, None]
        )

    return with_magnitude if change.magnitude else summed


def _rows(contents: Contents, name: str, rows: range) -> Any:
    shape = contents.model.shapes[name]
    entry = Entry(name, dtypes.FLOAT32, shape, whole(name, shape).pieces)
    offset, extent = (rows.start, *[0] * (len(shape) - 1)), (len(rows), *shape[1:])
    return read_box(contents, entry, offset, extent, "numpy", Limits(threads=1)).reshape(len(rows), -1)


class _Computed:
    """A store whose bytes are a logical tensor's merged rows."""

    def __init__(self, piece: Piece, dtype: DType, compute: Callable[[range], Any]) -> None:
        self.name = piece.name
        self.dtype = dtype
        self.size = prod(piece.extent) * dtype.size
        self._row = self.size // piece.extent[0]
        self._compute = compute

    def read_into(self, offset: int, buffer: memoryview) -> None:
        first, skip = divmod(offset, self._row)
        values = self._compute(range(first, -(-(offset + len(buffer)) // self._row)))
        rounded = numpy.empty(values.shape, self.dtype.numpy())
        ops.copy(rounded, values)
        buffer[:] = rounded.reshape(-1).view(numpy.uint8)[skip : skip + len(buffer)].data
