"""Q and K as Meta's code has them, where RoPE turns neighbouring rows. transformers pairs the halves of a head."""

from __future__ import annotations

from collections.abc import Sequence

from neuronpar.layouts.base import Rank
from neuronpar.models import Model, Param, Role
from neuronpar.plan import Tensor
from neuronpar.plan.compose import concat, flatten, stack, stretch


def by_heads(model: Model, paired: bool, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
    """For each KV head, its query heads, then K, then V: whichever of them `params` are."""
    heads = []
    for group in range(model.kv_heads):
        for param in params:
            count = param.shape[0] // model.head_dim // model.kv_heads
            heads += [_head(model, paired, param, group * count + i) for i in range(count)]
    return concat(name, heads)


def _head(model: Model, paired: bool, param: Param, index: int) -> Tensor:
    rows = range(index * model.head_dim, (index + 1) * model.head_dim)
    if param.role is Role.V or not paired:
        return stretch(param.name, param.shape, 0, rows)
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    return flatten(stack(param.name, [stretch(param.name, param.shape, 0, half) for half in halves], 1), 2)
