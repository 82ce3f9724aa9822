"""The layout itself: its options, its tensors, and reading and writing them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from neuronpar import storage
from neuronpar.errors import LayoutError
from neuronpar.layouts import names
from neuronpar.layouts.base import Rank, option
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, OnDisk, Output, Place
from neuronpar.layouts.huggingface import files, folder, optimizer, read
from neuronpar.layouts.optimizer import trainer_files
from neuronpar.models import Model, Role
from neuronpar.plan import Shape, Tensor
from neuronpar.units import parse_size


@dataclass(frozen=True)
class HuggingFace(OnDisk):
    """A folder that transformers, diffusers or PEFT loads. Its name as a layout is "hf".

    Fields:
        format: "safetensors" or "pytorch".
        max_file_size: The size at which a new file begins, in bytes or as text.
        experts: A tensor for each expert ("separate") or one for all of a layer's ("fused"), in families that
            have both forms. By default they stay as the source had them.

    >>> report = npar.convert("examples/tiny-llama", "split", to=npar.HuggingFace(max_file_size="20kB"))
    >>> npar.inspect("split").file_count > 1
    True
    """

    format: Literal["safetensors", "pytorch"] = option(
        "safetensors", "the files", choices=tuple(folder.ENDINGS)
    )
    max_file_size: int | str = option("5GB", "the size at which a new file begins", metavar="SIZE")
    experts: Literal["separate", "fused"] | None = option(
        None, "a tensor per expert, or per layer (default: as the source)", choices=("separate", "fused")
    )

    name: ClassVar[str] = "hf"
    by_name: ClassVar[bool] = True
    trains_adapters: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_size(self.max_file_size)

    def check(self, model: Model) -> None:
        if self.experts and not model.is_adapter:
            model.require_table(f"--experts {self.experts}")
        if self.experts and model.experts and not model.family.fused_experts:
            stored = "separate" if "{expert}" in model.row(Role.EXPERT_DOWN).name else "fused"
            if self.experts != stored:
                raise LayoutError(f"transformers loads the experts of {model.model_type} only {stored}")

    def ranks(self, model: Model) -> list[Rank]:
        return [Rank()]

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        return self.stored(model, tied_head=True)

    def stored(self, model: Model, tied_head: bool = False) -> list[Tensor]:
        """The tensors in its files, where a tied head has no name."""
        if self.experts and (fused := self.experts == "fused") != model.spelling.fused_experts:
            endings = () if fused else model.spelling.endings  # the class has the table's own
            model = model.having(spelling=model.spelling._replace(fused_experts=fused, endings=endings))
        return names.stored(model, tied_head)

    def spelled(self, model: Model, stored: Mapping[str, Shape]) -> Model:
        return names.spelled(model, stored)

    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        self.check(model)
        entries = [entry for tensor in self.stored(model) for entry in entries_of(tensor)]
        self.require_distinct(entry.name for entry in entries)
        limit = 1 << 62 if model.is_adapter else parse_size(self.max_file_size)  # PEFT reads no index
        frames, start = files.frames(
            entries, folder.single(model.library, self.format), limit, model.metadata
        )
        return Output(frames, [start], holds_metadata=self.format == "safetensors")

    def training_output(self, contents: Contents) -> Output:
        return optimizer.output(lambda model: self.output(model, contents.entries), contents, self.experts)

    @classmethod
    def own_names(cls, place: Place) -> list[str]:
        return folder.with_index(storage.listdir(place.root)) if place.weights == place.root else []

    @classmethod
    def parts(cls, root: str, adapter: bool) -> list[str]:
        return folder.parts(root, adapter)

    @classmethod
    def training_parts(cls, root: str, iteration: int | None) -> list[str]:
        return [
            *(name for name in storage.listdir(root) if name in folder.OPTIMIZERS),
            *trainer_files.parts(root),
        ]

    @classmethod
    def locate(cls, path: str) -> list[Place]:
        return folder.locate(path)

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        contents = read.read(cls, place, hints)
        # A lone file may lie beside another model's optimizer.
        return (
            contents if place.bare and not hints.config else replace(contents, read_training=optimizer.read)
        )
