"""Making a config agree with the weights and the tokenizer that are written with it. The tensors decide."""

from __future__ import annotations

import re
from dataclasses import replace

from neuronpar.checkpoint import damage, special_tokens
from neuronpar.checkpoint.extras import is_aside, is_head, is_prediction_layer
from neuronpar.checkpoint.unread import adapter_passed_over
from neuronpar.errors import listing
from neuronpar.formats.tokenizers import token_count
from neuronpar.layouts.contents import Contents
from neuronpar.models import quantization
from neuronpar.models.config import PREDICTION_LAYERS, WEIGHTS_KEY, amended, has_null_towers, text_part

_TASK = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering)$")
_SHARED = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "quantization_config")


def loadable(contents: Contents) -> Contents:
    """What it has to say is in the notes and warnings of the result, and nothing else is."""
    contents = unquantized(replace(contents, notes=(), warnings=adapter_passed_over(contents)))
    if broken := damage.in_side_files(contents):
        warning = f"these files are cut short or are no JSON, and are copied as they are: {listing(broken)}"
        contents = contents.said(warnings=[warning])
    if WEIGHTS_KEY in (config := contents.model.config):
        contents = replace(
            contents, model=contents.model.having(config=amended(config, **{WEIGHTS_KEY: None}))
        )
    if contents.model.has_table:
        for step in (_without_lost_layers, _without_lost_tower, _without_lost_head, _with_rows_for_tokens):
            contents = step(contents)
    return special_tokens.aligned(contents)


def unquantized(contents: Contents) -> Contents:
    """Without a quantization_config if all weights are plain, as after training or merging in a wider type."""
    model = contents.model
    if (
        contents.cast_to
        or contents.share
        or not quantization.stated(model.config)
        or quantization.any_quantized(contents.dtypes)
    ):
        return contents
    warning = (
        "the config has a quantization_config, but no weight is quantized. It is removed, since a loader would look "
        "for scales or packed weights"
    )
    config = amended(model.config, quantization_config=None)
    return replace(contents, model=model.having(config=config)).said(warnings=[warning])


def _without_lost_layers(contents: Contents) -> Contents:
    model = contents.model
    if not model.settings[PREDICTION_LAYERS] or any(
        is_prediction_layer(name, model) for name in model.extras
    ):
        return contents
    note = (
        f"there are no multi-token prediction layers, so {PREDICTION_LAYERS} is set to 0; --extras-from ORIGINAL "
        "restores them"
    )
    config = amended(model.config, **{PREDICTION_LAYERS: 0})
    return replace(contents, model=model.having(config=config)).said(notes=[note])


def _without_lost_tower(contents: Contents) -> Contents:
    model = contents.model
    if not model.multimodal or not all(is_aside(name, model) for name in model.extras):
        return contents
    if has_null_towers(model.config):
        return contents
    lost = f"the config describes {model.config.get('model_type')}, but only its language model is here"
    advice = "--extras-from ORIGINAL brings the rest back"
    if model.family.architecture.endswith("ForConditionalGeneration"):
        return contents.said(warnings=[f"{lost}, for which transformers has no class. {advice}"])
    config = {
        **{key: value for key, value in text_part(model.config).items() if key != "vision_config"},
        **{key: model.config[key] for key in _SHARED if model.config.get(key) is not None},
        "model_type": model.model_type,
        "architectures": [model.family.architecture],
        "tie_word_embeddings": model.tied,
    }
    warning = f"{lost}, so this is written as {model.model_type}. {advice}"
    alone = model.rebuilt(config).having(spelling=model.spelling._replace(body=model.body, head=""))
    return replace(contents, model=alone).said(warnings=[warning])


def _without_lost_head(contents: Contents) -> Contents:
    model = contents.model
    stated = str((model.config.get("architectures") or [""])[0])
    if not _TASK.search(stated) or any(map(is_head, model.extras)):
        return contents
    name = model.family.architecture if model.causal else _TASK.sub("Model", stated)
    warning = f"the head of {stated} is not among the tensors, so the config says {name}"
    config = {**model.config, "architectures": [name]}
    return replace(contents, model=model.having(config=config)).said(warnings=[warning])


def _with_rows_for_tokens(contents: Contents) -> Contents:
    model = contents.model
    tokens = token_count({name: path for name, path in contents.side_files.items() if isinstance(path, str)})
    # Gemma 3's text-only models share a tokenizer with those that have a row for the image token.
    if tokens <= model.vocab + (model.model_type == "gemma3_text"):
        return contents
    warning = (
        f"the tokenizer has {tokens} tokens, but the embedding has {model.vocab} rows, so the model fails on the "
        "last ones. Is the tokenizer another model's, or were tokens added without resizing and saving the embedding?"
    )
    return contents.said(warnings=[warning])
