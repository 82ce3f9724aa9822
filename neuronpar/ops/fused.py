"""The cuts that trainers make in attention, MLP and embedding weights. All work on axis 0."""

from __future__ import annotations

from operator import index
from typing import Any, Literal

from neuronpar.arithmetic import KVOrder, kv_slots, padded_vocab
from neuronpar.ops.arrays import ArrayT, shard, unshard
from neuronpar.ops.tensors import describe, empty, framework_of

QKVOrder = Literal["concatenated", "grouped"]


def fuse_qkv(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    heads: int,
    kv_heads: int,
    order: QKVOrder = "concatenated",
    out: ArrayT | None = None,
) -> ArrayT:
    """Joins Q, K and V: one after another, or "grouped" by KV head as in Megatron's linear_qkv."""
    groups = _groups(heads, kv_heads, order)
    head_dim = _rows_each(q, heads, "q")
    if not _rows(k) == _rows(v) == kv_heads * head_dim:
        raise ValueError(
            f"q has {heads} heads of {head_dim} rows, so k and v need {kv_heads * head_dim} rows each for "
            f"{kv_heads} KV heads; they have {_rows(k)} and {_rows(v)}"
        )
    return unshard((q, k, v), stride=groups, out=out)


def split_qkv(
    qkv: ArrayT, heads: int, kv_heads: int, order: QKVOrder = "concatenated"
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The inverse of `fuse_qkv`."""
    groups = _groups(heads, kv_heads, order)
    head_dim = _rows_each(qkv, heads + 2 * kv_heads, "qkv")
    q, k, v = shard(qkv, [count * head_dim for count in (heads, kv_heads, kv_heads)], stride=groups)
    return q, k, v


def fuse_gate_up(gate: ArrayT, up: ArrayT, tp: int = 1, out: ArrayT | None = None) -> ArrayT:
    """Joins gate and up so that each of `tp` equal blocks is one rank's gate rows and then its up rows."""
    _require_positive(tp=tp)
    if _rows(gate) != _rows(up):
        raise ValueError(f"gate has shape {describe(gate).shape} but up has shape {describe(up).shape}")
    return unshard((gate, up), stride=tp, out=out)


def split_gate_up(gate_up: ArrayT, tp: int = 1) -> tuple[ArrayT, ArrayT]:
    """The inverse of `fuse_gate_up`."""
    _require_positive(tp=tp)
    gate, up = shard(gate_up, 2, stride=tp)
    return gate, up


def replicate_kv(
    x: ArrayT, kv_heads: int, multiplier: int, order: KVOrder = "tiled", out: ArrayT | None = None
) -> ArrayT:
    """Repeats the heads of K or V: two heads twice lie as 0, 1, 0, 1 tiled and as 0, 0, 1, 1 blocked."""
    _require_positive(kv_heads=kv_heads, multiplier=multiplier)
    _require_choice(order, "tiled", "blocked")
    head_dim = _rows_each(x, kv_heads, "x")
    rows: Any = x
    slots = kv_slots(kv_heads * multiplier, kv_heads, multiplier, order)
    return unshard([rows[slot.kv_head * head_dim :][:head_dim] for slot in slots], out=out)


def pad_vocab(
    x: ArrayT, tp: int = 1, multiple: int = 128, size: int | None = None, out: ArrayT | None = None
) -> ArrayT:
    """Appends rows of zeros: up to `size`, or until each of `tp` ranks gets a multiple of `multiple`."""
    _require_positive(tp=tp, multiple=multiple)
    rows, found = _rows(x), describe(x)
    size = padded_vocab(rows, tp, multiple) if size is None else index(size)
    if size < rows:
        raise ValueError(f"cannot pad a tensor of shape {found.shape} to only {size} rows")
    padding = empty((size - rows, *found.shape[1:]), found.dtype, framework_of(x))
    padding[...] = 0
    return unshard((x, padding), out=out)


def _groups(heads: int, kv_heads: int, order: str) -> int:
    """How many runs of Q, K and V rows a fused tensor has."""
    _require_positive(heads=heads, kv_heads=kv_heads)
    _require_choice(order, "concatenated", "grouped")
    if heads % kv_heads:
        raise ValueError(f"{heads} heads do not divide among {kv_heads} KV heads")
    return kv_heads if order == "grouped" else 1


def _rows(x: object) -> int:
    shape = describe(x).shape
    if not shape:
        raise ValueError("expected a tensor with at least one axis, not a scalar")
    return shape[0]


def _rows_each(x: object, heads: int, name: str) -> int:
    if _rows(x) % heads:
        raise ValueError(
            f"the rows of {name}, of shape {describe(x).shape}, do not divide into {heads} heads"
        )
    return _rows(x) // heads


def _require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if index(count) < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")


def _require_choice(order: str, first: str, second: str) -> None:
    if order not in (first, second):
        raise ValueError(f"order must be {first!r} or {second!r}, not {order!r}")
