"""An engine's parallel sizes, and the layers and experts that they give a rank."""

from __future__ import annotations

import re
from dataclasses import dataclass

from neuronpar import arithmetic
from neuronpar.errors import LayoutError
from neuronpar.layouts.base import Layout, Rank, option
from neuronpar.models import Model


@dataclass(frozen=True)
class VLLMOptions(Layout):
    tp: int = option(1, "tensor-parallel size", least=1)
    pp: int = option(1, "pipeline-parallel size", least=1)
    ep: int = option(1, "expert-parallel size", least=1)
    etp: int | None = option(None, "tensor-parallel size of the experts (default: --tp)", least=1)
    layer_partition: str | None = option(
        None, "the layers in each pipeline stage, as in VLLM_PP_LAYER_PARTITION", metavar="N,N"
    )

    name = "vllm"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ep > 1 and self.ep % self.tp:
            raise LayoutError(
                f"vLLM spreads experts over all its tensor-parallel and data-parallel ranks, so at tp={self.tp} ep "
                f"can be 1 or a multiple of {self.tp}, not {self.ep}"
            )
        if self.etp and (self.ep > 1 or self.etp % self.tp):
            raise LayoutError(
                f"etp={self.etp} does not go with tp={self.tp} and ep={self.ep}; it is tp times the data-parallel "
                "size, for an engine without expert parallelism"
            )
        counts = self.layer_partition
        if counts is not None and not (
            isinstance(counts, str) and re.fullmatch(rf"[1-9]\d*(,[1-9]\d*){{{self.pp - 1}}}", counts)
        ):
            raise LayoutError(
                f"layer_partition must be text with a count of layers for each of pp={self.pp} stages, joined by "
                f"commas, not {counts!r}"
            )

    @property
    def width(self) -> int:
        """How many ranks share a stage's experts."""
        return max(self.tp, self.ep, self.etp or 1)

    def ranks(self, model: Model) -> list[Rank]:
        return [self._rank(pp, index) for pp in range(self.pp) for index in range(self.width)]

    def located(self, rank: Rank) -> Rank:
        self.check_rank(rank)
        if self.width == self.tp and not rank.ep and rank.etp is None:
            return self._rank(rank.pp, rank.tp)
        axis, index = ("ep", rank.ep) if self.ep > 1 else ("etp", rank.etp)
        if index is None or index % self.tp != rank.tp:
            raise LayoutError(
                f"{self} has no {rank}: a worker's {axis} is its data-parallel rank times {self.tp}, plus its tp"
            )
        return self._rank(rank.pp, index)

    def stages(self, model: Model) -> list[range]:
        if self.layer_partition is None:
            return arithmetic.vllm_stages(model.layers, self.pp)
        counts = [int(count) for count in self.layer_partition.split(",")]
        if sum(counts) != model.layers:
            raise LayoutError(
                f"layer_partition={self.layer_partition} has {sum(counts)} layers, and the model {model.layers}"
            )
        return [chunks[0] for chunks in arithmetic.deal_layers([[count] for count in counts])]

    def experts(self, model: Model, rank: Rank) -> range:
        return arithmetic.uneven_block(model.experts, self.ep, rank.ep)

    def expert_share(self, rank: Rank) -> tuple[int, int]:
        """Into how many parts each expert is cut, and which is this rank's."""
        return (1, 0) if self.ep > 1 else (self.width, rank.tp if rank.etp is None else rank.etp)

    def _rank(self, pp: int, index: int) -> Rank:
        if self.ep > 1:
            return Rank(index % self.tp, pp, ep=index)
        return Rank(index % self.tp, pp, etp=index if self.width > self.tp else None)
