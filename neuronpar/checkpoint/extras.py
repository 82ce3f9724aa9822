"""Tensors outside a model's table: carried whole by a known rule, dropped on request, or refused."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts.binder import layer_count, layer_of
from neuronpar.layouts.contents import Contents, without
from neuronpar.models import Model, quantization
from neuronpar.models.config import amended
from neuronpar.plan import Held

_PREDICTION_LAYERS = "num_nextn_predict_layers"
_TASK_HEADS = ("score.", "classifier.", "qa_outputs.", "v_head.")
_LANGUAGE_MODEL = re.compile(r"(^|\.)language_model\.")


def added(contents: Contents, held: Sequence[Held]) -> Contents:
    """With whole tensors as extras, unless it has its own of those names."""
    if not held:
        return contents
    own = contents.model.extras
    extras = {**{one.name: one.view.shape for one in held}, **own}
    new = [one for one in held if one.name not in own]
    return replace(contents, model=contents.model.having(extras=extras), held=[*contents.held, *new])


def taken_from(contents: Contents, original: Contents) -> Contents:
    """With the extras that it lacks, and the spelling, of the model that it was made from."""
    theirs = original.model
    contents.model.require_table("--extras-from")
    theirs.require_table("--extras-from", original.root)
    model = contents.model.having(spelling=theirs.spelling)
    if count := theirs.settings[_PREDICTION_LAYERS]:
        model = model.rebuilt(amended(model.config, **{_PREDICTION_LAYERS: count}))
    contents = added(
        replace(contents, model=model), [one for one in original.held if one.name in theirs.extras]
    )
    return contents.said(
        notes=[f"{len(theirs.extras)} tensors outside the language model are taken from {original.root}"]
    )


def dropped(contents: Contents, names: Collection[str], reason: str) -> Contents:
    if not names:
        return contents
    model = contents.model.having(
        extras={n: shape for n, shape in contents.model.extras.items() if n not in names}
    )
    contents = replace(contents, model=model, held=without(contents.held, names))
    return contents.said(left_out=dict.fromkeys(sorted(names), reason))


def settled(contents: Contents, drop: Collection[str]) -> Contents:
    """Without the extras that match a pattern in `drop`. A table must allow those that stay."""
    unwanted = {name for name in contents.model.extras if any(fnmatchcase(name, pattern) for pattern in drop)}
    contents = dropped(contents, unwanted, "dropped on request")
    if not contents.model.shapes:
        raise CheckpointError(f"--drop leaves nothing of {contents.root}")
    if contents.model.has_table:
        _require_known(contents)
        contents = _without_lost_layers(contents, unwanted)
    return _with_scales(contents)


def _is_prediction_layer(name: str, model: Model) -> bool:
    """Whether a tensor belongs to multi-token prediction, stored as `mtp.*` or as layers past the last."""
    count = model.settings[_PREDICTION_LAYERS]
    layer = layer_of(name)
    past_the_last = layer is not None and type(count) is int and 0 <= layer - model.layers < count
    return past_the_last or name.startswith(("mtp.", "model.mtp."))


def _is_known(name: str, model: Model) -> bool:
    if name.startswith(_TASK_HEADS) or _is_prediction_layer(name, model):
        return True
    # A tower or projector: beside the language model, not inside it.
    inside = _LANGUAGE_MODEL.search(name) or name.startswith((model.spelling.body + "layers.", "lm_head."))
    return model.multimodal and not inside


def _require_known(contents: Contents) -> None:
    model = contents.model
    if unknown := [name for name in model.extras if not _is_known(name, model)]:
        layers = layer_count([*unknown, *model.params], model)
        pattern = plain(unknown[0]) if len(unknown) == 1 else "PATTERN"
        advice = (
            f". If the model works without them, leave them out with --drop '{pattern}' (drop= in Python)"
        )
        raise CheckpointError(
            f"the checkpoint has tensors that a {model.model_type} model with "
            f"{model.settings.explain('num_hidden_layers')} does not: {listing(unknown, 20)}{layers}. Check the "
            f"config{'' if layers else advice}"
        )
    for one in contents.held:
        if model.extras.get(one.name, one.view.shape) != one.view.shape:
            raise CheckpointError(
                f"the ranks' copies of {plain(one.name)} differ in shape; leave it out with --drop"
            )


def _without_lost_layers(contents: Contents, unwanted: Collection[str]) -> Contents:
    """Corrects a config that promises prediction layers which were dropped, or which a trainer never had."""
    model = contents.model
    if not model.settings[_PREDICTION_LAYERS] or any(
        _is_prediction_layer(name, model) for name in model.extras
    ):
        return contents
    if contents.layout.by_name and not any(_is_prediction_layer(name, model) for name in unwanted):
        return contents
    note = (
        f"there are no multi-token prediction layers, so {_PREDICTION_LAYERS} is set to 0; "
        "--extras-from ORIGINAL restores them"
    )
    return replace(contents, model=model.rebuilt(amended(model.config, **{_PREDICTION_LAYERS: 0}))).said(
        notes=[note]
    )


def _with_scales(contents: Contents) -> Contents:
    """Joins each FP8 extra to its scales, which are another extra."""
    model = contents.model
    try:
        scales = quantization.scales_of(model.config)
    except quantization.Packed:  # with no table, such tensors are still copied
        return contents
    if scales is None:
        return contents
    views = {one.name: one.view for one in contents.held if one.name in model.extras}
    held = []
    for one in contents.held:
        factors = views.get(quantization.scale_name(one.name))
        if one.name in views and quantization.is_fp8(one.view.dtype) and (factors or model.has_table):
            one = one._replace(view=quantization.scaled(one.name, one.view, factors, scales.block))
        held.append(one)
    return replace(contents, held=held)
