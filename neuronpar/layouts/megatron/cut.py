"""Megatron's parameters: what each holds in full, how ranks cut it, and where it occurs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from neuronpar.arithmetic import block, grouped_qkv_runs, local_experts
from neuronpar.layouts.base import Rank
from neuronpar.layouts.compose import joined
from neuronpar.layouts.megatron import names
from neuronpar.models import Model, Param, Role
from neuronpar.plan import Piece, Shape, Tensor, crop

if TYPE_CHECKING:
    from neuronpar.layouts.megatron import Megatron

Box = tuple[Shape, Shape]  # offsets and sizes


class Cut(NamedTuple):
    """A part of a weight. It is worked out once, and then serves every layer and expert."""

    shape: Shape
    pieces: Sequence[tuple[Role, Piece]]


class Weight:
    """A parameter, whole, as torch_dist stores it. `params` are its logical tensors in any one place.

    `name` is the live model's, `key` is torch_dist's, and `spellings` are all that a reader accepts.
    """

    def __init__(self, model: Model, params: Sequence[Param], name: str, vocab_rows: int) -> None:
        self.params = params
        self.name = self.key = name
        self.spellings: Sequence[str] = (name,)
        self.axis = params[0].axis
        self.routed = params[0].expert is not None
        self.gated = len(params) == 2
        self._model = model
        self._cuts: dict[tuple[Box, Shape], Cut] = {}
        self._shares: dict[tuple[int, int], Cut] = {}
        if params[0].role is Role.Q:
            fused = grouped_qkv_runs(model.heads, model.kv_heads, model.head_dim)
            runs = [(params[part], rows) for part, rows in fused]
        elif params[0].role in (Role.EMBEDDING, Role.HEAD):
            runs = [(params[0], range(vocab_rows))]
        else:
            runs = [(param, range(param.shape[0])) for param in params]
        _, self.shape, self._pieces = joined(name, runs)

    def boxes(self, parts: int, rank: int) -> list[Box]:
        """The boxes that one of `parts` ranks holds: two where gate and up are cut separately, else one."""
        offsets, sizes = [0] * len(self.shape), list(self.shape)
        sizes[0] = half = sizes[0] // (1 + self.gated)
        if self.axis is not None:
            own = block(sizes[self.axis], parts, rank)
            offsets[self.axis], sizes[self.axis] = own.start, len(own)
        return [((offsets[0] + i * half, *offsets[1:]), tuple(sizes)) for i in range(1 + self.gated)]

    def cut(self, box: Box, lead: Shape = ()) -> Cut:
        """A box, as it lies at the index `lead` of a stored tensor's leading axes."""
        cut = self._cuts.get((box, lead))
        if cut is None:
            roles = {param.name: param.role for param in self.params}
            pieces = [
                (roles[p.name], p._replace(at=lead + p.at, axes=tuple(axis + len(lead) for axis in p.axes)))
                for p in crop(self._pieces, *box)
            ]
            cut = self._cuts[box, lead] = Cut((1,) * len(lead) + box[1], pieces)
        return cut

    def share(self, parts: int, rank: int) -> Cut:
        """A rank's boxes, one below the other, as its live model has them."""
        share = self._shares.get((parts, rank))
        if share is None:
            cuts = [self.cut(box) for box in self.boxes(parts, rank)]
            rows, *rest = cuts[0].shape
            pieces = [
                (role, piece._replace(at=(piece.at[0] + i * rows, *piece.at[1:])))
                for i, cut in enumerate(cuts)
                for role, piece in cut.pieces
            ]
            share = self._shares[parts, rank] = Cut((rows * len(cuts), *rest), pieces)
        return share

    def place(self, cut: Cut, layer: int | None, expert: int | None) -> list[Piece]:
        """The pieces of a cut in one layer and expert."""
        find, bias = self._model.find, self.params[0].bias
        return [
            Piece(param.name, *piece[1:])
            for role, piece in cut.pieces
            if (param := find(role, layer, expert, bias))
        ]


class MegatronCutter:
    """Cuts one model for one layout."""

    def __init__(self, layout: Megatron, model: Model) -> None:
        self.layout = layout
        self.model = model
        self.vocab_rows = layout.vocab_rows(model)
        self.first = self._weights(("first",))
        self.last = self._weights(("last",))
        # Stored only where the last stage is not the embedding's own.
        self.tied_head = None
        if model.head is model.embedding:
            self.tied_head = Weight(model, [model.embedding], names.HEAD, self.vocab_rows)
        sparse = min(model.sparse_layers, default=None)
        dense = next((i for i in range(model.layers) if i not in model.sparse_layers), None)
        self._dense = self._weights(("layer", "dense"), dense)
        self._sparse = self._weights(("layer", "sparse"), sparse)
        self.routed = self._weights(("expert",), sparse, 0)

    def of_layer(self, layer: int) -> Sequence[Weight]:
        """A layer's weights, less its routed experts."""
        return self._sparse if layer in self.model.sparse_layers else self._dense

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
        routed = [(weight, weight.share(layout.expert_tp, self.expert_rank(rank))) for weight in self.routed]
        grouped = layout.grouped
        for local, layer in enumerate(layers):
            prefix = f"{names.LAYERS}{local}."
            yield from (tensor(weight, prefix, layer) for weight in self.of_layer(layer))
            for j, expert in enumerate(self.experts(layer, rank)):
                for weight, cut in routed:
                    name = f"{weight.name}{j}" if grouped else f"local_experts.{j}.{weight.name}"
                    yield Tensor(prefix + names.EXPERTS + name, cut.shape, weight.place(cut, layer, expert))
        if rank.pp == layout.pp - 1 and chunk == layout.vpp - 1:
            yield from map(tensor, self.last)
            if self.tied_head and (layout.pp > 1 or names.HEAD in stored):
                yield tensor(self.tied_head)

    def _weights(
        self, scopes: Container[str], layer: int | None = None, expert: int | None = None
    ) -> list[Weight]:
        weights = []
        for roles, name in names.PARAMETERS.items():
            for kind in ("weight", "bias") if roles[0].scope in scopes else ():
                found = (self.model.find(role, layer, expert, kind == "bias") for role in roles)
                if params := [param for param in found if param]:
                    weights.append(Weight(self.model, params, name.format(kind), self.vocab_rows))
                    if roles[0] in names.FUSED_NORMS:
                        self._name_norm(weights[-1], names.FUSED_NORMS[roles[0]].format(kind))
        return weights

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
