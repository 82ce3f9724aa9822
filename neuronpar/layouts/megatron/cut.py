"""Which of Megatron's parameters each rank has."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from neuronpar.arithmetic import local_experts
from neuronpar.layouts.base import Rank
from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.megatron.prediction import Steps
from neuronpar.layouts.megatron.table import Weights
from neuronpar.layouts.megatron.weight import Block
from neuronpar.layouts.share import Share
from neuronpar.models import Model
from neuronpar.plan import Tensor


class MegatronCutter:
    """Cuts one model, and its `steps` of prediction, for one layout. A tensor that has no place is a LayoutError."""

    def __init__(
        self, layout: MegatronOptions, model: Model, steps: Steps | None = None, writing: bool = False
    ) -> None:
        self.layout, self.model = layout, model
        weights = Weights(layout, model, writing=writing)
        self.first, self.blocks, self.last = weights.first, weights.blocks, weights.last
        self.predicting = list(steps.blocks(layout)) if steps else []
        self.expert_count = model.experts or (steps.experts if steps else 0)
        # Stored only where the last stage is not the embedding's own.
        self.tied_head = weights.tied_head() if model.tied_head else None

    def experts(self, rank: Rank) -> range:
        return local_experts(self.expert_count, self.layout.ep, rank.ep)

    def expert_rank(self, rank: Rank) -> int:
        return rank.tp % self.layout.expert_tp if rank.etp is None else rank.etp

    def may_hold(self, share: Share | None, stage: int, chunks: Iterable[range]) -> bool:
        """Whether a stage with these layers may have any of a share, or of the whole."""
        layers = (self.blocks[layer].layer for own in chunks for layer in own)
        return not share or share.in_stage(layers, stage in (0, self.layout.pp - 1))

    def chunk(
        self, rank: Rank, chunk: int, layers: Iterable[int], stored: Container[str] = ()
    ) -> Iterator[Tensor]:
        """The tensors of a virtual chunk that has Megatron's `layers`. A spelling among the `stored` is preferred."""
        layout = self.layout
        first, last = rank.pp == 0 and chunk == 0, rank.pp == layout.pp - 1 and chunk == layout.vpp - 1
        if first:
            yield from self._block(rank, "", Block(None, self.first), stored)
        elif names.EMBEDDING in stored or (last and self.predicting):  # prediction has a copy
            yield from self._block(rank, "", Block(None, self.first[:1]), stored)
        for local, layer in enumerate(layers):
            yield from self._block(rank, f"{names.LAYERS}{local}.", self.blocks[layer], stored)
        if last:
            yield from self._block(rank, "", Block(None, self.last), stored)
            for prefixes, block in self.predicting:
                yield from self._block(rank, spelled(prefixes, block, stored) or prefixes[-1], block, stored)
            # Beside prediction's copy of the embedding, a tied head takes that.
            if self.tied_head and ((layout.pp > 1 and not self.predicting) or names.HEAD in stored):
                yield from self._block(rank, "", Block(None, [self.tied_head]), stored)

    def _block(self, rank: Rank, prefix: str, block: Block, stored: Container[str]) -> Iterator[Tensor]:
        layout = self.layout
        for weight in block.weights:
            name = next((name for name in weight.spellings if prefix + name in stored), weight.name)
            cut = weight.share(layout.tp, rank.tp)
            yield Tensor(prefix + name, cut.shape, weight.place(cut, block.layer, None))
        routed = [(one, one.share(layout.expert_tp, self.expert_rank(rank))) for one in block.routed]
        grouped = layout.grouped
        for j, expert in enumerate(self.experts(rank) if routed else ()):
            for weight, cut in routed:
                name = f"{weight.name}{j}" if grouped else f"local_experts.{j}.{weight.name}"
                yield Tensor(prefix + block.experts + name, cut.shape, weight.place(cut, block.layer, expert))


def spelled(prefixes: Iterable[str], block: Block, stored: Container[str]) -> str | None:
    """The prefix under which a block is stored."""
    own = [name for weight in block.weights for name in weight.spellings]
    return next((prefix for prefix in prefixes if any(prefix + name in stored for name in own)), None)
