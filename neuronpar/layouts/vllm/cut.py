"""Which tensors a worker holds once it has loaded a model, and under what names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from neuronpar.arithmetic import block, padded_vocab
from neuronpar.layouts.base import Rank
from neuronpar.layouts.rules import Arrange, Placed, Rule, joined, module, place, share
from neuronpar.layouts.vllm.classes import class_of
from neuronpar.layouts.vllm.options import VLLMOptions
from neuronpar.models import AnyRole, Model, Param, Role
from neuronpar.plan import Tensor
from neuronpar.plan.compose import rows, stack

SCALES = ("_k_scale", "_prob_scale", "_q_scale", "_v_scale")  # of the KV cache, in each layer
GATE_UP = "experts.routed_experts.w13_weight"
_DOWN = "experts.routed_experts.w2_weight"
_HEAD = "lm_head.weight"
_VOCABULARY_STEP = 64
# Each is a sibling of the modules that it replaces.
_FUSED = {
    "qkv_proj": (Role.Q, Role.K, Role.V),
    "fused_qkv_a_proj": (Role.Q_DOWN, Role.KV_DOWN),
    "gate_up_proj": (Role.GATE, Role.UP),
}
_SHARED = (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN)

Names = list[Tensor]  # one tensor, under each of its names


def vocabulary_rows(model: Model) -> int:
    return padded_vocab(model.vocab, 1, _VOCABULARY_STEP)


class Cutter:
    """Cuts one model for one layout whose sizes fit it. A tensor that has no place is a LayoutError."""

    def __init__(self, layout: VLLMOptions, model: Model) -> None:
        self._layout, self._model, self._class = layout, model, class_of(model)
        self._placed = place(layout, model, self._rules(), self._share)

    def held(self, rank: Rank) -> list[Names]:
        model, last = self._model, rank.pp == self._layout.pp - 1

        def has(role: AnyRole, usually: bool) -> bool:
            return usually or role in self._class.on_every_stage

        held: list[Names] = []
        tied_head = model.tied and self._class.has_head and has(Role.HEAD, last)
        if has(Role.EMBEDDING, rank.pp == 0 or tied_head):
            embedding = self._tokens(model.embedding.name, [model.embedding], rank)
            held.append([embedding, embedding._replace(name=_HEAD)] if tied_head else [embedding])
        for layer in self._layout.stages(model)[rank.pp]:
            held += (self._in_layer(one, rank, layer) for one in self._placed[model.kinds[layer]])
        return held + [
            [one.tensor(model, rank)] for one in self._placed["last"] if has(one.rule.roles[0], last)
        ]

    def scales(self, rank: Rank) -> list[str]:
        layers = self._layout.stages(self._model)[rank.pp]
        return [f"model.layers.{layer}.{self._class.attention}{name}" for layer in layers for name in SCALES]

    def _in_layer(self, placed: Placed, rank: Rank, layer: int) -> Names:
        prefix, name = f"model.layers.{layer}.", placed.rule.name
        tensor = placed.tensor(self._model, rank, prefix, layer)
        others = (new + name[len(old) :] for old, new in self._class.second_names if name.startswith(old))
        return [tensor, *(tensor._replace(name=prefix + other) for other in others)]

    def _rules(self) -> Iterator[Rule]:
        """What is not fused has the table's name."""
        model = self._model
        fused = [*_FUSED.items(), ("gate_up_proj", _SHARED[:2])]
        joint = {role: (name, roles) for name, roles in fused if model.roles >= set(roles) for role in roles}
        for row in model.family.rows:
            role, name = row.roles[0], row.name.rpartition("{layer}.")[2]
            roles: tuple[AnyRole, ...] = row.roles
            if role.scope == "expert":
                continue
            if role in joint:
                sibling, roles = joint[role]
                name = f"{name.rsplit('.', 2)[0]}.{sibling}.weight"
            yield from module(name.replace(".weight", ".{}"), roles, self._arrangement(role))
            if role is Role.ROUTER:
                parent = name.partition(".")[0]
                yield Rule(f"{parent}.{GATE_UP}", (Role.EXPERT_GATE, Role.EXPERT_UP), self._experts)
                yield Rule(f"{parent}.{_DOWN}", (Role.EXPERT_DOWN,), self._experts)

    def _arrangement(self, role: AnyRole) -> Arrange:
        if role in (Role.EMBEDDING, Role.HEAD):
            return self._tokens
        return self._heads if role in _FUSED["qkv_proj"] else self._share

    def _share(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        layout = self._layout
        if params[0].role in _SHARED and self._class.sequence_parallel and layout.ep > layout.tp:
            return share(name, params, 1, 0)
        if params[0].role is Role.GATE and not self._class.pairs_gate_up:
            both = share(name, params, 1, 0)
            own = block(both.shape[0], layout.tp, rank.tp)
            return rows(both, own.start, len(own))
        return share(name, params, layout.tp, rank.tp)

    def _tokens(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        return joined(name, [(params[0], block(vocabulary_rows(self._model), self._layout.tp, rank.tp))])

    def _heads(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        """With more ranks than KV heads, neighbours have the same one."""
        tp, runs = self._layout.tp, []
        for param in params:
            parts = tp if param.role is Role.Q else min(tp, self._model.kv_heads)
            runs.append((param, block(param.shape[0], parts, rank.tp * parts // tp)))
        return joined(name, runs)

    def _experts(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        model, part = self._model, self._layout.expert_share(rank)
        experts = (model.alike(params, params[0].layer, one) for one in self._layout.experts(model, rank))
        return stack(name, [share(name, own, *part) for own in experts])
