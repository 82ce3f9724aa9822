"""Folding a LoRA adapter into its base. Adapted weights are computed a tile at a time as they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy

from neuronpar import dtypes, ops
from neuronpar.checkpoint.boxes import read_box
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.lora import names
from neuronpar.checkpoint.lora.modules import fitted
from neuronpar.checkpoint.lora.settings import refuse_other_lora, require_mergeable
from neuronpar.checkpoint.lora.targets import Change, changes_for
from neuronpar.checkpoint.unread import adapter_beside
from neuronpar.errors import CheckpointError
from neuronpar.layouts.contents import Contents, without
from neuronpar.models import quantization
from neuronpar.plan import Entry, Held, Limits, Piece, Shape, View, row_major, whole
from neuronpar.plan.compose import box, put
from neuronpar.storage import side_files

_ROWS_AT_A_TIME = 256


def merged(base: Contents, adapter: Contents, dtype: object) -> Contents:
    """`base` with the adapter folded in, and cast to `dtype` if that is given. Both must be settled."""
    order = "the base goes first, as the source, and the adapter after --merge-adapter"
    if base.model.is_adapter:
        raise CheckpointError(f"{base.root} is a LoRA adapter, not a model; {order}")
    if option := adapter_beside(adapter):
        raise CheckpointError(
            f"{adapter.root} holds both a model and an adapter; for the adapter, give {option}"
        )
    if not adapter.model.is_adapter:
        refuse_other_lora(adapter)
        raise CheckpointError(f"{adapter.root} is a model, not a LoRA adapter; {order}")
    require_mergeable(adapter)
    if quantization.any_quantized(base.dtypes) and (dtype is None or not base.scaled):
        quantization.scales_of(base.model.config)  # which refuses a packed format by name
        raise CheckpointError(
            "an adapter cannot be folded into FP8 weights; dequantize them with --dtype bf16"
        )
    parts = names.parts_of(adapter.model)
    base = base.said(notes=names.on_wrapping(adapter.model, parts))
    base, targets = fitted(base, adapter, parts)
    found, _ = names.base_tensors(base.model, targets)
    changes = changes_for(base.model, adapter.model, targets, found)
    base = cast(base, dtype)
    factor = lru_cache(maxsize=16)(
        lambda name: _rows(adapter, name, (), range(adapter.model.shapes[name][0]))
    )
    held = [
        _Sheet(piece, change, base, adapter, factor).held()
        for change in changes
        for piece in _matrices(change)
    ]
    own = {name: path for name, path in adapter.side_files.items() if name != "README.md"}
    beside = side_files.combined([own, base.side_files])
    left_out = {**base.left_out, **adapter.left_out}
    if adapter.root == base.root:  # each lists the other's files
        left_out = {name: why for name, why in base.left_out.items() if name in adapter.left_out}
    count = "1 tensor" if len(changes) == 1 else f"{len(changes)} tensors"
    return replace(
        base,
        left_out=left_out,
        held=[*without(base.held, {one.pieces[0].name for one in held}), *held],
        files=[*base.files, *adapter.files],
        side_files=beside,
    ).said(
        notes=[*adapter.notes, f"folded the adapter in {adapter.root} into {count}"],
        warnings=[
            *adapter.warnings,
            *side_files.passed_over([own], beside),
            *names.shortfall(adapter.model, base.model, parts),
        ],
    )


def _matrices(change: Change) -> Iterator[Piece]:
    """The tensor's pieces, with a stack of experts taken apart."""
    for piece in change.tensor.pieces:
        if change.experts and len(piece.extent) == 3:
            for expert in range(change.experts):
                yield piece._replace(offset=(expert, 0, 0), extent=put(piece.extent, 0, 1), at=(expert, 0, 0))
        else:
            yield piece


