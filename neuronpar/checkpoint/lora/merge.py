"""Folding a LoRA adapter into its base. Adapted weights are computed a tile at a time as they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from operator import mul
from typing import Any

import numpy

from neuronpar import dtypes
from neuronpar.checkpoint.boxes import read_box
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.lora import names
from neuronpar.checkpoint.lora.modules import fitted
from neuronpar.checkpoint.lora.settings import refuse_other_lora, require_plain
from neuronpar.checkpoint.lora.targets import Change, changes_for
from neuronpar.checkpoint.lora.update import Update
from neuronpar.checkpoint.unread import adapter_beside
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, counted
from neuronpar.layouts.contents import Contents, without
from neuronpar.models import quantization
from neuronpar.plan import Entry, Held, Limits, Piece, Tensor, View, row_major, whole
from neuronpar.plan.boxes import Box, read_elements
from neuronpar.plan.compose import box
from neuronpar.storage import side_files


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
    require_plain(adapter.config, f"the adapter in {adapter.root}", adapter.model.shapes)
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

    @lru_cache(maxsize=16)
    def factor(name: str) -> Any:
        shape = adapter.model.shapes[name]
        return _read(adapter, whole(name, shape), dtypes.FLOAT32, ((0,) * len(shape), shape))

    held = [one for change in changes for one in _Merged(change, base, adapter, factor).held()]
    own = {name: path for name, path in adapter.side_files.items() if name != "README.md"}
    beside = side_files.combined([own, base.side_files])
    left_out = {**base.left_out, **adapter.left_out}
    if adapter.root == base.root:  # each lists the other's files
        left_out = {name: why for name, why in base.left_out.items() if name in adapter.left_out}
    return replace(
        base,
        left_out=left_out,
        held=[*without(base.held, {one.pieces[0].name for one in held}), *held],
        files=[*base.files, *adapter.files],
        side_files=beside,
    ).said(
        notes=[
            *adapter.notes,
            f"folded the adapter in {adapter.root} into {counted(len(changes), 'tensor')}",
        ],
        warnings=[
            *adapter.warnings,
            *side_files.passed_over([own], beside),
            *names.shortfall(adapter.model, base.model, parts),
        ],
    )


class _Merged:
    """A store whose bytes are a stored tensor's, merged."""

    computed = True  # so its name is no file's
    request_size = 1 << 20  # which the cache holds

    def __init__(
        self, change: Change, base: Contents, adapter: Contents, factor: Callable[[str], Any]
    ) -> None:
        self._tensor = tensor = change.tensor
        self.name, self._dtype = tensor.name, base.dtypes[tensor.pieces[0].name]
        self.size = prod(tensor.shape) * self._dtype.size
        if saved := change.parts.get("saved"):
            start = partial(_read, adapter, whole(saved, tensor.shape), adapter.dtypes[saved])
        else:
            start = partial(_read, base, tensor, self._dtype)
        self._update = Update(change, factor, start)

    def held(self) -> list[Held]:
        """One for each piece."""
        shape = self._tensor.shape
        view = View(self, 0, self._dtype, shape, row_major(shape, self._dtype.size))
        return [_alone(view, piece) for piece in self._tensor.pieces]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        shape, size = self._tensor.shape, self._dtype.size
        if shape[1:] and 8 * shape[-1] * size <= len(buffer):  # whole rows make one box, and a range three
            read_elements(shape[:-1], shape[-1] * size, offset, buffer, self._write_rows)
        else:
            read_elements(shape, size, offset, buffer, self._write)

    def _write_rows(self, rows: Box, buffer: memoryview) -> None:
        self._write(((*rows[0], 0), (*rows[1], self._tensor.shape[-1])), buffer)

    def _write(self, part: Box, buffer: memoryview) -> None:
        self._update.write(part, numpy.frombuffer(buffer, self._dtype.numpy()).reshape(part[1]))


def _alone(view: View, piece: Piece) -> Held:
    """A piece of a stored tensor, as a tensor by itself."""
    offset = sum(map(mul, piece.at, view.strides))
    strides = tuple(view.strides[axis] * step for axis, step in zip(piece.axes, piece.steps, strict=True))
    own = view._replace(offset=offset, shape=piece.extent, strides=strides)
    return Held(piece.name, own, box(piece.name, piece.offset, piece.extent).pieces)


def _read(contents: Contents, tensor: Tensor, dtype: DType, part: Box) -> Any:
    entry = Entry(tensor.name, dtype, tensor.shape, tensor.pieces)
    return read_box(contents, entry, *part, "numpy", Limits(threads=1))
