"""Tensors outside a model's table: carried whole by a known rule, dropped on request, or refused."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from neuronpar.errors import CheckpointError, counted, listing, plain, quoted
from neuronpar.layouts import diagnosis
from neuronpar.layouts.binder import layer_count, layer_of
from neuronpar.layouts.contents import Contents, without
from neuronpar.models import Model, quantization
from neuronpar.models.config import PREDICTION_LAYERS, amended
from neuronpar.plan import Held, Shape

_TASK_HEADS = (
    "score.",
    "classifier.",
    "pre_classifier.",
    "classification_head.",
    "qa_outputs.",
    "v_head.",
    "value_head.",
    "reward_head.",
)
_LANGUAGE_MODEL = re.compile(r"(^|\.)language_model\.")


def added(contents: Contents, shapes: Mapping[str, Shape], held: Sequence[Held]) -> Contents:
    """With more extras, unless it has its own of those names."""
    if not held:
        return contents
    own = contents.model.extras
    extras = {**shapes, **own}
    new = [one for one in held if one.pieces[0].name not in own]
    return replace(contents, model=contents.model.having(extras=extras), held=[*contents.held, *new])


def taken_from(contents: Contents, original: Contents) -> Contents:
    """With the extras that it lacks, and the spelling, of the model that it was made from."""
    theirs = original.model
    contents.model.require_table("--extras-from")
    theirs.require_table("--extras-from", original.root)
    model = contents.model.having(spelling=theirs.spelling)
    if theirs.multimodal and not model.multimodal:
        model = model.rebuilt(
            {**theirs.config, "text_config": model.config, "tie_word_embeddings": model.tied}
        )
    if count := theirs.settings[PREDICTION_LAYERS]:
        model = model.rebuilt(amended(model.config, **{PREDICTION_LAYERS: count}))
    held = [one for one in original.held if one.pieces[0].name in theirs.extras]
    count = len(theirs.extras.keys() - model.extras.keys())
    contents = added(replace(contents, model=model), theirs.extras, held)
    return contents.said(
        notes=[f"{original.root} supplies {counted(count, 'tensor')} outside the language model"]
    )


def dropped(contents: Contents, names: Collection[str], reason: str) -> Contents:
    if not names:
        return contents
    model = contents.model.having(
        extras={n: shape for n, shape in contents.model.extras.items() if n not in names}
    )
    contents = replace(contents, model=model, held=without(contents.held, names))
    return contents.said(left_out=dict.fromkeys(sorted(names), reason))


def settled(contents: Contents, drop: Collection[str], carried: Collection[str]) -> Contents:
    """Without the extras that match a pattern in `drop`. A table must allow those that stay.

    `carried` are those that did not come from the layout's own files.
    """
    model = contents.model
    unwanted = {name for name in model.extras if any(fnmatchcase(name, pattern) for pattern in drop)}
    _require_no_scales(contents, unwanted)
    contents = dropped(contents, unwanted, "dropped on request")
    if not contents.model.shapes:
        raise CheckpointError(f"--drop leaves nothing of {contents.root}")
    if model.has_table:
        contents = _known(contents, carried).said(warnings=_losses(contents.model, unwanted))
    return _with_scales(contents)


def is_head(name: str) -> bool:
    return name.startswith(_TASK_HEADS)


def is_prediction_layer(name: str, model: Model) -> bool:
    """Whether a tensor belongs to multi-token prediction, stored as `mtp.*` or as layers past the last."""
    count = model.settings[PREDICTION_LAYERS]
    layer = layer_of(name)
    past_the_last = layer is not None and type(count) is int and 0 <= layer - model.layers < count
    return past_the_last or name.startswith(("mtp.", "model.mtp.", "model.mtp_"))


def is_aside(name: str, model: Model) -> bool:
    """Whether a tensor goes with the language model, whose own forward pass does not use it."""
    return is_head(name) or is_prediction_layer(name, model) or _is_unused(name, model)


def _is_unused(name: str, model: Model) -> bool:
    layer = layer_of(name) if name.endswith(model.family.unused) else None
    return layer is not None and layer < model.layers and name.startswith(model.spelling.body + "layers.")


def _is_inside(name: str, model: Model) -> bool:
    """Whether a tensor lies within the language model, where it would take part in the forward pass."""
    if is_aside(name, model):
        return False
    tops = {row.name.removeprefix(model.body).partition(".")[0] + "." for row in model.family.rows}
    body = (model.spelling.body,) if model.spelling.body and not model.multimodal else ()
    own = (*body, *tops, *(model.spelling.body + top for top in tops))
    return bool(_LANGUAGE_MODEL.search(name)) or name.startswith(own)


def _require_no_scales(contents: Contents, unwanted: Collection[str]) -> None:
    """What lies beside a quantized weight gives it its values."""
    if not unwanted:
        return
    types = contents.dtypes
    modules = {
        name.rpartition(".")[0]
        for name in types
        if name not in unwanted and quantization.is_quantized(name, types[name])
    }
    if needed := sorted(name for name in unwanted if name.rpartition(".")[0] in modules):
        raise CheckpointError(
            f"--drop would take {listing(needed, 4)} from quantized weights, which mean nothing without them"
        )


def _losses(model: Model, unwanted: Collection[str]) -> list[str]:
    """Warnings of what the model may not be the same without."""
    warnings = []
    if inside := sorted(name for name in unwanted if _is_inside(name, model)):
        warnings.append(
            f"without {listing(inside, 4)}, the model computes something else if it was trained with them"
        )

    def of_tower(names: Collection[str]) -> list[str]:
        return sorted(name for name in names if not (_is_inside(name, model) or is_aside(name, model)))

    if model.multimodal and (lost := of_tower(unwanted)) and (kept := of_tower(model.extras)):
        warnings.append(
            f"the config still calls for {listing(lost, 2)}, since {listing(kept, 2)} stay. Drop those too for a "
            "language model that loads by itself"
        )
    return warnings


def _known(contents: Contents, carried: Collection[str]) -> Contents:
    """Refuses the extras that lie within the language model, and speaks of those beside it that are not known."""
    model = contents.model
    for one in contents.held:
        if one.pieces[0].name == one.name and model.extras.get(one.name, one.view.shape) != one.view.shape:
            raise CheckpointError(
                f"the ranks' copies of {plain(one.name)} differ in shape; leave it out with --drop"
            )
    others = [name for name in model.extras if not is_aside(name, model)]
    # A sharded layout has its own names for what is inside, and may have cut the rest.
    whole = others if contents.layout.by_name else carried
    if unknown := [n for n in others if _is_inside(n, model) or not (model.multimodal or n in whole)]:
        diagnosis.refuse_what_is_known(
            {name: one.view for one in contents.held if (name := one.pieces[0].name) in unknown}
        )
        raise CheckpointError(
            f"the checkpoint has tensors that a {model.model_type} model with "
            f"{model.settings.explain('num_hidden_layers')} does not{_advice(contents, unknown)}"
        )
    if others and not model.multimodal:
        warning = f"what lies beside the {model.model_type} model, like a head, is carried as it is: {listing(others)}"
        return contents.said(warnings=[warning])
    return contents


def _advice(contents: Contents, unknown: Sequence[str]) -> str:
    """With their names."""
    model, names = contents.model, listing(unknown, 20)
    types = {name: dtype for name, dtype in contents.dtypes.items() if name in model.params}
    if quantization.any_quantized(types) and not quantization.block_scales(model.config):
        return f": {names}. Its weights are quantized and need these; give the config with its quantization_config"
    if layers := layer_count([*unknown, *model.params], model):
        return f"{layers}. Check the config, which leaves out {names}"
    if change := diagnosis.config_that_fits(model, unknown):
        return (
            f": {names}. A config with {change} has such tensors; give the one that belongs to these weights with "
            "--config"
        )
    pattern = quoted(glob.escape(unknown[0])) if len(unknown) == 1 else "PATTERN"
    return (
        f": {names}. If the forward pass uses them, this is another architecture and needs a model_type of its own. "
        f"If it does not, leave them out with --drop {pattern} (drop= in Python)"
    )


def _with_scales(contents: Contents) -> Contents:
    """Joins each FP8 extra to its scales, which are another extra."""
    model = contents.model
    scales = quantization.block_scales(model.config)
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
