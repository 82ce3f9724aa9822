"""A LoRA adapter among a trainer's shards, with or without its base."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError, NoAdapterConfig, if_usable, listing, plain
from neuronpar.formats import jsonfile
from neuronpar.formats.state_dicts import read_weights
from neuronpar.layouts import named, wrappers
from neuronpar.layouts.disk import Hints, Place
from neuronpar.models.config import ADAPTER_CONFIG
from neuronpar.plan import View
from neuronpar.plan.chunked import Stored


def is_one(tensors: Collection[str], place: Place, hints: Hints) -> bool:
    """Factors among their weights are folded in, unless they are wanted apart or only they have a config."""
    if wrappers.is_adapter_alone(tensors):
        return True
    if (hints.config and not hints.apart) or not wrappers.holds_lora(tensors):
        return False
    return bool(hints.wrapper) or storage.exists(storage.join(place.root, ADAPTER_CONFIG))


def config_in(root: str, fallback: Mapping[str, Any] | None) -> Mapping[str, Any]:
    path = storage.join(root, ADAPTER_CONFIG)
    if storage.exists(path):
        return jsonfile.read(path)
    if not fallback:
        raise NoAdapterConfig(
            f"{root} holds the LoRA factors of a PEFT model, and no {ADAPTER_CONFIG} to give their lora_alpha and say "
            "how they apply. Put the run's there, as LoraConfig.save_pretrained writes it"
        )
    return fallback


def saves_bias(name: str, config: Mapping[str, Any]) -> bool:
    """Whether PEFT saves this tensor of a wrapped model with an adapter of that config, as one of the base's biases."""
    ending = {"all": "bias", "lora_only": ".base_layer.bias"}.get(str(config.get("bias")), ())
    return name.endswith(ending) and ".original_module." not in name


def among(
    tensors: Mapping[str, Stored], trained: Collection[str] | None, place: Place, config: Mapping[str, Any]
) -> Mapping[str, Stored]:
    if (kind := str(config.get("peft_type", "LORA"))) != "LORA":
        raise CheckpointError(
            f"{place.weights} is from training a {plain(kind)} adapter, and only LoRA is read from shards. Use "
            "the adapter_model file that PEFT saves"
        )
    if not any(".lora_" in name for name in tensors):
        raise CheckpointError(
            f"{place.root} has an {ADAPTER_CONFIG}, but {place.weights} holds no LoRA factors, only "
            f"{listing(tensors, 3)}. Move that file away to read these as a model"
        )
    if trained is None:
        if wrappers.is_adapter_alone(tensors):
            return tensors
        trained = {name for name in tensors if saves_bias(name, config)}
    return {name: one for name, one in tensors.items() if wrappers.is_adapters(name) or name in trained}


def with_frozen_parts(known: named.Identified, root: str) -> named.Identified:
    """PEFT also saves a resized embedding and head, which shards lack, or have as the base's, if they were frozen."""
    theirs: Mapping[str, View] = {}
    with if_usable():  # a damaged file is a reason to read the shards
        for format in ("safetensors", "bin"):
            if storage.exists(path := storage.join(root, f"adapter_model.{format}")):
                theirs = read_weights(path, format)[0]
                break
    more = {name: view for name, view in theirs.items() if name not in known.tensors}
    frozen = {name: view for name, view in more.items() if 0 not in view.shape and ".lora_" not in name}
    notes = [f"what was not trained is taken from {path}: {listing(frozen)}"] if frozen else []
    lost = more.keys() - frozen.keys()
    warnings = [f"{path} also names {listing(sorted(lost))}, which the result lacks"] if lost else []
    return named.Identified(
        known.model, {**known.tensors, **frozen}, [*known.notes, *notes], [*known.warnings, *warnings]
    )
