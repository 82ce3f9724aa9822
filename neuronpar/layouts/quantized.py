"""Quantized releases as ordinary weights that are multiplied by their scales as they are read.

Block-scaled FP8 is not among these, where its scales can also be cut and kept.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from neuronpar import dtypes, storage
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.formats import nibbles
from neuronpar.models import quantization
from neuronpar.models.config import amended
from neuronpar.plan import File, Reader, Scale, Shape, View, row_major
from neuronpar.plan.chunked import Stored
from neuronpar.plan.stores import Unpacked

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4")
_OF_ACTIVATIONS = (
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "k_scale",
    "v_scale",
    "q_scale",
)
_MX_BLOCK = 32


class Dequantized(NamedTuple):
    tensors: Mapping[str, Stored]
    config: Mapping[str, Any]
    left_out: dict[str, str]


def dequantized(
    tensors: Mapping[str, Stored], config: Mapping[str, Any], whole_scales: bool = False
) -> Dequantized:
    """As they are, unless the config names one of the `METHODS`. `whole_scales` is as in `Hints`."""
    stated = quantization.stated(config)
    if (
        not isinstance(stated, Mapping)
        or stated.get("quant_method") not in METHODS
        or (
            not whole_scales
            and quantization.can_cut(config, {name: one.dtype for name, one in tensors.items()})
        )
    ):
        return Dequantized(tensors, config, {})
    release = _Release(tensors, stated)
    found = dict(map(release.weight, tensors))
    if not release.used:
        return Dequantized(tensors, config, {})
    left_out = {
        name: "for scaling activations, not weights" for name in found if name.endswith(_OF_ACTIVATIONS)
    }
    found = {name: one for name, one in found.items() if name not in release.used and name not in left_out}
    return Dequantized(found, amended(config, quantization_config=None), left_out)


class _Release:
    def __init__(self, tensors: Mapping[str, Stored], stated: Mapping[str, Any]) -> None:
        self._tensors, self._stated = tensors, stated
        self._files: dict[tuple[str, bytes], Unpacked] = {}
        self.used: set[str] = set()

    def weight(self, name: str) -> tuple[str, Stored]:
        stored = self._tensors[name]
        if name.endswith("_blocks") and self._stated["quant_method"] == "mxfp4":
            return name.removesuffix("_blocks"), self._mxfp4(name)
        if name.endswith(".weight_packed"):
            return name.removesuffix("_packed"), self._compressed(name)
        sibling = quantization.sibling_scale(name)
        if quantization.is_fp8(stored.dtype):
            scales = next((n for n in (quantization.scale_name(name), sibling) if n in self._tensors), None)
            return name, self._scaled(name, self._take(name), scales or name + "_scale")
        if (
            stored.dtype.name == "int8"
            and self._stated["quant_method"] == "fp8"
            and sibling
            and sibling in self._tensors
        ):
            return name, self._fp4(name, sibling)
        if quantization.is_quantized(name, stored.dtype) and name + "_scale" in self._tensors:
            raise quantization.Packed(
                f"{self._stated['quant_method']} to {stored.dtype} (it has {plain(name)})"
            )
        return name, stored

    def _take(self, name: str, needed_by: str | None = None) -> View:
        view = self._tensors.get(name)
        if view is None:
            raise CheckpointError(f"{plain(needed_by or '')} is quantized, but {plain(name)} is missing")
        if not isinstance(view, View):
            raise CheckpointError(f"{plain(name)} is quantized and cut over ranks, which is not supported")
        if needed_by:
            self.used.add(name)
        return view

    def _nibbles(self, name: str, codes: bytes, shape: Shape) -> View:
        packed = self._take(name)
        dense = packed.strides == row_major(packed.shape, packed.dtype.size)
        room = 2 * prod(packed.shape[len(shape) - 1 :]) * packed.dtype.size
        if (
            len(shape) < 2
            or not dense
            or packed.shape[: len(shape) - 1] != shape[:-1]
            or not 0 <= room - shape[-1] < 8
        ):
            raise CheckpointError(
                f"{plain(name)}, {packed.dtype} {list(packed.shape)}, does not hold {list(shape)} weights of four bits"
            )
        store: File | Reader = packed.store  # type: ignore[assignment]
        file = self._files.setdefault((store.name, codes), Unpacked(store, codes))
        return nibbles.unpacked(packed, file, shape)

    def _mxfp4(self, name: str) -> View:
        """gpt-oss's experts, which are [in, out] once they are plain."""
        shape = self._tensors[name].shape
        view = self._nibbles(name, nibbles.E2M1, (*shape[:-2], prod(shape[-2:-1]) * _MX_BLOCK))
        view = self._scaled(name, view, name.removesuffix("blocks") + "scales", (1, _MX_BLOCK))
        assert view.scale
        return _transposed(view)._replace(scale=Scale(_transposed(view.scale.view), (_MX_BLOCK, 1)))

    def _fp4(self, name: str, scales: str) -> View:
        """DeepSeek-V4's experts."""
        shape = self._tensors[name].shape
        view = self._nibbles(name, nibbles.E2M1, (*shape[:-1], 2 * prod(shape[-1:])))
        return self._scaled(name, view, scales, (1, _MX_BLOCK))

    def _compressed(self, name: str) -> View:
        weight = name.removesuffix("_packed")
        for ending, what in (
            ("_zero_point", "zero points"),
            ("_g_idx", "reordered groups"),
            ("_global_scale", "NVFP4"),
        ):
            if weight + ending in self._tensors:
                raise quantization.Packed(f"compressed-tensors with {what} (it has {plain(weight + ending)})")
        kinds = {
            f"{scheme.get('num_bits')} bits of {scheme.get('type', 'int')}" for scheme in self._schemes()
        }
        if kinds != {"4 bits of int"}:
            raise quantization.Packed(f"compressed-tensors to {listing(sorted(kinds)) or 'an unstated type'}")
        view = self._nibbles(name, nibbles.OFFSET_INT4, _numbers(self._take(weight + "_shape", name)))
        return self._scaled(name, view, weight + "_scale")

    def _schemes(self) -> list[Mapping[str, Any]]:
        groups = self._stated.get("config_groups")
        every = (
            [one for one in groups.values() if isinstance(one, Mapping)]
            if isinstance(groups, Mapping)
            else []
        )
        return [scheme for group in every if isinstance(scheme := group.get("weights"), Mapping)]

    def _scaled(self, name: str, view: View, scales: str, block: tuple[int, int] | None = None) -> View:
        """With a factor for the whole matrix, for each row, or for each block of a size that the config gives."""
        factors = self._take(scales, name)
        if name + "_zero_point" in self._tensors:
            raise quantization.Packed(
                f"compressed-tensors with zero points (it has {plain(name)}_zero_point)"
            )
        if factors.dtype is dtypes.UINT8:
            factors = factors._replace(dtype=dtypes.FLOAT8_E8M0)
        if len(view.shape) < 2 or 0 in view.shape:
            raise CheckpointError(
                f"{plain(name)} is quantized, but is no matrix: it has the shape {list(view.shape)}"
            )
        *outer, rows, columns = view.shape
        stated = [block] if block else [(rows, columns), (1, columns), *self._blocks()]
        shapes = {
            (min(height, rows), min(width, columns)): (*outer, -(-rows // height), -(-columns // width))
            for height, width in stated
        }
        fitting = [one for one, needed in shapes.items() if _stands_for(factors.shape, needed)]
        if not fitting:
            raise CheckpointError(
                f"{plain(scales)} has the shape {list(factors.shape)}, which is a factor neither for all of a weight "
                f"of {list(view.shape)}, nor for each row, nor for each block that the quantization_config gives"
            )
        if fitting[1:]:
            raise CheckpointError(
                f"{plain(scales)} has the shape {list(factors.shape)}, so it could have a factor for each "
                f"{' or each '.join(f'{height} x {width}' for height, width in fitting)} of a weight of "
                f"{list(view.shape)}. Dequantize this model with its own library"
            )
        needed = shapes[fitting[0]]
        strides = iter(stride for stride, n in zip(factors.strides, factors.shape, strict=True) if n != 1)
        factors = factors._replace(
            shape=needed, strides=tuple(0 if n == 1 else next(strides) for n in needed)
        )
        return view._replace(scale=Scale(factors, fitting[0]))

    def _blocks(self) -> list[tuple[int, int]]:
        blocks = []
        for scheme in (*self._schemes(), {"block_structure": self._stated.get("weight_block_size")}):
            match scheme.get("block_structure") or [1, scheme.get("group_size")]:
                case [int(height), int(width)] if min(height, width) > 0:
                    blocks.append((height, width))
        return blocks


def _stands_for(stored: Shape, needed: Shape) -> bool:
    """Axes of one may be left out or added, but not moved: [1, n] has a factor for each of n blocks of columns."""
    if len(stored) == len(needed):
        return stored == needed
    return [n for n in stored if n != 1] == [n for n in needed if n != 1]


def _transposed(view: View) -> View:
    *outer, rows, columns = zip(view.shape, view.strides, strict=True)
    shape, strides = zip(*outer, columns, rows, strict=True)
    return view._replace(shape=shape, strides=strides)


def _numbers(view: View) -> Shape:
    code = {"int32": "i", "int64": "q"}.get(view.dtype.name)
    if code is None or len(view.shape) != 1 or view.shape[0] > 8:
        return ()
    store: File | Reader = view.store  # type: ignore[assignment]
    data = storage.read_range(store, view.offset, view.shape[0] * view.dtype.size)
    return struct.unpack(f"<{view.shape[0]}{code}", data)
