"""From a path to its contents."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeGuard

from neuronpar import storage
from neuronpar.checkpoint import extras, less_one, manifest, run_record, runs, steady
from neuronpar.checkpoint.find import PathLike, find, find_trained
from neuronpar.checkpoint.folding import Folding
from neuronpar.checkpoint.loadable import unquantized
from neuronpar.checkpoint.optimizer import joined
from neuronpar.checkpoint.optimizer import read as read_optimizer
from neuronpar.checkpoint.unread import with_unread
from neuronpar.errors import CheckpointError, if_usable, require_choice
from neuronpar.formats import jsonfile
from neuronpar.formats.tokenizers import token_count
from neuronpar.layouts import LAYOUTS
from neuronpar.layouts.contents import Contents, Policy, files_of
from neuronpar.layouts.disk import Hints, OnDisk, Place
from neuronpar.layouts.huggingface.files import is_stray
from neuronpar.layouts.selection import Misjudged
from neuronpar.layouts.sharded_adapter import config_in
from neuronpar.layouts.share import Share
from neuronpar.models import Model, quantization
from neuronpar.models.config import (
    CONFIG,
    ConfigLike,
    ConfigSource,
    load_config,
    settings_of,
    text_part,
)
from neuronpar.plan import held_whole, require_readable
from neuronpar.storage import hub, side_files

_HEADS = (
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)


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
    optimizer: bool | None = False,
    dequantize: bool = False,
    share: Callable[[Model], Share | None] | None = None,
    described: bool = False,
    wrapper: Mapping[str, Any] | None = None,
    apart: bool = False,
    **source_options: Any,
) -> Contents:
    """`config` replaces the checkpoint's own, or is an adapter's base's. `fallback_config` serves if it has none.

    With `optimizer` it has the optimizer's state too, and with None only the means to read that. `dequantize` is
    for a caller that will cast the weights, which it then gets under their plain names. With `share`, it
    may hold no more than that gives for its model. `described` is for a caller that will read no weight. `wrapper` is
    as in `Folding`. `apart` is as in `Hints`, and goes with `optimizer`, since a merged weight has no state.
    """
    require_choice("replicas", replicas, (None, "first", "strict"))
    told = _told(source_options)
    layout, place, notes = find_trained(source) if optimizer else find(source)
    before = steady.configs(place.root)
    place = place._replace(beside=(*place.beside, *runs.beside(place.root)))
    warnings: list[str]
    origins: list[str | None] = []
    if place.adapter:
        # Upstream's consolidation leaves an adapter with no config.
        given = fallback_config if _is_adapters(fallback_config) else wrapper
        values, folders, warnings = dict(config_in(place.root, given)), [place.root], []
    else:
        values, folders, warnings = _config(place, config, fallback_config, notes)
        if not values and (origin := _origin(layout, place)):
            notes.append(f"the {CONFIG} is taken from {origin.folder}, which the run names as its origin")
            values, origins = origin.values, [origin.folder]
    recorded, kept_aside = ({}, {}) if layout.by_name else manifest.read(place.root)
    vocab_size = _vocab_size(None if config is None else values, fallback_config)
    own = layout.own_names(place)
    beside = {
        name: path for name, path in _side_files(folders, place.root, warnings).items() if name not in own
    }
    for folder in filter(None, origins):  # a name in a checkpoint leads to no other files than these
        loaded = {
            name: path for name, path in side_files.in_folder(folder).items() if side_files.is_loaded(name)
        }
        beside = side_files.combined([beside, loaded])
    folding = Folding(place.root, wrapper)
    hints = Hints(
        values,
        recorded,
        told,
        vocab_size,
        lambda: token_count(beside),
        folding,
        dequantize,
        share,
        described,
        wrapper,
        apart or bool(optimizer) or _is_adapters(fallback_config),
    )
    contents = _read(layout, place, hints)
    model = contents.model
    # An adapter's optimizer goes by the order of its base.
    base = fallback_config if config is None and optimizer and not _is_adapters(fallback_config) else config
    model = model.having(base=base) if model.is_adapter else manifest.spelled(model, recorded)
    model = run_record.spelled(model, place.root) if layout.by_name else model
    contents = replace(
        contents, model=model, root=place.root, told=told, replicas=replicas, side_files=beside
    )
    shapes = {name: view.shape for name, view in kept_aside.items()}
    contents = _truly_quantized(
        extras.added(contents, shapes, [held_whole(*one) for one in kept_aside.items()])
    )
    if optimizer:
        contents = joined(contents, read_optimizer(contents, tensors=True))
    if optimizer is not None:  # which lets go of what the reader has parsed
        contents = replace(contents, read_training=None)
    if extras_from is not None:
        contents = extras.taken_from(contents, open_model(extras_from))
    carried = {*kept_aside, *contents.model.extras.keys() - model.extras.keys()}
    files = dict.fromkeys(
        (*contents.files, *files_of((*contents.held, *contents.head_copies)), *folding.files)
    )
    contents = extras.settled(contents, [drop] if isinstance(drop, str) else drop, carried)
    steady.require_steady(contents, before)
    for held in contents.held:
        require_readable(held.name, held.view)
    contents = replace(
        contents,
        files=list(files),
        notes=[*notes, *contents.notes],
        warnings=[*warnings, *contents.warnings, *_retyped(values, model)],
    )
    contents = less_one.plain(contents)
    if folding.adapter:
        contents = replace(contents, adapter=folding.adapter)
    elif folding.folded:
        contents = replace(contents, folded=folding.folded).said(
            notes=["LoRA factors among the weights are folded in"], warnings=folding.warnings
        )
    if place.root not in folders:
        return contents
    return with_unread(contents, [place.weights, *place.beside, *own])


def _is_adapters(config: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(config, dict) and "peft_type" in config


def _read(layout: type[OnDisk], place: Place, hints: Hints) -> Contents:
    try:
        try:
            return layout.read(place, hints)
        except Misjudged:
            return layout.read(place, hints._replace(share=None))
    except quantization.Straddled:
        return layout.read(place, hints._replace(share=None, whole_scales=True))


def _truly_quantized(contents: Contents) -> Contents:
    """The tensors decide whether the model is quantized, and a table needs to know how."""
    contents = unquantized(contents)
    if contents.model.has_table:
        quantization.scales_of(contents.model.config)  # which refuses a packed format by name
    return contents


def _side_files(folders: Sequence[str], root: str, warnings: list[str]) -> dict[str, str]:
    """Many scripts save the tokenizer once, beside the checkpoints. That goes before another model's."""
    groups = [side_files.in_folder(folder) for folder in folders]
    own = folders.index(root) + 1 if root in folders else 0
    for folder in runs.around(root) if own and not side_files.has_vocabulary(chain(*groups[:own])) else ():
        loaded = {
            name: path for name, path in side_files.in_folder(folder).items() if side_files.is_loaded(name)
        }
        groups.insert(own, loaded)
        own += 1
    found = side_files.combined(groups)
    warnings += side_files.passed_over(groups[:own], found)
    return found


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
) -> tuple[dict[str, Any], list[str], list[str]]:
    """The model's config, which may be empty; the folders that have its side files; and warnings."""

    def first_in(folders: Iterable[str]) -> str | None:
        return next(filter(storage.exists, (storage.join(folder, CONFIG) for folder in folders)), None)

    folders = [*place.beside, place.root]
    own = first_in(folders)
    if place.lone and not own:
        folders = []
    if config is None and own and place.bare and is_stray(place.weights):
        notes.append(f"{place.weights} is no part of the model beside it, so it is read with no {CONFIG}")
        return {}, [], []
    if config is None and own:
        return jsonfile.read(own), folders, []
    if (given := fallback if config is None else config) is not None:
        values, folder = load_config(given)
        return values, [*folders, folder] if folder else folders, _contradicted(own, values) if own else []
    if outer := first_in(runs.around(place.root)):
        notes.append(f"the {CONFIG} is taken from {storage.parent(outer)}")
        return jsonfile.read(outer), [*place.beside, place.root], []
    return {}, folders, []


