"""From a path to its contents."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.checkpoint import extras, manifest
from neuronpar.checkpoint.find import PathLike, find
from neuronpar.errors import CheckpointError, NoConfig, require_choice
from neuronpar.formats import jsonfile
from neuronpar.formats.bulk import no_collection
from neuronpar.formats.tokenizers import token_count
from neuronpar.layouts import LAYOUTS
from neuronpar.layouts.contents import Contents, Policy
from neuronpar.layouts.disk import Hints, Place
from neuronpar.models import Model, quantization
from neuronpar.models.config import ADAPTER_CONFIG, CONFIG, ConfigLike, family_of, load_config, text_part
from neuronpar.models.table import NO_TABLE
from neuronpar.plan import held_whole
from neuronpar.storage import side_files


def open_model(source: PathLike, config: ConfigLike | None = None, **options: Any) -> Contents:
    """`open_contents`, for jobs that need a whole model."""
    contents = open_contents(source, config, **options)
    if contents.model.is_adapter:
        raise CheckpointError(
            f"{contents.root} is a LoRA adapter, not a model; merge it first with convert's --merge-adapter"
        )
    return contents


def open_contents(
    source: PathLike,
    config: ConfigLike | None = None,
    *,
    fallback_config: ConfigLike | None = None,
    drop: Collection[str] = (),
    extras_from: PathLike | None = None,
    replicas: Policy = None,
    **source_options: Any,
) -> Contents:
    """`config` replaces the checkpoint's own, or is an adapter's base's. `fallback_config` serves if it has none."""
    require_choice("replicas", replicas, (None, "first", "strict"))
    told = _told(source_options)
    layout, place, notes = find(source)
    if place.adapter:
        values, folders = _adapter_config(place.root, fallback_config), [place.root]
    else:
        values, folders = _config(place, config, fallback_config, notes)
    if family_of(values)[0] is not NO_TABLE:
        quantization.scales_of(
            values
        )  # refuses packed formats by name, before their shapes can confuse a reader
    recorded, kept_aside = ({}, {}) if layout.by_name else manifest.read(place.root)
    vocab_size = _vocab_size(None if config is None else values, fallback_config)
    beside = side_files.find(folders)
    with no_collection():
        contents = layout.read(place, Hints(values, recorded, told, vocab_size, lambda: token_count(beside)))
    model = (
        contents.model.having(base=config) if place.adapter else manifest.spelled(contents.model, recorded)
    )
    contents = replace(contents, model=model, root=place.root, told=told, replicas=replicas)
    contents = extras.added(contents, [held_whole(*one) for one in kept_aside.items()])
    if extras_from is not None:
        contents = extras.taken_from(contents, open_model(extras_from))
    contents = extras.settled(contents, [drop] if isinstance(drop, str) else drop)
    files = dict.fromkeys(held.view.store.name for held in (*contents.held, *contents.head_copies))
    return replace(
        contents,
        files=list(files),
        side_files=beside,
        notes=[*notes, *contents.notes],
        warnings=[*contents.warnings, *_retyped(values, model)],
    )


def _told(source_options: Mapping[str, Any]) -> dict[str, Any]:
    told = {
        name.removeprefix("source_"): value for name, value in source_options.items() if value is not None
    }
    known = {name: option for layout in LAYOUTS.values() for name, option in layout.source_options.items()}
    for name, value in told.items():
        known[name].check(f"the source's {name}", value)
    return told


def _config(
    place: Place, config: ConfigLike | None, fallback: ConfigLike | None, notes: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """The model's config, which may be empty, and the folders that have its side files."""
    folders = [*place.beside, place.root]
    own = next(filter(storage.exists, (storage.join(folder, CONFIG) for folder in folders)), None)
    if place.bare and not own:  # a lone file may lie among anything
        folders = []
    if config is None and own:
        return jsonfile.read(own), folders
    if (given := fallback if config is None else config) is not None:
        values, folder = load_config(given)
        return values, [*folders, folder] if folder else folders
    if (run := side_files.run_of(place.root)) and storage.exists(storage.join(run, CONFIG)):
        notes.append(f"the {CONFIG} is taken from {run}")
        return load_config(run).values, [*place.beside, place.root]
    return {}, folders


def _adapter_config(root: str, fallback: object) -> dict[str, Any]:
    """`fallback` serves if the folder has none, as after upstream's consolidation, and it is an adapter's."""
    path = storage.join(root, ADAPTER_CONFIG)
    if storage.exists(path):
        return jsonfile.read(path)
    if isinstance(fallback, dict) and "peft_type" in fallback:
        return fallback
    raise NoConfig(f"{path} is missing; copy it from the folder in which the trainer saved the adapter")


def _vocab_size(values: Mapping[str, Any] | None, fallback: ConfigLike | None) -> object:
    """According to the config that the caller gave, or else to that of a model that it has in memory."""
    if values is None and fallback is not None and not isinstance(fallback, (str, os.PathLike)):
        values = load_config(fallback).values
    return None if values is None else text_part(values).get("vocab_size")


def _retyped(stated: Mapping[str, Any], model: Model) -> list[str]:
    if not stated or stated.get("model_type") == model.config.get("model_type"):
        return []
    return [
        f"the config has model_type {stated['model_type']}, but the architecture and settings of "
        f"{model.config['model_type']}. It is read as that, and a config.json that is written says so; from the "
        "old one, transformers would load another model"
    ]
