"""Copy, cut, join and fingerprint NumPy arrays and CPU torch tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from neuronpar import _core
from neuronpar.dtypes import parse
from neuronpar.ops.tensors import describe, empty, framework_of

ArrayT = TypeVar("ArrayT")


def copy(dst: ArrayT, src: Any) -> ArrayT:
    """Copies `src` into `dst`, of the same shape, and returns `dst`. Floats are cast as torch casts them."""
    return _core.copy(dst, src)


def shard(
    x: ArrayT,
    parts: int | Sequence[int],
    axis: int = 0,
    stride: int = 1,
    out: Sequence[ArrayT] | None = None,
) -> list[ArrayT]:
    """Cuts `x` along `axis` into contiguous copies: `parts` equal ones, or one for each size listed.

    `stride` is Megatron's partition_stride: the axis is that many equal runs, and each shard takes its part
    of every run. The tensors in `out`, if given, receive the shards and may be of another float type.
    """
    return _core.shard(x, parts, axis, stride, out)


def shard_of(
    x: ArrayT,
    parts: int | Sequence[int],
    rank: int,
    axis: int = 0,
    stride: int = 1,
    out: ArrayT | None = None,
) -> ArrayT:
    """`shard(x, parts, axis, stride)[rank]`, without reading the other shards."""
    return _core.shard(x, parts, axis, stride, None if out is None else (out,), rank)[0]


def unshard(shards: Iterable[ArrayT], axis: int = 0, stride: int = 1, out: ArrayT | None = None) -> ArrayT:
    """Joins shards along `axis`: the inverse of `shard`. `out`, if given, may be of another float type."""
    return _core.unshard(shards, axis, stride, out)


def fingerprint(x: Any, offset: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> int:
    """A 64-bit hash of the bits of `x`, keyed by position. It is not cryptographic.

    If `x` is the box at `offset` in a tensor of `shape`, the result is that box's share: the shares of any
    boxes that tile the tensor add up, mod 2**64, to the fingerprint of the whole.
    """
    return _core.fingerprint(x, offset, shape)


def dequantize(
    weight: ArrayT, scales: Any, block: Sequence[int] = (128, 128), dtype: object = "bf16"
) -> ArrayT:
    """A matrix times one scale per block, in float32, rounded to `dtype`: the converter's FP8 kernel."""
    out: ArrayT = empty(describe(weight).shape, parse(dtype), framework_of(weight))
    return _core.dequantize(out, weight, scales, block)
