"""Copy, cut, join and fingerprint NumPy arrays and CPU torch tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from neuronpar import _core
from neuronpar.dtypes import parse
from neuronpar.ops.tensors import describe, empty, framework_of

ArrayT = TypeVar("ArrayT")


def copy(dst: ArrayT, src: Any) -> ArrayT:
    """Copies `src` into `dst` and returns `dst`. Floats are cast as torch casts them.

    The two must have the same shape, since nothing is broadcast. Either may have any strides.

    >>> npar.copy(np.empty((2, 1), np.float16), np.array([[1.0, 2.0]]).T).tolist()
    [[1.0], [2.0]]
    """
    return _core.copy(dst, src)


def shard(
    x: ArrayT,
    parts: int | Sequence[int],
    axis: int = 0,
    stride: int = 1,
    out: Sequence[ArrayT] | None = None,
) -> list[ArrayT]:
    """Cuts `x` along `axis`, and returns a list of contiguous copies.

    Arguments:
        parts: The number of equal shards, or a list of their sizes.
        stride: Megatron's partition_stride: the axis is that many equal runs, and each shard takes its part
            of every run.
        out: Tensors that receive the shards. They may have any strides and another float type.

    >>> [part.tolist() for part in npar.shard(np.arange(8), 2, stride=2)]
    [[0, 1, 4, 5], [2, 3, 6, 7]]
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
    """Gives `shard(x, parts, axis, stride)[rank]` without reading the other shards, in `out` if that is given.

    >>> npar.shard_of(np.arange(8), 4, rank=1).tolist()
    [2, 3]
    """
    return _core.shard(x, parts, axis, stride, None if out is None else (out,), rank)[0]


def unshard(shards: Iterable[ArrayT], axis: int = 0, stride: int = 1, out: ArrayT | None = None) -> ArrayT:
    """Joins `shards` along `axis`, where they may differ in size. It undoes `shard` with the same `stride`.

    `out`, if given, receives the result and may have another float type.

    >>> npar.unshard([np.array([0, 2]), np.array([1, 3])], stride=2).tolist()
    [0, 1, 2, 3]
    """
    return _core.unshard(shards, axis, stride, out)


def fingerprint(x: Any, offset: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> int:
    """A 64-bit hash of the bits of `x`, keyed by position. It is not cryptographic.

    If `x` is the box at `offset` in a tensor of `shape`, the result is that box's share: the shares of any
    boxes that tile the tensor add up, mod 2**64, to the fingerprint of the whole.

    >>> x = np.arange(6, dtype=np.float32)
    >>> shares = npar.fingerprint(x[:2], (0,), (6,)) + npar.fingerprint(x[2:], (2,), (6,))
    >>> shares % 2**64 == npar.fingerprint(x)
    True
    """
    return _core.fingerprint(x, offset, shape)


def dequantize(
    weight: ArrayT, scales: Any, block: Sequence[int] = (128, 128), dtype: object = "bf16"
) -> ArrayT:
    """A matrix times one scale per block, in float32, rounded to `dtype`: the converter's FP8 kernel."""
    out: ArrayT = empty(describe(weight).shape, parse(dtype), framework_of(weight))
    return _core.dequantize(out, weight, scales, block)
