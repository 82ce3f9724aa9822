"""Block-scaled FP8. The scales are logical tensors too, and are cut wherever their weights are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar.errors import CheckpointError, LayoutError
from neuronpar.plan import Piece, Shape, Tensor

SUFFIX = "_scale_inv"
Block = tuple[int, int]


class SplitBlock(LayoutError):
    """A cut or a joint lies inside a block, whose one scale cannot be divided."""


def block_of(config: Mapping[str, Any]) -> Block | None:
    """The block size of a block-scaled FP8 model, or None for a plain one. Other methods are refused."""
    nested = config.get("text_config")
    settings = config.get("quantization_config") or (
        isinstance(nested, Mapping) and nested.get("quantization_config")
    )
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise CheckpointError(f"the config's quantization_config must be an object, not {settings!r}")
    method = settings.get("quant_method") or (
        "bitsandbytes" if "load_in_8bit" in settings else "an unnamed method"
    )
    block = settings.get("weight_block_size")
    if method != "fp8" or block is None:
        raise packed("fp8 without weight_block_size" if method == "fp8" else str(method))
    if not (
        isinstance(block, (list, tuple)) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    ):
        raise CheckpointError(f"the config's weight_block_size must be two positive integers, not {block!r}")
    return block[0], block[1]


def packed(method: str) -> CheckpointError:
    return CheckpointError(
        f"this model is quantized with {method}, whose weights cannot be cut as ordinary matrices. Of "
        "quantized formats only block-scaled FP8 is supported; dequantize the model first"
    )


def blocks(shape: Shape, block: Block) -> Shape:
    """The shape of a matrix's scales. The last block on an axis may be short."""
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def scales_of(tensor: Tensor, shapes: Mapping[str, Shape], block: Block) -> Tensor:
    """The scales that go with a stored weight."""
    shape = list(tensor.shape)
    pieces = []
    for piece in tensor.pieces:
        at = list(piece.at)
        for i, (axis, step) in enumerate(zip(piece.axes, block, strict=True)):
            start, stop = piece.offset[i], piece.offset[i] + piece.extent[i]
            short_edge = stop == shapes[piece.name][i] and at[axis] + piece.extent[i] == tensor.shape[axis]
            if start % step or at[axis] % step or piece.steps[i] != 1 or (stop % step and not short_edge):
                raise SplitBlock(
                    f"{piece.name}: {('rows', 'columns')[i]} {start} to {stop} of {shapes[piece.name][i]}, placed "
                    f"at {at[axis]} in {tensor.name}, cut through its FP8 blocks of {block[0]} x {block[1]}"
                )
            at[axis] //= step
            shape[axis] = -(-tensor.shape[axis] // step)
        offset, extent = blocks(piece.offset, block), blocks(piece.extent, block)
        pieces.append(Piece(piece.name + SUFFIX, offset, extent, tuple(at), piece.axes, piece.steps))
    return Tensor(tensor.name + SUFFIX, tuple(shape), pieces)
