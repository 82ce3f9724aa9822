"""Tensors outside a model's table: carried whole by a known rule, dropped on request, or refused."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts.binder import layer_count, layer_of
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.models import Model, fp8
from neuronpar.plan import Held, Scale, View, whole

PREDICTION_LAYERS = "num_nextn_predict_layers"
_TASK_HEADS = ("score.", "classifier.", "qa_outputs.", "v_head.")
_LANGUAGE_MODEL = re.compile(r"(^|\.)language_model\.")


def is_prediction_layer(name: str, model: Model) -> bool:
    """Whether a tensor belongs to multi-token prediction, stored as `mtp.*` or as layers past the last."""
    count = model.settings[PREDICTION_LAYERS]
    layer = layer_of(name)
    past_the_last = layer is not None and type(count) is int and 0 <= layer - model.layers < count
    return past_the_last or name.startswith(("mtp.", "model.mtp."))


def _is_known(name: str, model: Model, spelling: Spelling) -> bool:
    if name.startswith(_TASK_HEADS) or is_prediction_layer(name, model):
        return True
    # A tower or projector: beside the language model, not inside it.
    inside = _LANGUAGE_MODEL.search(name) or name.startswith((spelling.body + "layers.", "lm_head."))
    return model.multimodal and not inside


def sort(
    unclaimed: Mapping[str, Sequence[View]], model: Model, spelling: Spelling, drop: Collection[str]
) -> tuple[list[Held], dict[str, str]]:
    """The tensors to carry, and those left out with the reason."""
    dropped = {name for name in unclaimed if any(fnmatchcase(name, pattern) for pattern in drop)}
    kept = {name: views for name, views in unclaimed.items() if name not in dropped}
    if unknown := [name for name in kept if not _is_known(name, model, spelling)]:
        layers = layer_count([*unknown, *model.params], model)
        pattern = plain(unknown[0]) if len(unknown) == 1 else "PATTERN"
        raise CheckpointError(
            f"the checkpoint has tensors that a {model.family.model_type} model with "
            f"{model.settings.explain('num_hidden_layers')} does not: {listing(unknown, 20)}{layers}. Check the config"
            + f". If the model works without them, leave them out with --drop '{pattern}' (drop= in Python)"
            * (not layers)
        )
    held = []
    for name, views in kept.items():
        if len({view.shape for view in views}) > 1:
            raise CheckpointError(
                f"the ranks' copies of {plain(name)} differ in shape; leave it out with --drop"
            )
        held += [
            Held(name, _scaled(name, view, kept, model), whole(name, view.shape).pieces) for view in views
        ]
    return held, dict.fromkeys(sorted(dropped), "dropped on request")


def _scaled(name: str, view: View, others: Mapping[str, Sequence[View]], model: Model) -> View:
    block = fp8.block_of(model.config)
    if block is None or not view.dtype.name.startswith("float8"):
        return view
    factors = others.get(name + fp8.SUFFIX)
    if not factors or len(view.shape) != 2 or factors[0].shape != fp8.blocks(view.shape, block):
        raise CheckpointError(
            f"{plain(name)} is {view.dtype}, but {plain(name)}{fp8.SUFFIX} is missing or misshapen"
        )
    return view._replace(scale=Scale(factors[0], block))