class _Sheet:
    """A store whose bytes are the merged rows of a logical tensor, or of one expert's part of it."""

    computed = True  # so its name is no file's

    def __init__(
        self, piece: Piece, change: Change, base: Contents, adapter: Contents, factor: Callable[[str], Any]
    ) -> None:
        self.name = piece.name
        self._piece, self._change, self._factor = piece, change, factor
        self._base, self._adapter = base, adapter
        self._dtype = base.dtypes[piece.name]
        self._lead = piece.offset[:1] if change.experts and len(piece.extent) == 3 else ()
        self._count = piece.extent[len(self._lead)]
        self.size = prod(piece.extent) * self._dtype.size
        # Whether the logical rows run down the stored matrix, and where they lie in it.
        axis = piece.axes[len(self._lead)]
        self._upright = axis == bool(change.experts) or len(change.tensor.shape) > 2 + bool(change.experts)
        self._first, self._step = piece.at[axis], piece.steps[len(self._lead)]

    def held(self) -> Held:
        extent = self._piece.extent
        view = View(self, 0, self._dtype, extent, row_major(extent, self._dtype.size))
        return Held(self.name, view, box(self.name, self._piece.offset, extent).pieces)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        row = self.size // self._count
        first, skip = divmod(offset, row)
        rows = range(first, -(-(offset + len(buffer)) // row))
        values = self._summed(rows)
        if name := self._change.parts.get("lora_magnitude_vector"):
            magnitude = self._factor(name).reshape(-1)
            if self._rows_are_inputs:
                values *= magnitude / self._column_norms
            else:
                values *= (magnitude[self._among_stored(rows)] / numpy.linalg.norm(values, axis=1))[:, None]
        rounded = numpy.empty(values.shape, self._dtype.numpy())
        ops.copy(rounded, values)
        buffer[:] = rounded.reshape(-1).view(numpy.uint8)[skip : skip + len(buffer)].data

    @property
    def _rows_are_inputs(self) -> bool:
        return self._change.by_input == self._upright

    def _among_stored(self, rows: range) -> slice:
        return slice(self._first + rows.start * self._step, self._first + rows.stop * self._step, self._step)

    def _summed(self, rows: range) -> Any:
        """As a matrix of float32."""
        change, own = self._change, self._among_stored(rows)
        values, scale = self._start(rows), numpy.float32(change.scale)
        if change.factors:
            down, up = map(self._factor, change.factors)
            if change.experts:  # A is [experts, rank, in] and B is [out, rank, experts]
                expert = self._piece.at[0]
                down, up = numpy.split(down, change.experts)[expert], up[:, expert :: change.experts]
            left, right = (down.T, up.T) if self._rows_are_inputs else (up, down)
            values += (left[own] @ right) * scale
        if name := change.parts.get("lora_bias"):
            values += self._factor(name)[own] * scale
        for row, token in enumerate(change.tokens):
            if token in rows:
                values[token - rows.start] = self._factor(change.parts["trainable_tokens_delta"])[row]
        return values

    def _start(self, rows: range) -> Any:
        """The base's rows, or those of the tensor that the adapter saved in its place."""
        saved, piece = self._change.parts.get("saved"), self._piece
        if not saved:
            top = piece.offset[len(self._lead)]  # not 0 where the roles of a stored tensor take turns
            return _rows(self._base, piece.name, self._lead, range(top + rows.start, top + rows.stop))
        if len(piece.extent) == len(self._change.tensor.shape) and self._upright and self._step == 1:
            return _rows(
                self._adapter, saved, self._lead, range(self._first + rows.start, self._first + rows.stop)
            )
        index = [slice(at, at + 1) for at in piece.at]
        for axis, step, count in zip(piece.axes, piece.steps, piece.extent, strict=True):
            index[axis] = slice(piece.at[axis], piece.at[axis] + step * count, step)
        stored = self._factor(saved).reshape(self._change.tensor.shape)[tuple(index)]
        logical = numpy.moveaxis(stored, piece.axes, range(len(piece.axes)))
        return logical.reshape(self._count, -1)[rows.start : rows.stop].copy()

    @cached_property
    def _column_norms(self) -> Any:
        rows = range(self._count)
        runs = (rows[start : start + _ROWS_AT_A_TIME] for start in rows[::_ROWS_AT_A_TIME])
        return sum(numpy.square(self._summed(run)).sum(axis=0) for run in runs) ** 0.5


def _rows(contents: Contents, name: str, lead: Shape, rows: range) -> Any:
    """A run of rows, at the index `lead` of the axes before them."""
    shape = contents.model.shapes[name]
    entry = Entry(name, dtypes.FLOAT32, shape, whole(name, shape).pieces)
    rest = shape[len(lead) + 1 :]
    offset, extent = (*lead, rows.start, *[0] * len(rest)), (*[1] * len(lead), len(rows), *rest)
    return read_box(contents, entry, offset, extent, "numpy", Limits(threads=1)).reshape(len(rows), -1)
