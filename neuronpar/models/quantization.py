"""Quantized weights. Block-scaled FP8 is cut with its scales as companions; other methods are known by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, NoTable, plain
from neuronpar.models.companions import Companion
from neuronpar.models.config import text_part
from neuronpar.plan import Scale, View

_SUFFIX = "_scale_inv"
_PACKED = {
    "GPTQ or AWQ": (".qweight", ".qzeros"),
    "MXFP4": ("_blocks",),
    "bitsandbytes": (".absmax", ".quant_map", ".SCB"),
    "compressed-tensors": (".weight_packed",),
}
_PACKED_ENDINGS = tuple(ending for endings in _PACKED.values() for ending in endings)
_PART = re.compile(r"\.shard_\d+\.weight$")
_WEIGHTS = (".weight", ".W_q", ".codes", "._data", "_qdata")


def is_fp8(dtype: DType) -> bool:
    return dtype.name.startswith(("float8_e4", "float8_e5"))


def scale_name(weight: str) -> str:
    return weight + _SUFFIX


def sibling_scale(weight: str) -> str | None:
    return weight.removesuffix("weight") + "scale" if weight.endswith(".weight") else None


def is_scale(name: str) -> bool:
    return name.endswith(_SUFFIX)


def is_of_quantized(name: str) -> bool:
    """Whether only a quantized model has a tensor of this name."""
    return name.endswith((_SUFFIX, ".weight_scale", *_PACKED_ENDINGS))


def stated(config: Mapping[str, Any]) -> Any:
    return config.get("quantization_config") or text_part(config).get("quantization_config")


def is_quantized(name: str, dtype: DType) -> bool:
    """Whether a tensor is a weight that means nothing without its scales, or holds packed ones."""
    narrow = dtype.size == 1 and dtype.name != "bool" and not name.endswith(("bias", "mask"))
    return narrow or name.endswith(_PACKED_ENDINGS) or ("int" in dtype.name and name.endswith(_WEIGHTS))


def any_quantized(types: Mapping[str, DType]) -> bool:
    return any(is_quantized(name, dtype) or is_scale(name) for name, dtype in types.items())


def block_scales(config: Mapping[str, Any]) -> Companion | None:
    """`scales_of`, for a reader that leaves it to the tensors whether another method's entry is true."""
    try:
        return scales_of(config)
    except Packed:
        return None


def can_cut(config: Mapping[str, Any], types: Mapping[str, DType]) -> bool:
    """Whether the scales are companions. Not as DeepSeek-V4 names them, nor if a tensor's parts have their own."""
    quantized = (name for name, dtype in types.items() if is_quantized(name, dtype))
    return bool(block_scales(config)) and not any(
        sibling_scale(name) in types or _PART.search(name) for name in quantized
    )


def scales_of(config: Mapping[str, Any]) -> Companion | None:
    """The scales of a block-scaled FP8 model, or None for a plain one. Other methods are refused."""
    settings = stated(config)
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise CheckpointError(f"the config's quantization_config must be an object, not {settings!r}")
    method = settings.get("quant_method") or (
        "bitsandbytes" if "load_in_8bit" in settings else "an unnamed method"
    )
    block = settings.get("weight_block_size")
    if method != "fp8" or block is None:
        raise Packed("fp8 without weight_block_size" if method == "fp8" else str(method))
    if not (
        isinstance(block, (list, tuple)) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    ):
        raise CheckpointError(f"the config's weight_block_size must be two positive integers, not {block!r}")
    return Companion(_SUFFIX, tuple(block))


def scaled(name: str, view: View, factors: View | None, block: tuple[int, ...]) -> View:
    """An FP8 matrix, or a stack of them, that is multiplied by its scales when it is read as a wider type."""
    if factors is None:
        raise CheckpointError(
            f"{plain(name)} is {view.dtype}, but its scales, {plain(scale_name(name))}, are missing"
        )
    needed = Companion("", ((1,) * len(view.shape) + block)[-len(view.shape) :]).shape(view.shape or (1, 1))
    if factors.shape != needed:
        raise CheckpointError(
            f"{plain(scale_name(name))} has the shape {list(factors.shape)}, but a weight of {list(view.shape)} "
            f"with weight_block_size={list(block)} needs {list(needed)}"
        )
    return view._replace(scale=Scale(factors, (block[0], block[1])))


class Straddled(CheckpointError):
    """A stored weight has a block that lies in two of its logical tensors."""


class Packed(NoTable):
    """The weights are quantized in a way that only their own library can undo."""

    def __str__(self) -> str:
        return (
            f"this model is quantized with {super().__str__()}, whose weights cannot be cut or cast as they are. "
            "--dtype dequantizes the methods fp8, fbgemm_fp8 and mxfp4, and compressed-tensors' FP8 and symmetric "
            "INT4; any other must be dequantized first"
        )


def refuse_packed(names: Iterable[str]) -> None:
    for name in names:
        for method, endings in _PACKED.items():
            if name.endswith(endings):
                raise Packed(f"{method} (it has {plain(name)})")
