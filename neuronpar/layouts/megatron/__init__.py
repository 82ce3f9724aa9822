"""The layout of Megatron-Core. Its modules are imported on first use, to keep start-up short."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import lcm
from typing import Any, ClassVar, Literal

from neuronpar import arithmetic
from neuronpar.layouts.base import (
    EntriesOf,
    Hints,
    Layout,
    Opened,
    Output,
    Place,
    Rank,
    require_choice,
    require_count,
)
from neuronpar.layouts.megatron import folder
from neuronpar.models import Model
from neuronpar.plan import Entry, Tensor


@dataclass(frozen=True)
class Megatron(Layout):
    """A checkpoint of Megatron-Core's `GPTModel`.

    `etp` cuts the routed experts, and is `tp` unless given. `first_stage_layers` and `last_stage_layers`
    fix the end stages, and the others share the rest. The vocabulary is padded with zeros to
    `padded_vocab_size`, by default to a multiple of 128 * `tp`. `spec` is the layer spec whose names are
    used: Transformer Engine's or the local one. Experts are grouped with the first unless `grouped_gemm`
    is false, and sequential with the second.
    """

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int | None = None
    format: Literal["torch_dist", "torch"] = "torch_dist"
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    padded_vocab_size: int | None = None
    spec: Literal["te", "local"] = "te"
    grouped_gemm: bool | None = None

    name: ClassVar[str] = "megatron"
    owned: ClassVar[tuple[str, ...]] = (folder.RELEASE, folder.TRACKER)
    holds_scales: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "vpp", "ep"):
            require_count(name, getattr(self, name))
        optional = {"etp": 1, "padded_vocab_size": 1, "first_stage_layers": 0, "last_stage_layers": 0}
        for name, least in optional.items():
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)
        require_choice("format", self.format, ("torch_dist", "torch"))
        require_choice("spec", self.spec, ("te", "local"))
        require_choice("grouped_gemm", self.grouped_gemm, (None, True, False))

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def grouped(self) -> bool:
        return self.spec == "te" if self.grouped_gemm is None else self.grouped_gemm

    def vocab_rows(self, model: Model) -> int:
        return self.padded_vocab_size or arithmetic.padded_vocab(model.vocab, self.tp)

    def stages(self, model: Model) -> list[list[range]]:
        """The layers of each stage's virtual chunks."""
        return arithmetic.megatron_stages(
            model.layers, self.pp, self.vpp, self.first_stage_layers, self.last_stage_layers
        )

    def check(self, model: Model) -> None:
        from neuronpar.layouts.megatron import fit

        fit.check(self, model)

    def ranks(self, model: Model) -> list[Rank]:
        """In the order of Megatron's global ranks, whose `tp` and `etp` both vary fastest."""
        etp = self.expert_tp if model.experts else self.tp
        return [
            Rank(i % self.tp, pp, i // etp % self.ep, None if self.tp % etp == 0 else i % etp)
            for pp in range(self.pp)
            for i in range(lcm(self.tp, etp * self.ep))
        ]

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        """With `vpp`, names start with their chunk's: `model0.`, `model1.` and so on."""
        from neuronpar.layouts.megatron.cut import MegatronCutter

        self.check_rank(rank)
        cutter = MegatronCutter(self, model)
        return [
            tensor._replace(name=f"model{chunk}.{tensor.name}") if self.vpp > 1 else tensor
            for chunk, layers in enumerate(self.stages(model)[rank.pp])
            for tensor in cutter.chunk(rank, chunk, layers)
        ]

    def output(
        self, model: Model, typing: EntriesOf, extras: Sequence[Entry], recorded: Mapping[str, Any]
    ) -> Output:
        from neuronpar.layouts.megatron import write

        return write.output(self, model, typing)

    @classmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        """`pp` lists the sizes that give even stages."""
        from neuronpar.layouts.megatron import fit

        return fit.sizes(model)

    @classmethod
    def locate(cls, path: str) -> Place | None:
        return folder.locate(path)

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Opened:
        path = folder.iteration(place.weights)
        if folder.is_distributed(path):
            from neuronpar.layouts.megatron import dist

            return dist.read(cls, Place(place.root, path), hints)
        from neuronpar.layouts.megatron import legacy

        return legacy.read(cls, Place(place.root, path), hints)
