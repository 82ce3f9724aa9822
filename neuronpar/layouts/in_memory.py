"""Layouts that store a transformers model under the names that it has in memory, as FSDP and ZeRO do."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from neuronpar import dtypes, storage
from neuronpar.errors import LayoutError
from neuronpar.layouts import named, names, sharded_adapter, wrappers
from neuronpar.layouts.base import Rank, option
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, OnDisk, Place
from neuronpar.layouts.optimizer import modules
from neuronpar.layouts.selection import Selection
from neuronpar.models import Model
from neuronpar.models.config import ADAPTER_CONFIG, CONFIG, DTYPE_KEYS, amended, with_vocab_size
from neuronpar.models.model import WRAPPER
from neuronpar.plan import Entry, Shape, Tensor
from neuronpar.plan.chunked import Stored

SHARDS = "they are the trainer's own shards, which `neuronpar consolidate` reads"
_FROZEN = "it was not trained; --merge-adapter folds the adapter into its base"
_TAKEN_AS_FROZEN = "it is taken to be frozen"
_MAY_BE_TRAINED = (
    "the shards have the base model too, and nothing in them shows whether any of it was trained. If so, the adapter "
    "lacks that training; `neuronpar consolidate SHARDS OUT --config BASE` makes the merged model with it"
)


@dataclass(frozen=True)
class InMemoryNames(OnDisk):
    """Its one rank stands for all data-parallel ones, whose number the files do not depend on."""

    experts: Literal["separate", "fused"] = option(
        "fused", "as transformers 4 or 5 holds them", choices=("separate", "fused")
    )

    by_name: ClassVar[bool] = True
    holds_companions: ClassVar[bool] = False
    coexists: ClassVar[bool] = True

    def check(self, model: Model) -> None:
        if model.is_adapter:
            raise LayoutError(
                f"an adapter is not written as {self.name}; fold it into its base with --merge-adapter, or have "
                "PEFT load it from --to hf"
            )

    def ranks(self, model: Model) -> list[Rank]:
        return [Rank()]

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        return self.stored(model, tied_head=True)

    def stored(self, model: Model, tied_head: bool = False) -> list[Tensor]:
        return modules.tensors(model, self.experts == "fused", tied_head)

    def entries(self, model: Model, tensors: Iterable[Tensor], entries_of: EntriesOf) -> list[Entry]:
        self.check(model)
        entries = [entry for tensor in tensors for entry in entries_of(tensor)]
        self.require_distinct(entry.name for entry in entries)
        return entries

    def spelled(self, model: Model, stored: Mapping[str, Shape]) -> Model:
        return names.spelled(model, stored)

    def __str__(self) -> str:
        return super().__str__().removesuffix(" ()")


def on_renaming(model: Model) -> tuple[list[str], list[str]]:
    """A note if the names in memory are not known, or a warning if they are likely to be others."""
    advice = "convert a torch.save of its state_dict() instead"
    stored = (model.spelling.body, *model.extras)
    if any(name.startswith(WRAPPER + "model.") for name in stored) or (
        model.has_table and model.multimodal and model.spelling.body != model.body + WRAPPER
    ):
        return [], [
            "transformers renames the tensors of most multimodal models as it loads them, and these keep the "
            f"source's names. If the trainer misses some, {advice}"
        ]
    note = (
        f"the model has no table, so its names in memory may be others. If the trainer misses some, {advice}"
    )
    return [] if model.has_table else [note], []


def place_in(root: str, weights: str, remark: str = SHARDS) -> Place:
    """It is an adapter's if PEFT saved one beside it. Otherwise the tensors will tell."""
    present = storage.listdir(root)
    saved = ADAPTER_CONFIG in present and any(name.startswith("adapter_model.") for name in present)
    return Place(root, weights, "default" if saved else None, remark=remark)


def contents(
    layout: type[InMemoryNames],
    tensors: Mapping[str, Stored],
    place: Place,
    hints: Hints,
    *,
    lora: Mapping[str, Any] | None = None,
    trained: Collection[str] | None = None,
    selection: Selection | None = None,
) -> Contents:
    """The model or adapter, as its library would save it.

    `lora` is an adapter's config that the trainer recorded. `trained` are the optimizer's tensors, if it says.
    """
    left_out, warnings = {}, []
    # Otherwise PEFT's own file says what the adapter is, or the caller has a config to read the base with.
    alone = not (place.adapter or hints.config or hints.wrapper)
    if not place.adapter and sharded_adapter.is_one(tensors, place, hints):
        config = lora or sharded_adapter.config_in(place.root, hints.wrapper)
        place, hints = place._replace(adapter="default"), hints._replace(config=config)
    if place.adapter:
        own = sharded_adapter.among(tensors, trained, place, hints.config)
        if len(own) < len(tensors):
            left_out["the base model"] = _TAKEN_AS_FROZEN if trained is None else _FROZEN
            warnings = [_MAY_BE_TRAINED] if alone and trained is None else []
        tensors = own
    known = named.identified(tensors, place, hints, lora=lora, selection=selection)
    known = sharded_adapter.with_frozen_parts(known, place.root) if place.adapter else _with_its_rows(known)
    separate = (
        known.model.family.fused_experts and known.model.experts and not known.model.spelling.fused_experts
    )
    found = named.bound(known, layout("separate" if separate else "fused"), selection)
    model = found.model.having(spelling=found.model.spelling._replace(fused_experts=False))
    return truly_typed(replace(found, model=model)).said(
        left_out=left_out, notes=_on_config(model, place), warnings=warnings
    )


def _on_config(model: Model, place: Place) -> list[str]:
    if not model.config and wrappers.holds_lora(model.shapes):
        return [
            f"{place.root} has no config, so its LoRA factors stay unmerged among the weights, in a form that "
            f"from_pretrained cannot load. Put the run's {ADAPTER_CONFIG} there to get the adapter, and give its "
            "base as --config too to get the merged model"
        ]
    if not model.config:
        return [
            f"{place.root} has no {CONFIG}, so the tensors keep the trainer's names, which from_pretrained may "
            "not know; give the model's config with --config"
        ]
    own = any(storage.exists(storage.join(folder, CONFIG)) for folder in (place.root, *place.beside))
    note = (
        "the model has no table, so the config is copied unchecked. It must have the class, the labels and the "
        "vocab_size of the model as it was trained"
    )
    return [] if own or model.has_table or model.is_adapter else [note]


def _with_its_rows(known: named.Identified) -> named.Identified:
    """Shards often come with their base's config, from before tokens were added."""
    model = known.model
    stored = known.tensors.get(next(names.tensors(model)).name) if model.has_table else None
    if not stored or stored.shape[1:] != model.embedding.shape[1:] or stored.shape[0] <= model.vocab:
        return known
    rows = stored.shape[0]
    warning = (
        f"the embedding has {rows} rows and the config {model.vocab}, so vocab_size is set to {rows}. If tokens were "
        "added for training, use the tokenizer that has them"
    )
    resized = model.rebuilt(with_vocab_size(model.config, rows))
    return known._replace(model=resized, warnings=[*known.warnings, warning])


def truly_typed(found: Contents) -> Contents:
    """A run's config states the type that it computed in, to which transformers would round the masters."""
    config = found.model.config
    stated = {key: "float32" for key in DTYPE_KEYS if config.get(key)}
    if {dtype for dtype in found.weights.dtypes.values() if dtype.castable} != {dtypes.FLOAT32}:
        return found
    return replace(found, model=found.model.having(config=amended(config, **stated)))
