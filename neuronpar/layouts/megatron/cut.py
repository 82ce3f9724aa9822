"""Megatron's parameters: what each holds in full, how ranks cut it, and where it occurs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from neuronpar.arithmetic import grouped_qkv_runs, local_experts
from neuronpar.layouts.base import Rank
from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.rules import Placed, Rule, blocks, joined, module, place
from neuronpar.models import Model, Param, Role
from neuronpar.plan import Piece, Shape, Tensor
from neuronpar.plan.boxes import Box
from neuronpar.plan.compose import concat, part, put, stack


class Weight:
    """A parameter, whole, as torch_dist stores it. `params` are its logical tensors in any one place.

    `name` is the live model's, `key` is torch_dist's, and `spellings` are all that a reader accepts. A cut of
    it is worked out once for those `params`, and then serves every layer and expert.
    """

    def __init__(self, model: Model, placed: Placed) -> None:
        self.params = params = placed.params
        self.name = self.key = placed.rule.name
        self.spellings: Sequence[str] = (self.name,)
        self.axis = params[0].axis
        self.routed = params[0].expert is not None
        self.gated = len(params) == 2
        self._model = model
        self._whole = placed.rule.arrange(self.name, params, Rank())
        self.shape = self._whole.shape
        self._cuts: dict[tuple[Box, Shape], Tensor] = {}
        self._shares: dict[tuple[int, int], Tensor] = {}
        self._by_name = {param.name: param for param in params}

    def boxes(self, parts: int, rank: int) -> list[Box]:
        """The boxes that one of `parts` ranks holds: one for each section, such as gate and up."""
        origin, axis = (0,) * len(self.shape), self.axis
        if axis is None:
            return [(origin, self.shape)]
        sections = [size for param in self.params for size in param.form.sections]
        if not (self.gated or self.params[0].form.sections[1:]):
            sections = [self.shape[axis]]
        runs = blocks(sections, parts, rank)
        return [(put(origin, axis, run.start), put(self.shape, axis, len(run))) for run in runs]

    def cut(self, box: Box, lead: Shape = ()) -> Tensor:
        """A box, as it lies at the index `lead` of a stored tensor's leading axes."""
        cut = self._cuts.get((box, lead))
        if cut is None:
            cut = part(self._whole, *box)
            for index in reversed(lead):
                cut = stack(self.name, [cut._replace(pieces=())] * index + [cut])
            self._cuts[box, lead] = cut
        return cut

    def share(self, parts: int, rank: int) -> Tensor:
        """A rank's boxes, one after the other, as its live model has them."""
        share = self._shares.get((parts, rank))
        if share is None:
            cuts = [self.cut(box) for box in self.boxes(parts, rank)]
            share = self._shares[parts, rank] = concat(self.name, cuts, self.axis or 0)
        return share

    def place(self, cut: Tensor, layer: int | None, expert: int | None) -> list[Piece]:
        """The pieces of a cut in one layer and expert."""
        find, by_name, bias = self._model.find, self._by_name, self.params[0].bias
        return [
            Piece(param.name, *piece[1:])
            for piece in cut.pieces
            if (param := find(by_name[piece.name].role, layer, expert, bias))
        ]


