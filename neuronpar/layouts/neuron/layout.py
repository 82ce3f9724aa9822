"""The layout as its users see it. Reading and writing are imported on first use, to keep start-up short."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from neuronpar import arithmetic
from neuronpar.errors import LayoutError
from neuronpar.layouts.base import Option, Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, OnDisk, Output, Place, files_matching
from neuronpar.layouts.neuron import cut, fit, folder
from neuronpar.layouts.neuron.options import NeuronOptions
from neuronpar.models import Model
from neuronpar.plan import Tensor


@dataclass(frozen=True)
class Neuron(NeuronOptions, OnDisk):
    """Tensor-parallel and pipeline-parallel shards for AWS Trainium, as optimum-neuron and NxD save them.

    Fields:
        tp, pp, vpp, ep: The tensor, pipeline, virtual pipeline and expert parallel sizes.
        format: "optimum" for `shards/` with optimum-neuron's metadata, or "nxd" for the bare `model/` of
            NxD's converter.
        xser: Write a file for each tensor, as torch-xla does. If false, each rank has one file.
        names: "hf" for Hugging Face's tensor names, or "megatron" for NxD's Megatron-style ones.
        kv_size_multiplier: The number of copies of each KV head. By default it is the fewest that `tp` needs.
        kv_order: The order of those copies: "tiled" as 0, 1, 0, 1, or "blocked" as 0, 0, 1, 1.
        qkv_linear: Use NxD's grouped-query layer even where no head is copied.
        fuse_qkv: Store Q, K and V as one tensor. As in optimum-neuron, it takes effect only in the
            grouped-query layer, or with as many KV heads as query heads.
        qkv_order: Under Megatron-style names, "heads" orders the rows head by head as NxD Training does, and
            "parts" has a rank's Q, then its K, then its V, as NxD's converter does.
        fuse_gate_up: Store the MLP's gate and up projections as one tensor.
        parallelize_embeddings: Whether the embedding and the head are cut. By default they are, except for
            Granite.
        padded_vocab_size: The size to which the vocabulary is padded with zeros.
        dp: The number of data-parallel replicas that an optimizer is written for.
        zero1: Write an optimizer as ZeRO-1 has it. If false, it is written as plain AdamW has it.

    >>> report = npar.convert("examples/tiny-llama", "shards", to=npar.Neuron(tp=4))
    >>> npar.inspect("shards").layout.kv_size_multiplier
    2
    """

    owned: ClassVar[tuple[str, ...]] = (
        f"{folder.SHARDS}/",
        f"{folder.OLD_SHARDS}/",
        f"{folder.MODEL}/",
        folder.TRN_CONFIG,
    )
    source_options: ClassVar[Mapping[str, Option]] = {
        "kv_order": Option(
            "how a Neuron source's copied KV heads lie, where its files do not settle that",
            choices=("tiled", "blocked", cut.MISPAIRED),
        )
    }

    trains: ClassVar[bool] = True

    @classmethod
    def arranged(cls, model: Model, tp: int, pp: int, ep: int) -> Neuron:
        rows = (
            arithmetic.padded_vocab(model.vocab, tp, 1) if tp in fit.tp_with_padding(cls(), model) else None
        )
        return cls(tp=tp, pp=pp, ep=ep, padded_vocab_size=rows)

    @property
    def expert_ranks(self) -> int:
        return self.tp * self.ep

    def check(self, model: Model) -> None:
        fit.check(self, model)

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        return cut.NeuronCutter(self, model).stage(rank, self.layers(model, rank.pp))

    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        if model.is_adapter:
            from neuronpar.layouts.neuron.lora import output
        else:
            from neuronpar.layouts.neuron.write import output  # type: ignore[assignment]
        return output(self, model, entries_of)

    @property
    def keeps_masters(self) -> bool:
        return self.zero1

    def unmastered(self, contents: Contents) -> list[str]:
        from neuronpar.layouts.neuron import optimizer

        return optimizer.untrained(self, contents) if self.zero1 else []

    def training_output(self, contents: Contents) -> Output:
        from neuronpar.layouts.neuron import optimizer

        if self.ep > 1:
            raise LayoutError(
                "an optimizer is not written for Neuron with expert parallelism. The weights alone convert "
                "without --optimizer"
            )
        return optimizer.added(self.output(contents.model, contents.entries), self, contents)

    @classmethod
    def training_parts(cls, root: str, iteration: int | None) -> list[str]:
        return files_matching(root, [f"{folder.SHARDS}/", f"{folder.OPTIM}/"], folder.OPTIM_PART)

    @classmethod
    def damaged(cls, place: Place) -> list[str]:
        from neuronpar.layouts.neuron.shards import damaged

        return damaged(place)

    @classmethod
    def parts(cls, root: str, adapter: bool) -> list[str]:
        return files_matching(root, [f"{folder.DEFAULT_ADAPTER}/"] if adapter else cls.owned, folder.PART)

    @classmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        return fit.sizes(cls(), model)

    @classmethod
    def locate(cls, path: str) -> list[Place]:
        return [*filter(None, [folder.locate(path)]), *folder.adapters(path)]

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        if place.adapter:
            from neuronpar.layouts.neuron.lora import read
        else:
            from neuronpar.layouts.neuron.read import read
        return read(cls, place, hints)
