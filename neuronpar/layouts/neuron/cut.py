"""Which tensors a Neuron rank holds, and under what names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from neuronpar.arithmetic import KVSlot, block, kv_slots, local_experts
from neuronpar.layouts.base import Rank
from neuronpar.layouts.compose import Run, joined, share, stacked, transposed
from neuronpar.models import Model, Param, Role
from neuronpar.plan import Tensor

if TYPE_CHECKING:
    from neuronpar.layouts.neuron import Neuron

# The roles that neuronx-distributed's layers have a place for, in the order of a layer's modules.
_MODULES = {
    Role.EMBEDDING: "model.embed_tokens",
    Role.Q: "self_attn.q_proj",
    Role.K: "self_attn.k_proj",
    Role.V: "self_attn.v_proj",
    Role.OUT: "self_attn.o_proj",
    Role.Q_NORM: "self_attn.q_norm",
    Role.K_NORM: "self_attn.k_norm",
    Role.GATE: "mlp.gate_proj",
    Role.UP: "mlp.up_proj",
    Role.DOWN: "mlp.down_proj",
    Role.ROUTER: "mlp.router.linear_router",
    Role.EXPERT_GATE: "mlp.expert_mlps.mlp_op.gate_up_proj",
    Role.EXPERT_UP: "mlp.expert_mlps.mlp_op.gate_up_proj",
    Role.EXPERT_DOWN: "mlp.expert_mlps.mlp_op.down_proj",
    Role.FINAL_NORM: "model.norm",
    Role.HEAD: "lm_head",
}
# A layer's norms keep the names that their family gives them.
_NORMS = (Role.ATTENTION_NORM, Role.POST_ATTENTION_NORM, Role.MLP_NORM, Role.POST_MLP_NORM)
ROLES = frozenset((*_MODULES, *_NORMS))

MEGATRON_PREFIX = "language_model."
_MEGATRON_MODULES = _MODULES | {
    Role.EMBEDDING: MEGATRON_PREFIX + "embedding.word_embeddings",
    Role.OUT: "self_attention.dense",
    Role.DOWN: "mlp.dense_4h_to_h",
    Role.FINAL_NORM: MEGATRON_PREFIX + "encoder.final_layernorm",
    Role.HEAD: MEGATRON_PREFIX + "output_layer",
}
_QKV = (Role.Q, Role.K, Role.V)
EXPERTS = ".expert_mlps."  # in the name of every tensor that expert parallelism cuts

# What neuronx-distributed's converter writes for trn2: KV heads tiled, query heads as if blocked. The
# shards compute another model, but the original can be read back out of them.
MISPAIRED = "mispaired"


class NeuronCutter:
    """Cuts one model for one layout that has passed `check`."""

    def __init__(self, layout: Neuron, model: Model, kv_order: str | None = None) -> None:
        self.layout = layout
        self.model = model
        self.multiplier = layout.multiplier(model)
        self.grouped = layout.qkv_linear or self.multiplier > 1  # whether attention is NxD's GQA layer
        self.fused_qkv = layout.fuse_qkv and (self.grouped or model.heads == model.kv_heads)
        self.whole_vocabulary = not layout.cuts_vocabulary(model)
        self._megatron = layout.names == "megatron"
        self._by_head = self._megatron and layout.qkv_order == "heads"
        self._modules = _MEGATRON_MODULES if self._megatron else _MODULES
        self._slots = self._arrange(kv_order or layout.kv_order)

    @property
    def qkv_orders_differ(self) -> bool:
        """Whether `qkv_order` moves any row: it does where a rank has several KV heads."""
        return self._megatron and len(self._slots) > self.layout.tp

    def prefix(self, layer: int) -> str:
        return f"{MEGATRON_PREFIX}encoder.layers.{layer}." if self._megatron else f"model.layers.{layer}."

    def stage(self, rank: Rank, layers: Iterable[int]) -> list[Tensor]:
        """The tensors of a rank whose pipeline stage has `layers`."""
        model = self.model
        tensors = [self._end(Role.EMBEDDING, model.embedding, rank)] if rank.pp == 0 else []
        for layer in layers:
            tensors += self.attention(layer, rank.tp)
            tensors += self._plain((Role.Q_NORM, Role.K_NORM), layer, rank.tp)
            tensors += (
                self._experts(layer, rank) if layer in model.sparse_layers else self._mlp(layer, rank.tp)
            )
            tensors += self._plain(_NORMS, layer, rank.tp)
        if rank.pp == self.layout.pp - 1:
            tensors += self._plain((Role.FINAL_NORM,), None, rank.tp)
            if model.head:
                tensors.append(self._end(Role.HEAD, model.head, rank))
        return tensors

    def attention(self, layer: int, rank: int) -> Iterator[Tensor]:
        prefix = self.prefix(layer)
        share_of_slots = block(len(self._slots), self.layout.tp, rank)
        slots = self._slots[share_of_slots.start : share_of_slots.stop]
        for kind, params in self._kinds(_QKV, layer):
            for name, parts in self._qkv_names(kind):
                turns = [[slot] for slot in slots] if self._by_head and parts[1:] else [slots]
                runs = [run for turn in turns for part in parts for run in self._runs(params[part], turn)]
                yield joined(prefix + name, runs)
        for kind, (param,) in self._kinds((Role.OUT,), layer):
            name = f"{prefix}{self._modules[Role.OUT]}.{kind}"
            yield share(name, [param]) if param.bias else joined(name, self._runs(param, slots), axis=1)

    def _qkv_names(self, kind: str) -> Sequence[tuple[str, Sequence[int]]]:
        """The stored tensors of attention's input, each with which of Q, K and V it holds."""
        shares_heads = self.model.heads != self.model.kv_heads
        if self._megatron and (self.grouped or (self._by_head and shares_heads)):
            return (f"self_attention.query.{kind}", (0,)), (f"self_attention.key_value.{kind}", (1, 2))
        if self._megatron:
            return ((f"self_attention.query_key_value.{kind}", (0, 1, 2)),)
        if self.fused_qkv:
            return ((f"self_attn.qkv_proj.{kind}{'_qkv' * self.grouped}", (0, 1, 2)),)
        if self.grouped:
            return [(f"self_attn.qkv_proj.{kind}_{letter}", (i,)) for i, letter in enumerate("qkv")]
        return [(f"{_MODULES[role]}.{kind}", (i,)) for i, role in enumerate(_QKV)]

    def _arrange(self, order: str) -> list[KVSlot]:
        tiled = kv_slots(self.model.heads, self.model.kv_heads, self.multiplier, "tiled")
        blocked = kv_slots(self.model.heads, self.model.kv_heads, self.multiplier, "blocked")
        if order == MISPAIRED:
            return [
                KVSlot(kv.kv_head, queries.query_heads) for kv, queries in zip(tiled, blocked, strict=True)
            ]
        return tiled if order == "tiled" else blocked

    def _runs(self, param: Param, slots: Sequence[KVSlot]) -> list[Run]:
        """The rows of Q, K or V, or the columns of the output projection, that belong to `slots`."""
        if param.role in (Role.K, Role.V):
            heads = [range(slot.kv_head, slot.kv_head + 1) for slot in slots]
        else:
            heads = [slot.query_heads for slot in slots]
        if self.multiplier == 1:
            heads = [range(heads[0].start, heads[-1].stop)]
        size = self.model.head_dim
        return [(param, range(run.start * size, run.stop * size)) for run in heads]

    def _mlp(self, layer: int, rank: int) -> Iterator[Tensor]:
        if self.layout.fuse_gate_up:
            module = "mlp.dense_h_to_4h" if self._megatron else "mlp.gate_up_proj"
            for kind, params in self._kinds((Role.GATE, Role.UP), layer):
                yield share(f"{self.prefix(layer)}{module}.{kind}", params, self.layout.tp, rank)
        else:
            yield from self._plain((Role.GATE, Role.UP), layer, rank)
        yield from self._plain((Role.DOWN,), layer, rank)

    def _experts(self, layer: int, rank: Rank) -> Iterator[Tensor]:
        yield from self._plain((Role.ROUTER,), layer, rank.tp)
        experts = local_experts(self.model.experts, self.layout.ep, rank.ep)
        for roles in ((Role.EXPERT_GATE, Role.EXPERT_UP), (Role.EXPERT_DOWN,)):
            name = f"{self.prefix(layer)}{_MODULES[roles[0]]}.weight"
            weights = (next(self._kinds(roles, layer, expert))[1] for expert in experts)
            yield stacked([transposed(share(name, params, self.layout.tp, rank.tp)) for params in weights])

    def _plain(self, roles: Iterable[Role], layer: int | None, rank: int) -> Iterator[Tensor]:
        """Tensors that are stored one to one."""
        prefix = "" if layer is None else self.prefix(layer)
        for role in roles:
            for kind, params in self._kinds((role,), layer):
                module = self._modules.get(role) or params[0].name.split(".")[-2]
                yield share(f"{prefix}{module}.{kind}", params, self.layout.tp, rank)

    def _end(self, role: Role, param: Param, rank: Rank) -> Tensor:
        rows = self.layout.vocab_rows(self.model)
        own = range(rows) if self.whole_vocabulary else block(rows, self.layout.tp, rank.tp)
        return joined(f"{self._modules[role]}.weight", [(param, own)])

    def _kinds(
        self, roles: Sequence[Role], layer: int | None, expert: int | None = None
    ) -> Iterator[tuple[str, list[Param]]]:
        """The weights of `roles`, then their biases, where the model has them."""
        for kind in ("weight", "bias"):
            if params := [p for role in roles if (p := self.model.find(role, layer, expert, kind == "bias"))]:
                yield kind, params
