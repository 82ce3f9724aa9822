"""The layout as its users see it. Reading and writing are imported on first use, to keep start-up short."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from neuronpar import storage
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, OnDisk, Output, Place, files_matching
from neuronpar.layouts.megatron import fit, folder
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model
from neuronpar.plan import Tensor
from neuronpar.storage.side_files import matches


@dataclass(frozen=True)
class Megatron(MegatronOptions, OnDisk):
    """A checkpoint of Megatron-Core's `GPTModel`.

    `etp` cuts the routed experts, and is `tp` unless given. `first_stage_layers` and `last_stage_layers`
    fix the end stages, and the others share the rest. The vocabulary is padded with zeros to
    `padded_vocab_size`, by default to a multiple of 128 * `tp`. `spec` is the layer spec whose names are
    used: Transformer Engine's or the local one. Experts are grouped with the first unless `grouped_gemm`
    is false, and sequential with the second. `global_batch_size` places the schedule of an optimizer whose
    source does not count its samples.
    """

    owned: ClassVar[tuple[str, ...]] = (f"{folder.RELEASE}/", folder.TRACKER, folder.STATE_TRACKER)
    owned_within: ClassVar[str] = (
        r"\.metadata|metadata\.json|common\.pt|__\d+_\d+\.distcp|mp_rank_[\d_]+/model_optim_rng\.pt"
        r"|run_config\.yaml|train_state\.pt|tokenizer/.*"  # these would be taken to describe the new weights
    )
    holds_companions: ClassVar[bool] = False

    def check(self, model: Model) -> None:
        fit.check(self, model)

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        """With `vpp`, names start with their chunk's: `model0.`, `model1.` and so on."""
        self.check_rank(rank)
        cutter = MegatronCutter(self, model)
        return [
            tensor._replace(name=f"model{chunk}.{tensor.name}") if self.vpp > 1 else tensor
            for chunk, layers in enumerate(self.stages(model)[rank.pp])
            for tensor in cutter.chunk(rank, chunk, layers)
        ]

    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        from neuronpar.layouts.megatron import write

        self.check(model)
        return write.output(self, model, entries_of)

    @property
    def keeps_masters(self) -> bool:
        return True

    def training_output(self, contents: Contents) -> Output:
        from neuronpar.layouts.megatron import write

        self.check(contents.model)
        return write.output(self, contents.model, contents.entries, contents)

    @classmethod
    def training_parts(cls, root: str, iteration: int | None) -> list[str]:
        """The iterations that a run saved there stay."""
        return (
            []
            if iteration is None
            else files_matching(root, [folder.of_iteration(iteration) + "/"], cls.owned_within)
        )

    @classmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        """`pp` lists the sizes that give even stages."""
        return fit.sizes(cls(), model)

    @classmethod
    def locate(cls, path: str) -> list[Place]:
        return list(filter(None, [folder.locate(path)]))

    @classmethod
    def own_names(cls, place: Place) -> list[str]:
        """The root may be a run's folder or an iteration's."""
        return [name for name in storage.listdir(place.root) if matches(name, (*cls.owned, *folder.SAVED))]

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        from neuronpar.layouts.megatron import dist, legacy

        path, warnings = folder.iteration(place.weights)
        read = dist.read if folder.is_distributed(path) else legacy.read
        return read(cls, place._replace(weights=path), hints).said(warnings=warnings)
