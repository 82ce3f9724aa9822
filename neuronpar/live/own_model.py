"""Which model a transformers module is. Its config may be that of the model that training began with."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuronpar.live import by_name
from neuronpar.live.adapter import Adapter
from neuronpar.live.state_dict import State, own_class, places, transformers_model, trn_config
from neuronpar.models import Model
from neuronpar.models.config import amended, text_part, with_vocab_size

# What from_pretrained is told when it adds a task's head. A classifier reads the last token that is no padding.
_OF_THE_TASK = ("id2label", "label2id", "problem_type", "pad_token_id")


def architecture(module: Any, whole: bool) -> str | None:
    """The name of its class. A trainer's class for one rank's share counts only as one of transformers' own."""
    if whole and trn_config(module) is None:
        return own_class(module).__name__
    known = sys.modules["transformers"].__all__  # dir() of it takes a third of a second
    names = (kind.__name__ for kind in type(module).__mro__ if hasattr(kind, "base_model_prefix"))
    return next((name for name in names if name in known and "PreTrained" not in name), None)


def saved_config(config: Mapping[str, Any], state: State, whole: bool, given: bool) -> Mapping[str, Any]:
    """With what save_pretrained takes from the model. A config that the caller has `given` may be its base's."""
    module = transformers_model(state)
    if module is None or config.get("model_type") != module.config.model_type:
        return config
    name = architecture(module, whole)
    changes: dict[str, Any] = {"architectures": [name]} if name else {}
    if not given:
        key = "dtype" if "dtype" in config else "torch_dtype"
        return {**config, **changes, key: str(module.dtype).removeprefix("torch.")}
    own = module.config.to_dict()
    relabelled = len(config.get("id2label") or "01") != module.config.num_labels
    if relabelled or (name and config.get("architectures") != [name] and not module.can_generate()):
        changes |= {key: own[key] for key in _OF_THE_TASK if own.get(key) is not None}
    size = text_part(own).get("vocab_size")
    if whole and size and text_part(config).get("vocab_size", size) != size:
        config = with_vocab_size(config, size)
    return {**config, **changes}


def own_code(config: Mapping[str, Any], state: State) -> tuple[Mapping[str, Any], dict[str, bytes]]:
    """For a model that came with its own code, the config with an auto_map that names it, and its files."""
    module = transformers_model(state)
    owners = [one for one in (module, getattr(module, "config", None)) if getattr(one, "_auto_class", None)]
    if not owners:
        return config, {}
    from transformers.dynamic_module_utils import custom_object_save

    config = {**config, "auto_map": dict(config.get("auto_map") or {})}
    with tempfile.TemporaryDirectory() as folder:
        for owner in owners:
            # transformers looks only at the class, so an empty object of it serves.
            custom_object_save(object.__new__(own_class(owner)), folder, config)
        return config, {path.name: path.read_bytes() for path in Path(folder).glob("*.py")}


def with_its_head(model: Model, state: State, whole: bool) -> Model:
    """With a language model's head if the class of `state` has one, and otherwise without."""
    module = transformers_model(state)
    if module is None or not model.has_table or not (name := architecture(module, whole)):
        return model
    has_head = module.get_output_embeddings() is not None
    if has_head == model.causal:
        return model
    # A causal class stays causal, so a head that it has lost is reported.
    other = Model({**model.config, "architectures": [name]}, with_head=has_head)
    return model if other.causal == model.causal else other.having(spelling=model.spelling)


def head_is_apart(model: Model, state: State, whole: bool) -> bool:
    """Whether the config ties the head to the embedding, and the module has other values for it."""
    module = transformers_model(state)
    if module is None or module.get_output_embeddings() is None:
        return False
    if (adapter := Adapter.of(state)) and adapter.parts_the_ends():
        # In T5 and its like, the setting also scales the logits.
        tied = model.config.get("tie_word_embeddings", True) and not model.config.get("is_encoder_decoder")
        return bool(model.tied if model.has_table else tied)
    if not (model.tied and whole):
        return False
    layers = module.get_input_embeddings(), module.get_output_embeddings()
    found = places(state, lambda _: False)
    holders = [layer._parameters for layer in layers]
    homes = {name: home for name, home in found.items() if any(home.holder is one for one in holders)}
    weights = {name: home for name, home in homes.items() if home.key == "weight"}
    return len(weights) == 2 and not by_name.ties(weights, None)


def untied(model: Model) -> Model:
    return model.rebuilt(amended(model.config, tie_word_embeddings=False))
