"""From a path to opened weights."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from neuronpar import storage
from neuronpar.checkpoint import extras, manifest
from neuronpar.checkpoint.adapter import AdapterWeights
from neuronpar.checkpoint.contents import Contents, files_of
from neuronpar.checkpoint.find import PathLike, find
from neuronpar.checkpoint.replicas import Policy, check_policy
from neuronpar.checkpoint.weights import Weights
from neuronpar.errors import CheckpointError
from neuronpar.formats import jsonfile
from neuronpar.formats.bulk import no_collection
from neuronpar.layouts import Layout
from neuronpar.layouts.base import Hints, require_choice
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.models import Model, fp8
from neuronpar.models.config import CONFIG, ConfigLike, amended, load_config, text_part
from neuronpar.plan import Held
from neuronpar.storage import side_files


def open_weights(source: PathLike, config: ConfigLike | None = None, **options: Any) -> Weights:
    """`open_contents`, for jobs that need a whole model."""
    contents = open_contents(source, config, **options)
    if not isinstance(contents, Weights):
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
    kv_order: str | None = None,
    replicas: Policy = None,
) -> Contents:
    """`config` replaces the checkpoint's own; `fallback_config` is used only if it has none."""
    require_choice("the source's kv_order", kv_order, (None, "tiled", "blocked", "mispaired"))
    check_policy(replicas)
    layout, place, notes = find(source)
    if not issubclass(layout, Layout):
        settings, found, shapes, held, left_out, drift = layout.read(place, fallback_config)
        return AdapterWeights(
            root=place.root,
            layout=found,
            held=held,
            extras=shapes,
            files=files_of(held),
            side_folders=[place.root],
            left_out=left_out,
            notes=notes,
            settings=settings,
            base_config=config,
            drift=drift,
            replicas=replicas,
        )
    own = storage.join(place.root, CONFIG)
    values, side_folders = None, [place.root]
    if config is None and storage.exists(own):
        values = jsonfile.read(own)
    elif (given := fallback_config if config is None else config) is not None:
        values, folder = load_config(given)
        side_folders += [folder] if folder else []
    elif (run := side_files.run_of(place.root)) and storage.exists(storage.join(run, CONFIG)):
        values = load_config(run).values
        notes.append(f"the {CONFIG} is taken from {run}")
    if values is not None:
        fp8.block_of(values)  # refuses packed formats by name, before their shapes can confuse a reader
    recorded, kept_aside = ({}, {}) if layout.holds_extras else manifest.read(place.root)
    vocab_size = _vocab_size(None if config is None else values, fallback_config)
    with no_collection():
        opened = layout.read(place, Hints(values, recorded, kv_order, vocab_size))
    model, spelling = opened.model, Spelling.recalled(opened.model, recorded | opened.recorded)
    if values and values.get("model_type") != model.config.get("model_type"):
        opened.warnings.append(
            f"the config has model_type {values['model_type']}, but the architecture and settings of "
            f"{model.config['model_type']}. It is read as that, and a config.json that is written says so; from the "
            "old one, transformers would load another model"
        )

    unclaimed = {name: [view] for name, view in kept_aside.items()} | opened.unclaimed
    if extras_from is not None:
        original = open_weights(extras_from)
        unclaimed = {
            held.name: [held.view] for held in original.held if held.name in original.extras
        } | unclaimed
        spelling = original.spelling
        if count := original.model.settings[extras.PREDICTION_LAYERS]:
            model = Model(amended(model.config, **{extras.PREDICTION_LAYERS: count}), model.causal)
        notes.append(
            f"{len(original.extras)} tensors outside the language model are taken from {original.root}"
        )
    carried, dropped = extras.sort(unclaimed, model, spelling, [drop] if isinstance(drop, str) else drop)
    if _lost_prediction_layers(model, layout, carried, dropped):
        model = Model(amended(model.config, **{extras.PREDICTION_LAYERS: 0}), model.causal)
        notes.append(
            f"there are no multi-token prediction layers, so {extras.PREDICTION_LAYERS} is set to 0; "
            "--extras-from ORIGINAL restores them"
        )
    return Weights(
        root=place.root,
        model=model,
        layout=opened.layout,
        held=[*opened.held, *carried],
        head_copies=opened.head_copies,
        extras={held.name: held.view.shape for held in carried},
        spelling=spelling,
        files=files_of([*opened.held, *opened.head_copies, *carried]),
        side_folders=side_folders,
        kv_order=kv_order,
        drift=opened.drift,
        replicas=replicas,
        left_out=opened.left_out | dropped,
        notes=[*notes, *opened.notes],
        warnings=opened.warnings,
    )


def _vocab_size(values: Mapping[str, Any] | None, fallback: ConfigLike | None) -> object:
    """According to the config that the caller gave, or else to that of a model that it has in memory."""
    if values is None and fallback is not None and not isinstance(fallback, (str, os.PathLike)):
        values = load_config(fallback).values
    return None if values is None else text_part(values).get("vocab_size")


def _lost_prediction_layers(
    model: Model, layout: type[Layout], carried: Sequence[Held], dropped: Collection[str]
) -> bool:
    """Whether the config promises layers that were dropped, or that a trainer never had."""
    if not model.settings[extras.PREDICTION_LAYERS] or any(
        extras.is_prediction_layer(held.name, model) for held in carried
    ):
        return False
    return not layout.holds_extras or any(extras.is_prediction_layer(name, model) for name in dropped)
