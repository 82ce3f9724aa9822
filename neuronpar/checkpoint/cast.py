"""The element type that each tensor is delivered in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from neuronpar import dtypes
from neuronpar.checkpoint.contents import Contents
from neuronpar.dtypes import DType
from neuronpar.errors import LayoutError, plain
from neuronpar.models import fp8
from neuronpar.plan import Entry, Source, Tensor

TARGETS = (dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)


class Casting:
    """With no `dtype` every tensor keeps its type, and FP8 weights their scales.

    With one, floating-point weights are cast and FP8 weights dequantized; integers, scales and
    routing corrections are spared.
    """

    def __init__(self, weights: Contents, dtype: object = None) -> None:
        self.weights = weights
        self.dtype = None if dtype is None else dtypes.parse(dtype)
        if self.dtype is not None and self.dtype not in TARGETS:
            raise ValueError(f"cannot cast a model to {self.dtype}; use bf16, fp16 or fp32")
        self.dequantizes = self.dtype is not None and bool(weights.scaled)
        self._block = None if self.dtype else fp8.block_of(weights.config)
        used_up = {name + fp8.SUFFIX for name in weights.scaled} if self.dequantizes else set()
        self.dtypes = {
            name: self._target(name, dtype) for name, dtype in weights.dtypes.items() if name not in used_up
        }

    def source(self) -> Source:
        if not self.dequantizes:
            return self.weights.source
        return Source(self.weights.shapes, self.weights.held)

    def entries(self, tensor: Tensor) -> Sequence[Entry]:
        """What is delivered for a stored tensor: itself, and its scales if it stays FP8."""
        name = tensor.pieces[0].name
        dtype = self.dtypes.get(name)
        if dtype is None:  # scales that dequantizing has used up
            return ()
        for piece in tensor.pieces:
            if self.dtypes[piece.name] is not dtype:
                raise LayoutError(
                    f"{tensor.name} joins {name} ({dtype}) and {piece.name} ({self.dtypes[piece.name]}); choose "
                    "one type for them with --dtype"
                )
        entry = Entry(tensor.name, dtype, tensor.shape, tensor.pieces)
        if self._block and name in self.weights.scaled and name not in self.weights.extras:
            return (entry, *self.entries(fp8.scales_of(tensor, self.weights.shapes, self._block)))
        return (entry,)

    def config(self) -> Mapping[str, Any]:
        return self.weights.config if self.dtype is None else self.weights.config_after_cast(self.dtype)

    def bytes_by_dtype(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for name, dtype in self.dtypes.items():
            sizes[dtype.name] += prod(self.weights.shapes[name]) * dtype.size
        return dict(sizes.most_common())

    def _target(self, name: str, stored: DType) -> DType:
        if self.dtype is None or self.weights.keeps_type(name) or not stored.castable:
            return stored
        if stored.size == 1 and name not in self.weights.scaled:
            raise LayoutError(
                f"{plain(name)} is {stored} with no {plain(name)}{fp8.SUFFIX}. A cast without its scales "
                "would give wrong weights; convert without --dtype to keep it as it is"
            )
        return self.dtype
