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
    """Joins the weights or biases `q`, `k` and `v` along axis 0.

    Arguments:
        heads, kv_heads: The numbers of query heads and of KV heads.
        order: "concatenated" puts them one after another. "grouped" follows each KV head's query heads with
            its K and V, as Megatron's linear_qkv does.
        out: A tensor that receives the result. It may have another float type.

    >>> q, k, v = np.array([0, 1, 2, 3]), np.array([10, 11]), np.array([20, 21])
    >>> npar.fuse_qkv(q, k, v, heads=4, kv_heads=2, order="grouped").tolist()
    [0, 1, 10, 20, 2, 3, 11, 21]
    """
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
    """Splits `qkv` into Q, K and V. It undoes `fuse_qkv` with the same `heads`, `kv_heads` and `order`.

    >>> [part.tolist() for part in npar.split_qkv(np.arange(4), heads=2, kv_heads=1)]
    [[0, 1], [2], [3]]
    """
    groups = _groups(heads, kv_heads, order)
    head_dim = _rows_each(qkv, heads + 2 * kv_heads, "qkv")
    q, k, v = shard(qkv, [count * head_dim for count in (heads, kv_heads, kv_heads)], stride=groups)
    return q, k, v


def fuse_gate_up(gate: ArrayT, up: ArrayT, tp: int = 1, out: ArrayT | None = None) -> ArrayT:
    """Joins `gate` and `up` so that each of `tp` equal blocks is one rank's gate rows and then its up rows.

    `out`, if given, receives the result and may have another float type.

    >>> npar.fuse_gate_up(np.array([0, 1]), np.array([10, 11]), tp=2).tolist()
    [0, 10, 1, 11]
    """
    _require_positive(tp=tp)
    if _rows(gate) != _rows(up):
        raise ValueError(f"gate has shape {describe(gate).shape} but up has shape {describe(up).shape}")
    return unshard((gate, up), stride=tp, out=out)


def split_gate_up(gate_up: ArrayT, tp: int = 1) -> tuple[ArrayT, ArrayT]:
    """Splits `gate_up` into gate and up. It undoes `fuse_gate_up` with the same `tp`.

    >>> [part.tolist() for part in npar.split_gate_up(np.array([0, 10, 1, 11]), tp=2)]
    [[0, 1], [10, 11]]
    """
    _require_positive(tp=tp)
    gate, up = shard(gate_up, 2, stride=tp)
    return gate, up


def replicate_kv(
    x: ArrayT, kv_heads: int, multiplier: int, order: KVOrder = "tiled", out: ArrayT | None = None
) -> ArrayT:
    """Repeats each of the `kv_heads` heads of `x`, which is K or V, `multiplier` times.

    Two heads repeated twice lie as 0, 1, 0, 1 if `order` is "tiled", and as 0, 0, 1, 1 if it is "blocked".
    `out`, if given, receives the result and may have another float type.

    >>> npar.replicate_kv(np.array([0, 1]), kv_heads=2, multiplier=2, order="blocked").tolist()
    [0, 0, 1, 1]
    """
    _require_positive(kv_heads=kv_heads, multiplier=multiplier)
    _require_choice(order, "tiled", "blocked")
    head_dim = _rows_each(x, kv_heads, "x")
    rows: Any = x
    slots = kv_slots(kv_heads * multiplier, kv_heads, multiplier, order)
    return unshard([rows[slot.kv_head * head_dim :][:head_dim] for slot in slots], out=out)


def pad_vocab(
    x: ArrayT, tp: int = 1, multiple: int = 128, size: int | None = None, out: ArrayT | None = None
) -> ArrayT:
    """Appends rows of zeros to `x`: up to `size`, or else until each of `tp` ranks gets a multiple of `multiple`.

    `out`, if given, receives the result and may have another float type.

    >>> npar.pad_vocab(np.ones((100, 8)), tp=2).shape
    (256, 8)
    """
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
