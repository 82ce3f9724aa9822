"""The layout as its users see it. Reading and writing are imported on first use, to keep start-up short."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

from neuronpar import storage
from neuronpar.layouts.base import Rank, option
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.dcp import folder
from neuronpar.layouts.disk import EntriesOf, Hints, Output, Place, files_matching
from neuronpar.layouts.in_memory import InMemoryNames
from neuronpar.layouts.selection import Selection
from neuronpar.models import Model
from neuronpar.plan import Tensor

_NAMES = ("transformers", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4")


@dataclass(frozen=True)
class DCP(InMemoryNames):
    """A torch.distributed.checkpoint, as FSDP trainers and torchtitan use. It loads at any world size.

    Fields:
        experts: Under transformers' names, "fused" as transformers 5 holds them, or "separate" as 4 does.
        names: Whose model it is for: "transformers", "torchtitan-0.2", "torchtitan-0.3" or "torchtitan-0.4".

    >>> report = npar.convert("examples/tiny-llama", "titan", to=npar.DCP(names="torchtitan-0.4"))
    >>> npar.verify("examples/tiny-llama", "titan").equal
    True
    """

    names: Literal["transformers", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4"] = option(
        "transformers", "whose model it is for", choices=_NAMES
    )

    name: ClassVar[str] = "dcp"
    owned: ClassVar[tuple[str, ...]] = (f"{folder.TRAINER}/", folder.INDEX, f"__*{folder.ENDING}")
    owned_within: ClassVar[str] = r"\.metadata|__\d+_\d+\.distcp"

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        if self.names == "transformers":
            return super().tensors(model, rank)
        from neuronpar.layouts.dcp import torchtitan

        return torchtitan.tensors(self, model, self.names)

    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        from neuronpar.layouts.dcp import write

        entries = self.entries(model, self.tensors(model, Rank()), entries_of)
        if self.names == "transformers":
            return write.for_transformers(model, entries)
        return write.for_torchtitan(model, entries, self.names)

    def training_output(self, contents: Contents) -> Output:
        from neuronpar.layouts.dcp import write

        entries = self.entries(contents.model, self.tensors(contents.model, Rank()), contents.entries)
        if self.names == "transformers":
            return write.trained_for_transformers(contents, entries, self.experts == "fused")
        return write.trained_for_torchtitan(contents, entries, self.names)

    @classmethod
    def training_parts(cls, root: str, iteration: int | None) -> list[str]:
        return files_matching(root, [f"{folder.OPTIMIZER}/"], cls.owned_within)

    @classmethod
    def locate(cls, path: str) -> list[Place]:
        return folder.locate(path)

    @classmethod
    def damaged(cls, place: Place) -> list[str]:
        from neuronpar.layouts.dcp import read

        return read.damaged(place.root)

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        from neuronpar.layouts import in_memory, wrappers
        from neuronpar.layouts.dcp import optimizer, read, torchtitan

        index = read.index_in(storage.parent(place.weights))
        tensors, left_out, files = read.weights(index, selection := Selection(hints), hints.described)
        if release := torchtitan.release_of(tensors):
            contents = torchtitan.contents(cls(names=release), release, tensors, place, hints)
        else:
            with_base = wrappers.holds_lora(tensors) and not wrappers.is_adapter_alone(tensors)
            trained = optimizer.trained(index, tensors) if with_base else None
            contents = in_memory.contents(cls, tensors, place, hints, trained=trained, selection=selection)
        return replace(contents, files=files, read_training=partial(optimizer.training, index)).said(
            left_out=left_out
        )