def _origin(layout: type[OnDisk], place: Place) -> ConfigSource | None:
    """A relative path is looked for beside the run first, since it was relative to where the run was started."""
    if not (named := layout.origin(place)) or storage.is_remote(named):  # a checkpoint chooses no host
        return None
    nearby = storage.join(storage.parent(place.root), named)
    with if_usable():
        path = hub.resolve(nearby if storage.is_dir(nearby) else named, weights=False)
        return load_config(storage.join(path, CONFIG))
    return None


def _contradicted(own: str, given: Mapping[str, Any]) -> list[str]:
    """With other heads, tensors of the same shapes are cut elsewhere and compute something else."""
    with if_usable():  # a config is often given because the checkpoint's own is broken
        theirs, ours = (settings_of(config) for config in (jsonfile.read(own), given))
        if differing := [key for key in _HEADS if None is not theirs[key] != ours[key]]:
            return [
                f"the config that was given has {ours.explain(*differing)}, but {own} has "
                f"{theirs.explain(*differing)}. The given one is used; if the model was trained with its own, the "
                "result is wrong"
            ]
    return []


def _vocab_size(values: Mapping[str, Any] | None, fallback: ConfigLike | None) -> object:
    """According to the config that the caller gave, or else to that of a model that it has in memory."""
    if values is None and fallback is not None and not isinstance(fallback, (str, os.PathLike)):
        values = load_config(fallback).values
    return None if values is None else text_part(values).get("vocab_size")


def _retyped(stated: Mapping[str, Any], model: Model) -> list[str]:
    if not stated or model.is_adapter or stated.get("model_type") == model.config.get("model_type"):
        return []
    return [
        f"the config has model_type {stated['model_type']}, but the architecture and settings of "
        f"{model.config['model_type']}. With this config transformers would load another model, so it is read and "
        f"written as {model.config['model_type']}"
    ]
