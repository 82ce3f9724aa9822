"""Which tensors a Neuron rank holds, and under what names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from neuronpar.arithmetic import KVSlot, block, kv_slots, local_experts
from neuronpar.errors import LayoutError
from neuronpar.layouts.base import Rank
from neuronpar.layouts.neuron.options import NeuronOptions
from neuronpar.layouts.rules import Rule, joined, module, place, share
from neuronpar.models import Model, Param, Role
from neuronpar.models.roles import BY_HEADS
from neuronpar.plan import Tensor
from neuronpar.plan.compose import stack, transpose

MEGATRON_PREFIX = "language_model."
# Under Hugging Face's names, and under the Megatron-style ones.
_EMBEDDING = "model.embed_tokens.weight", MEGATRON_PREFIX + "embedding.word_embeddings.weight"
_OUT = "self_attn.o_proj.{}", "self_attention.dense.{}"
_GATE_UP = "mlp.gate_up_proj.{}", "mlp.dense_h_to_4h.{}"
_DOWN = "mlp.down_proj.{}", "mlp.dense_4h_to_h.{}"
_FINAL_NORM = "model.norm.{}", MEGATRON_PREFIX + "encoder.final_layernorm.{}"
HEAD = "lm_head.{}", MEGATRON_PREFIX + "output_layer.{}"

_QKV = (Role.Q, Role.K, Role.V)
_NORMS = (Role.ATTENTION_NORM, Role.POST_ATTENTION_NORM, Role.MLP_NORM, Role.POST_MLP_NORM)
EXPERTS = ".expert_mlps."  # in the name of every tensor that expert parallelism cuts

# What neuronx-distributed's converter writes for trn2: KV heads tiled, query heads as if blocked. The
# shards compute another model, but the original can be read back out of them.
MISPAIRED = "mispaired"


class NeuronCutter:
    """Cuts one model for one layout whose sizes fit it. A tensor that has no place is a LayoutError."""

    def __init__(self, layout: NeuronOptions, model: Model, kv_order: str | None = None) -> None:
        model.require_table(layout.name)
        if not model.roles & BY_HEADS:
            raise LayoutError(f"Neuron's models have attention, and {model.model_type} has none")
        if any(kind.own for kind in model.kinds):
            raise LayoutError(
                f"Neuron's models have layers of one size, and those of {model.model_type} differ"
            )
        if Role.V in model.roles and model.settings.size("v_head_dim") != model.head_dim:
            sizes = model.settings.explain("head_dim", "v_head_dim")
            raise LayoutError(f"Neuron's models have values as wide as their keys, and this one has {sizes}")
        self.layout = layout
        self.model = model
        self.multiplier = layout.multiplier(model)
        self.grouped = layout.qkv_linear or self.multiplier > 1  # whether attention is NxD's GQA layer
        self.fused_qkv = layout.fuse_qkv and (self.grouped or model.heads == model.kv_heads)
        self.whole_vocabulary = not layout.cuts_vocabulary(model)
        self._megatron = layout.names == "megatron"
        self._by_head = self._megatron and layout.qkv_order == "heads"
        self._slots = self._arrange(kv_order or layout.kv_order)
        self._placed = place(layout, model, self._rules(), self._share)

    @property
    def qkv_orders_differ(self) -> bool:
        """Whether `qkv_order` moves any row: it does where a rank has several KV heads."""
        return self._megatron and len(self._slots) > self.layout.tp

    def prefix(self, layer: int) -> str:
        return f"{MEGATRON_PREFIX}encoder.layers.{layer}." if self._megatron else f"model.layers.{layer}."

    def stage(self, rank: Rank, layers: Iterable[int]) -> list[Tensor]:
        """The tensors of a rank whose pipeline stage has `layers`."""
        model = self.model
        tensors = [one.tensor(model, rank) for one in self._placed["first"] if rank.pp == 0]
        for layer in layers:
            tensors += self.layer(rank, layer)
        if rank.pp == self.layout.pp - 1:
            tensors += (one.tensor(model, rank) for one in self._placed["last"])
            if model.tied_head:
                tensors.append(self._tokens(HEAD[self._megatron].format("weight"), [model.embedding], rank))
        return tensors

    def parameters(self, rank: Rank, layers: Iterable[int]) -> list[Tensor]:
        """Those of `stage`, in which a tied head is a parameter of its own only in a pipeline."""
        tensors = self.stage(rank, layers)
        return tensors[:-1] if self.model.tied_head and self.layout.pp == 1 else tensors

    def layer(self, rank: Rank, layer: int) -> list[Tensor]:
        prefix = self.prefix(layer)
        return [one.tensor(self.model, rank, prefix, layer) for one in self._placed[self.model.kinds[layer]]]

    def _rules(self) -> Iterator[Rule]:
        """In the order of the modules in optimum-neuron's models."""
        style = self._megatron
        yield Rule(_EMBEDDING[style], (Role.EMBEDDING,), self._tokens)
        for kind in ("weight", "bias"):
            yield from (
                Rule(name, roles, self._heads, kind == "bias") for name, roles in self._qkv_names(kind)
            )
        yield Rule(_OUT[style].format("weight"), (Role.OUT,), self._heads)
        yield Rule(_OUT[style].format("bias"), (Role.OUT,), self._share, bias=True)
        plain: list[tuple[str, tuple[Role, ...]]] = [
            ("self_attn.q_norm.{}", (Role.Q_NORM,)),
            ("self_attn.k_norm.{}", (Role.K_NORM,)),
            ("mlp.router.linear_router.{}", (Role.ROUTER,)),
            (f"mlp{EXPERTS}mlp_op.gate_up_proj.weight", (Role.EXPERT_GATE, Role.EXPERT_UP)),
            (f"mlp{EXPERTS}mlp_op.down_proj.weight", (Role.EXPERT_DOWN,)),
        ]
        if self.layout.fuse_gate_up:
            plain.append((_GATE_UP[style], (Role.GATE, Role.UP)))
        else:
            plain += [("mlp.gate_proj.{}", (Role.GATE,)), ("mlp.up_proj.{}", (Role.UP,))]
        plain += [(_DOWN[style], (Role.DOWN,)), *self._norm_names(), (_FINAL_NORM[style], (Role.FINAL_NORM,))]
        for name, roles in plain:
            yield from module(name, roles, self._share)
        yield from module(HEAD[style], (Role.HEAD,), self._tokens)

    def _qkv_names(self, kind: str) -> Sequence[tuple[str, tuple[Role, ...]]]:
        """The stored tensors of attention's input."""
        shares_heads = self.model.heads != self.model.kv_heads
        if self._megatron and (self.grouped or (self._by_head and shares_heads)):
            return (f"self_attention.query.{kind}", _QKV[:1]), (f"self_attention.key_value.{kind}", _QKV[1:])
        if self._megatron:
            return [(f"self_attention.query_key_value.{kind}", _QKV)]
        if self.fused_qkv:
            return [
                (f"self_attn.qkv_proj.{kind}_qkv" if self.grouped else f"self_attn.qkv_proj.{kind}", _QKV)
            ]
        pattern = "self_attn.qkv_proj.{kind}_{letter}" if self.grouped else "self_attn.{letter}_proj.{kind}"
        return [(pattern.format(kind=kind, letter=role.name.lower()), (role,)) for role in _QKV]

    def _norm_names(self) -> list[tuple[str, tuple[Role, ...]]]:
        """A layer's norms keep their modules' own names or, if two of those are alike, their paths in the layer."""
        roles = [role for role in _NORMS if role in self.model.roles]
        paths = [self.model.row(role).name.partition("{layer}.")[2].removesuffix(".weight") for role in roles]
        short = [path.rpartition(".")[2] for path in paths]
        names = short if len(set(short)) == len(short) else paths
        return [(name + ".{}", (role,)) for name, role in zip(names, roles, strict=True)]

    def _share(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        """A rank's routed experts are stacked, each as [in, out]."""
        model, layout = self.model, self.layout
        if params[0].expert is None:
            return share(name, params, layout.tp, rank.tp)
        experts = (
            model.alike(params, params[0].layer, e) for e in local_experts(model.experts, layout.ep, rank.ep)
        )
        return stack(name, [transpose(share(name, own, layout.tp, rank.tp)) for own in experts])

    def _tokens(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        rows = self.layout.vocab_rows(self.model)
        own = range(rows) if self.whole_vocabulary else block(rows, self.layout.tp, rank.tp)
        return joined(name, [(params[0], own)])

    def _heads(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        """The rows of Q, K and V, or the columns of the output projection, that belong to a rank's KV slots."""
        own = block(len(self._slots), self.layout.tp, rank.tp)
        slots = self._slots[own.start : own.stop]
        turns = [[slot] for slot in slots] if self._by_head and params[1:] else [slots]
        runs = [(param, run) for turn in turns for param in params for run in self._runs(param, turn)]
        return joined(name, runs, params[0].axis or 0)

    def _runs(self, param: Param, slots: Sequence[KVSlot]) -> list[range]:
        if param.role in (Role.K, Role.V):
            heads = [range(slot.kv_head, slot.kv_head + 1) for slot in slots]
            size = self.model.head_dim
        else:
            heads = [slot.query_heads for slot in slots]
            size = param.form.sections[0] // self.model.heads
        if self.multiplier == 1:
            heads = [range(heads[0].start, heads[-1].stop)]
        return [range(run.start * size, run.stop * size) for run in heads]

    def _arrange(self, order: str) -> list[KVSlot]:
        tiled = kv_slots(self.model.heads, self.model.kv_heads, self.multiplier, "tiled")
        blocked = kv_slots(self.model.heads, self.model.kv_heads, self.multiplier, "blocked")
        if order == MISPAIRED:
            return [
                KVSlot(kv.kv_head, queries.query_heads) for kv, queries in zip(tiled, blocked, strict=True)
            ]
        return tiled if order == "tiled" else blocked
