"""The Hugging Face layout: one rank that holds every tensor whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from neuronpar import storage
from neuronpar.errors import CheckpointError, LayoutError, listing
from neuronpar.layouts.base import EntriesOf, Hints, Layout, Opened, Output, Place, Rank, require_choice
from neuronpar.layouts.binder import Binder, require_config
from neuronpar.layouts.huggingface import files
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.models import Model, Role
from neuronpar.plan import Entry, Tensor
from neuronpar.units import parse_size


@dataclass(frozen=True)
class HuggingFace(Layout):
    """A folder that transformers loads.

    `experts` chooses between a tensor per expert ("separate") and a tensor for all of a layer's ("fused"),
    in families that have both forms. By default they stay as the source had them.
    """

    format: Literal["safetensors", "pytorch"] = "safetensors"
    max_file_size: int | str = "5GB"
    experts: Literal["separate", "fused"] | None = None

    name: ClassVar[str] = "hf"
    owned: ClassVar[tuple[str, ...]] = ("model*.safetensors*", "mtp*.safetensors", "pytorch_model*.bin*")
    holds_extras: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("format", self.format, tuple(files.SINGLE))
        require_choice("experts", self.experts, ("separate", "fused", None))
        parse_size(self.max_file_size)

    def check(self, model: Model) -> None:
        if self.experts and model.experts and not model.family.fused_experts:
            stored = "separate" if "{expert}" in model.row(Role.EXPERT_DOWN).name else "fused"
            if self.experts != stored:
                raise LayoutError(
                    f"transformers loads the experts of {model.family.model_type} only {stored}"
                )

    def ranks(self, model: Model) -> list[Rank]:
        return [Rank()]

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        return list(self.spelling(model, {}).tensors(model, tied_head=True))

    def spelling(self, model: Model, recorded: Mapping[str, Any]) -> Spelling:
        spelling = Spelling.recalled(model, recorded)
        return spelling._replace(fused_experts=self.experts == "fused") if self.experts else spelling

    def output(
        self, model: Model, typing: EntriesOf, extras: Sequence[Entry], recorded: Mapping[str, Any]
    ) -> Output:
        tensors = self.spelling(model, recorded).tensors(model, tied_head=False)
        entries = [*(entry for tensor in tensors for entry in typing(tensor)), *extras]
        frames, start = files.frames(
            entries, self.format, files.SINGLE[self.format], parse_size(self.max_file_size)
        )
        return Output(frames, [start])

    @classmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        return {}

    @classmethod
    def locate(cls, path: str) -> Place | None:
        if storage.is_dir(path):
            return Place(path, path) if files.choose(storage.listdir(path)) else None
        if path.endswith((".safetensors", ".bin", ".pt", ".pth", files.INDEX)) and not any(
            other in storage.basename(path) for other in ("adapter_model", "_rank_", "model_optim_rng")
        ):
            folder = storage.parent(path)
            # One part of an indexed set stands for the set.
            start = files.choose(storage.listdir(folder)) if "-of-" in storage.basename(path) else []
            return Place(folder, folder if start else path)
        return None

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Opened:
        weights = files.read(place.weights)
        config = require_config(hints.config, place.root)
        model = Model(config)
        spelling = Spelling.of(model, weights.views)
        if not model.causal and spelling.head + model.row(Role.HEAD).name in weights.views:
            model = Model(config, with_head=True)
        tensors = list(spelling.tensors(model, tied_head=True))
        needed = tensors
        if model.head is model.embedding:
            *needed, head = tensors
            if head.name in weights.views:
                # safetensors' own saver keeps one name of a shared tensor, and it may be the head's.
                weights.views.setdefault(needed[0].name, weights.views[head.name])
        if absent := [f"{t.name} in {weights.absent[t.name]}" for t in needed if t.name in weights.absent]:
            raise CheckpointError(
                f"the index in {place.root} places tensors in files that do not have them: {listing(absent)}. "
                "Download or save the checkpoint again"
            )
        layout = cls("safetensors" if weights.format == "safetensors" else "pytorch")
        binder = Binder(model, replace(layout, experts="fused") if spelling.fused_experts else layout)
        binder.bind(tensors, weights.views)
        opened = binder.finish()
        opened.left_out.update(weights.left_out)
        opened.warnings += weights.warnings
        if weights.absent:
            absent = [f"{name} in {file}" for name, file in weights.absent.items()]
            opened.warnings.append(
                f"the index names {listing(absent)}, which is not there; the model does not need it"
            )
        opened.recorded = spelling.record(model)
        return opened
