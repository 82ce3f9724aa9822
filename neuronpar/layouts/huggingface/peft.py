"""An adapter as PEFT saves it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError
from neuronpar.formats import jsonfile
from neuronpar.layouts.base import NO_DRIFT, Drift, Layout, Output, Place
from neuronpar.layouts.binder import NoConfig
from neuronpar.layouts.huggingface import HuggingFace, files
from neuronpar.plan import Entry, Held, Shape, whole

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
FILES = {"safetensors": "adapter_model.safetensors", "pytorch": "adapter_model.bin"}


class Adapter(NamedTuple):
    config: dict[str, Any]
    layout: Layout
    shapes: dict[str, Shape]
    held: list[Held]
    left_out: dict[str, str]
    drift: Drift = NO_DRIFT


def read_config(root: str, fallback: object = None) -> dict[str, Any]:
    """`fallback` serves if the folder has no config, as after upstream's consolidation, and it is an adapter's."""
    path = storage.join(root, CONFIG)
    if storage.exists(path):
        config = jsonfile.read(path)
    elif isinstance(fallback, dict) and "peft_type" in fallback:
        config = fallback
    else:
        raise NoConfig(f"{path} is missing; copy it from the folder in which the trainer saved the adapter")
    if config.get("peft_type") != "LORA":
        raise CheckpointError(
            f"the adapter in {root} has peft_type {config.get('peft_type')!r}; only LORA is supported"
        )
    return config


class PeftFolder:
    name = "PEFT adapter"

    @staticmethod
    def locate(path: str) -> Place | None:
        for name in FILES.values():
            file = path if storage.basename(path) == name else storage.join(path, name)
            if storage.exists(file):
                return Place(storage.parent(file), file)
        return None

    @staticmethod
    def read(place: Place, fallback_config: object = None) -> Adapter:
        weights = files.read(place.weights)
        shapes = {name: view.shape for name, view in weights.views.items()}
        held = [Held(name, view, whole(name, view.shape).pieces) for name, view in weights.views.items()]
        layout = HuggingFace("safetensors" if weights.format == "safetensors" else "pytorch")
        return Adapter(read_config(place.root, fallback_config), layout, shapes, held, {})


def output(layout: HuggingFace, entries: Sequence[Entry]) -> Output:
    """Always one file, since PEFT reads no index."""
    frames, name = files.frames(entries, layout.format, FILES[layout.format], limit=1 << 62)
    return Output(frames, [name])
