"""A table's tensors as Megatron's parameters."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from neuronpar.layouts.base import Rank
from neuronpar.layouts.megatron import names, spare
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.megatron.weight import Block, Weight
from neuronpar.layouts.rules import Placed, Rule, joined, module, place
from neuronpar.models import AnyRole, Model, Param, Role
from neuronpar.models.roles import BY_HEADS, BY_TOKENS
from neuronpar.models.table import SPAN, LayerKind
from neuronpar.plan import Piece, Tensor, whole
from neuronpar.plan.compose import flatten, in_turns, rebased


class Weights:
    """Those before and after a model's layers, and in each of them. A tensor that has no place is a LayoutError.

    With `homes`, the table's tensors are not the logical ones, but lie in those: each at these pieces of one.
    """

    def __init__(
        self,
        layout: MegatronOptions,
        model: Model,
        homes: Mapping[str, tuple[str, Sequence[Piece]]] = {},
        writing: bool = False,
    ) -> None:
        self._layout, self._model, self._homes = layout, model, homes
        self._writing = writing
        self._split = layout.splits(model)
        self._hybrid = layout.is_hybrid(model)
        rules = [
            rule for roles, name in names.PARAMETERS.items() for rule in module(name, roles, self._entire)
        ]
        sites = {}
        for site, placed in place(layout, model, rules, self._entire).items():
            roles = {param.role for one in placed for param in one.params}
            sites[site] = [
                self._named(self._weight(one), roles) for one in (*placed, *self._spare_norm(placed))
            ]
            if isinstance(site, LayerKind) and (span := dict(site.own).get(SPAN)):
                _mark(sites[site], span)
            # A norm has a second name, which `place` has not seen.
            layout.require_distinct(name for weight in sites[site] for name in weight.spellings)
        self.first, self.last = sites["first"], sites["last"]
        halves = {kind: self._halves(sites[kind]) for kind in set(model.kinds)}
        self.blocks = [
            block._replace(layer=layer) for layer, kind in enumerate(model.kinds) for block in halves[kind]
        ]

    def tied_head(self) -> Weight:
        return self._weight(Placed(Rule(names.HEAD, (), self._entire), [self._model.embedding]))

    def _halves(self, weights: Sequence[Weight]) -> list[Block]:
        own, routed = [one for one in weights if not one.routed], [one for one in weights if one.routed]
        if not self._split:
            return [Block(None, own, routed)]
        mixer = [one for one in own if not one.name.startswith(names.OF_THE_MLP)]
        halves = [Block(None, mixer), Block(None, [one for one in own if one not in mixer], routed)]
        return (
            list(map(_wrapped, halves)) if any(names.HYPER_CONNECTION in one.name for one in own) else halves
        )

    def _spare_norm(self, placed: Sequence[Placed]) -> list[Placed]:
        def arrange(name: str, params: Sequence[Param], rank: Rank) -> Tensor:
            return spare.tensor(self._model, Role.K_NORM, params[0].layer, name)

        return [
            Placed(Rule(names.PARAMETERS[Role.K_NORM,].format("weight"), (), arrange), params)
            for _, params in placed
            if params[0].role is Role.Q_NORM and Role.K_NORM in spare.lacking(self._model, params[0].layer)
        ]

    def _entire(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        first, parts = params[0], [whole(param.name, param.shape) for param in params]
        if first.role is Role.Q:  # by groups, each of which has the queries of one key
            model, layer = self._model, first.layer
            lacking = (role for role in spare.lacking(model, layer) if role in names.QKV)
            parts += [spare.tensor(model, role, layer) for role in lacking]
            return in_turns(name, parts, model.settings_in(layer).size("num_key_value_heads"))
        if first.role in BY_TOKENS:
            return joined(name, [(first, range(self._layout.vocab_rows(self._model)))])
        if first.role is Role.ROUTER_CORRECTION:
            return flatten(parts[0])._replace(name=name)
        return in_turns(name, parts, 1)

    def _weight(self, placed: Placed) -> Weight:
        find, homes, params = self._model.find, self._homes, placed.params
        roles, bias = {**spare.ROLES, **{param.name: param.role for param in params}}, params[0].bias

        def locate(pieces: Sequence[Piece], layer: int | None, expert: int | None) -> list[Piece]:
            found = [
                Piece(param.name, *piece[1:])
                if (param := find(roles[piece.name], layer, expert, bias))
                else spare.located(self._model, piece, roles[piece.name], layer, self._writing)
                for piece in pieces
            ]
            return [one for piece in found for one in rebased(piece, *homes[piece.name])] if homes else found

        as_one = params[0].role in BY_HEADS | BY_TOKENS
        sections = () if as_one else tuple(size for param in params for size in param.form.sections)
        entire = placed.rule.arrange(placed.rule.name, params, Rank())
        return Weight(entire, params[0].axis, locate, sections, params)

    def _named(self, weight: Weight, roles: Collection[AnyRole]) -> Weight:
        """With the names that depend on what else its layer has, which are the `roles`."""
        role, ending = weight.params[0].role, "bias" if weight.params[0].bias else "weight"
        weight.endings = names.SECTIONS.get(role, ())
        side_by_side = Role.MAMBA_IN in roles and Role.Q in roles
        if role is Role.FINAL_NORM and self._hybrid:
            _call(weight, names.HYBRID_FINAL_NORM.format(ending))
        elif side_by_side and role is Role.ATTENTION_NORM:
            _call(weight, f"norm.{ending}")
        elif side_by_side and weight.name.startswith("mixer."):
            _call(weight, "mamba_" + weight.name)
        elif role in names.FUSED_NORMS:
            modules = names.FUSED_NORMS[role]
            fed = next((one for one in modules if one in roles), None)
            fused = f"{modules[fed or next(iter(modules))]}.layer_norm_{ending}"
            weight.spellings = (weight.name, fused)
            # The indexer takes the latent norms' output too.
            alone = fed and not (
                role in (Role.Q_DOWN_NORM, Role.KV_DOWN_NORM) and Role.INDEX_Q in self._model.roles
            )
            if self._layout.spec == "local":
                weight.key = fused  # it saves under Transformer Engine's dense names, even in sparse layers
            elif alone:
                weight.name = weight.key = fused
        if role is Role.MAMBA_CONV:  # the newest releases have no module for it
            weight.name = weight.key.replace("conv1d.", "conv1d_")
            weight.spellings = (weight.key, weight.name)
        return weight


def _mark(weights: Sequence[Weight], span: str) -> None:
    """Where attention's shapes depend on its span, torch_dist's keys have that."""
    for weight in weights:
        if weight.key.startswith(names.ATTENTION):
            weight.key = weight.key.replace(".", f"_{span}.", 1)
            weight.spellings = (*weight.spellings, weight.key)


def _wrapped(half: Block) -> Block:
    for weight in half.weights:
        _, outside, rest = weight.name.partition(names.HYPER_CONNECTION)
        _call(weight, outside + rest if outside else names.WRAPPED + weight.name)
    return half._replace(experts=names.WRAPPED + half.experts)


def _call(weight: Weight, name: str) -> None:
    weight.name = weight.key = name
    weight.spellings = (name,)
