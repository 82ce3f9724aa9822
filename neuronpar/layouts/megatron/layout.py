"""The layout as its users see it. Reading and writing are imported on first use, to keep start-up short."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from neuronpar import storage
from neuronpar.errors import LayoutError, if_usable
from neuronpar.formats import torchzip
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, OnDisk, Output, Place, files_matching
from neuronpar.layouts.megatron import fit, folder, prediction
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model
from neuronpar.plan import Shape, Tensor
from neuronpar.storage.side_files import matches


@dataclass(frozen=True)
class Megatron(MegatronOptions, OnDisk):
    """A checkpoint of Megatron-Core's `GPTModel` or hybrid model.

    Fields:
        tp, pp, vpp, ep: The tensor, pipeline, virtual pipeline and expert parallel sizes.
        etp: The number of parts that each routed expert is cut into. By default it is `tp`.
        format: "torch_dist" loads at any sizes, "torch" is the legacy folder for each rank, and "bridge" is
            Megatron-Bridge's.
        first_stage_layers, last_stage_layers: The layers of the end stages. The other stages share the rest.
        padded_vocab_size: The size to which the vocabulary is padded with zeros. By default it is a multiple
            of 128 * `tp`.
        spec: The layer spec whose names are used: "te" for Transformer Engine's, or "local".
        grouped_gemm: Whether the experts are grouped. With "te" they are by default, and with "local" they
            are sequential.
        global_batch_size: The run's batch size, which places the schedule of an optimizer whose source does
            not count its samples.
        split_layers: Whether a hybrid model has one layer for each mixer and another for its MLP.
        prediction_layers: Whether multi-token prediction layers are Megatron's own. By default they are in
            the files of every format but "torch", and not in a rank's memory.

    >>> report = npar.convert("examples/tiny-llama", "mcore", to=npar.Megatron(tp=2, pp=2))
    >>> npar.verify("examples/tiny-llama", "mcore").equal
    True
    """

    owned: ClassVar[tuple[str, ...]] = (f"{folder.RELEASE}/", folder.TRACKER, folder.STATE_TRACKER)
    owned_within: ClassVar[str] = (
        r"\.metadata|metadata\.json|common\.pt|__\d+_\d+\.distcp|mp_rank_[\d_]+/model_optim_rng\.pt"
        r"|run_config\.yaml|train_state\.pt|tokenizer/.*"  # these would be taken to describe the new weights
    )
    holds_companions: ClassVar[bool] = False
    trains: ClassVar[bool] = True

    @classmethod
    def arranged(cls, model: Model, tp: int, pp: int, ep: int) -> Megatron:
        """Experts that are spread are not cut. Where the layers do not divide, the end stages get fewer or more."""
        each, rest = divmod(model.layers, pp)
        fewer, more = (model.layers - middle * (pp - 2) for middle in (each + 1, each))
        ends = fewer if fewer > 1 else more
        first, last = (ends - ends // 2, ends // 2) if each and rest else (None, None)
        etp = 1 if ep > 1 and tp > 1 else None
        return cls(tp=tp, pp=pp, ep=ep, etp=etp, first_stage_layers=first, last_stage_layers=last)

    @property
    def expert_ranks(self) -> int:
        return self.expert_tp * self.ep

    def check(self, model: Model) -> None:
        fit.check(self, model)

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        """With `vpp`, names start with their chunk's: `model0.`, `model1.` and so on."""
        self.check_rank(rank)
        cutter = MegatronCutter(
            self, model, prediction.among_extras(model) if self.prediction_layers else None
        )
        return [
            tensor._replace(name=f"model{chunk}.{tensor.name}") if self.vpp > 1 else tensor
            for chunk, layers in enumerate(self.stages(model)[rank.pp])
            for tensor in cutter.chunk(rank, chunk, layers)
        ]

    def placed(self, model: Model, stored: bool) -> Mapping[str, Shape]:
        if not self.prediction_layers:
            return {}
        steps = prediction.among_extras(model) if stored else prediction.configured(model)
        if steps is None:
            raise LayoutError(
                f"prediction_layers is set, but this {model.model_type} model has none that Megatron can hold"
            )
        return steps.shapes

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
    def parts(cls, root: str, adapter: bool) -> list[str]:
        """Megatron-Bridge's iteration 0 is the checkpoint only while no run has saved a later one."""
        first, found = folder.of_iteration(0), super().parts(root, adapter)
        with if_usable():
            if found and storage.basename(folder.iteration(root)[0]) == first:
                return [*found, *files_matching(root, [first + "/"], cls.owned_within)]
        return found

    @classmethod
    def origin(cls, place: Place) -> str | None:
        from neuronpar.layouts.megatron import reading

        return reading.origin(folder.iteration(place.weights)[0])

    @classmethod
    def damaged(cls, place: Place) -> list[str]:
        from neuronpar.layouts.megatron import dist

        path = folder.iteration(place.weights)[0]
        states = [storage.join(path, name) for name in storage.listdir(path) if name == folder.STATE]
        lacking = dist.damaged(path) if folder.is_distributed(path) else []
        return [*lacking, *filter(torchzip.is_cut_short, states)]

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