class MegatronCutter:
    """Cuts one model for one layout. A tensor that has no place is a LayoutError."""

    def __init__(self, layout: MegatronOptions, model: Model) -> None:
        self.layout = layout
        self.model = model
        rules = [
            rule for roles, name in names.PARAMETERS.items() for rule in module(name, roles, self._entire)
        ]
        sites = {
            site: list(map(self._weight, placed))
            for site, placed in place(layout, model, rules, self._entire).items()
        }
        for weights in sites.values():  # a norm has a second name, which `place` has not seen
            layout.require_distinct(name for weight in weights for name in weight.spellings)
        self.first, self.last = sites["first"], sites["last"]
        self._unrouted = {kind: [one for one in sites[kind] if not one.routed] for kind in set(model.kinds)}
        self._routed = {kind: [one for one in sites[kind] if one.routed] for kind in set(model.kinds)}
        # Stored only where the last stage is not the embedding's own.
        self.tied_head = None
        if model.tied_head:
            self.tied_head = Weight(model, Placed(Rule(names.HEAD, (), self._entire), [model.embedding]))

    def of_layer(self, layer: int) -> Sequence[Weight]:
        """A layer's weights, less its routed experts."""
        return self._unrouted[self.model.kinds[layer]]

    def routed(self, layer: int) -> Sequence[Weight]:
        return self._routed[self.model.kinds[layer]]

    def experts(self, layer: int, rank: Rank) -> range:
        if layer not in self.model.sparse_layers:
            return range(0)
        return local_experts(self.model.experts, self.layout.ep, rank.ep)

    def expert_rank(self, rank: Rank) -> int:
        return rank.tp % self.layout.expert_tp if rank.etp is None else rank.etp

    def chunk(
        self, rank: Rank, chunk: int, layers: Iterable[int], stored: Container[str] = ()
    ) -> Iterator[Tensor]:
        """The tensors of a virtual chunk that has `layers`. A spelling among the `stored` names is preferred."""
        layout = self.layout

        def tensor(weight: Weight, prefix: str = "", layer: int | None = None) -> Tensor:
            name = next((name for name in weight.spellings if prefix + name in stored), weight.name)
            cut = weight.share(layout.tp, rank.tp)
            return Tensor(prefix + name, cut.shape, weight.place(cut, layer, None))

        if rank.pp == 0 and chunk == 0:
            yield from map(tensor, self.first)
        grouped = layout.grouped
        for local, layer in enumerate(layers):
            prefix = f"{names.LAYERS}{local}."
            yield from (tensor(weight, prefix, layer) for weight in self.of_layer(layer))
            routed = [
                (one, one.share(layout.expert_tp, self.expert_rank(rank))) for one in self.routed(layer)
            ]
            for j, expert in enumerate(self.experts(layer, rank)):
                for weight, cut in routed:
                    name = f"{weight.name}{j}" if grouped else f"local_experts.{j}.{weight.name}"
                    yield Tensor(prefix + names.EXPERTS + name, cut.shape, weight.place(cut, layer, expert))
        if rank.pp == layout.pp - 1 and chunk == layout.vpp - 1:
            yield from map(tensor, self.last)
            if self.tied_head and (layout.pp > 1 or names.HEAD in stored):
                yield tensor(self.tied_head)

    def _entire(self, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
        model = self.model
        if params[0].role is Role.Q:
            fused = grouped_qkv_runs(model.heads, model.kv_heads, model.head_dim)
            return joined(name, [(params[which], rows) for which, rows in fused])
        if params[0].role in (Role.EMBEDDING, Role.HEAD):
            return joined(name, [(params[0], range(self.layout.vocab_rows(model)))])
        return joined(name, [(param, range(param.shape[0])) for param in params])

    def _weight(self, placed: Placed) -> Weight:
        weight, (param, *_) = Weight(self.model, placed), placed.params
        if param.role in names.FUSED_NORMS:
            self._name_norm(weight, names.FUSED_NORMS[param.role].format("bias" if param.bias else "weight"))
        return weight

    def _name_norm(self, weight: Weight, fused: str) -> None:
        role, layer = weight.params[0].role, weight.params[0].layer
        weight.spellings = (weight.name, fused)
        feeds_several = (role is Role.ATTENTION_NORM and Role.KV_UP in self.model.roles) or (
            role is Role.MLP_NORM and layer in self.model.sparse_layers
        )
        if self.layout.spec == "local":
            weight.key = fused  # it saves under Transformer Engine's dense names, even in sparse layers
        elif not feeds_several:
            weight.name = weight.key = fused
