"""Finding a config.json, the family that it names, and changing it for an output."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.formats import jsonfile
from neuronpar.models.families import families
from neuronpar.models.families.qwen_vl import WITHIN, is_ambiguous
from neuronpar.models.settings import Settings
from neuronpar.models.table import NO_TABLE, Family
from neuronpar.storage import hub

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PREDICTION_LAYERS = "num_nextn_predict_layers"
WEIGHTS_KEY = "transformers_weights"  # names the file that transformers loads
DTYPE_KEYS = ("dtype", "torch_dtype")  # the second is the older name
_ALIASES = {"kimi_k2": "deepseek_v3"}  # whatever class its config names
_MAIN_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
ConfigLike = Any  # a mapping, a transformers config, or a path or Hub id


class ConfigSource(NamedTuple):
    values: dict[str, Any]
    folder: str | None  # where its side files are, if it came from a file


def load_config(config: ConfigLike) -> ConfigSource:
    if isinstance(config, Mapping):
        return ConfigSource(dict(config), None)
    if hasattr(config, "to_dict"):
        return ConfigSource(config.to_dict(), None)
    if not isinstance(config, (str, os.PathLike)):
        raise TypeError(
            f"a config is a dict, a transformers config, a path or a Hub id, not {type(config).__name__}"
        )
    path = os.fspath(config)
    path = hub.resolve(path if storage.exists(path) else path.removesuffix("/" + CONFIG), weights=False)
    if storage.is_dir(path):
        path = storage.join(path, CONFIG)
    return ConfigSource(jsonfile.read(path), storage.parent(path))


def family_of(config: Mapping[str, Any]) -> tuple[Family, Mapping[str, Any]]:
    """The family or NO_TABLE, and the part of the config that describes the language model."""
    family, text = _by_type(config)
    return (_by_class(config), config) if family is NO_TABLE else (family, text)


def is_borrowed(config: Mapping[str, Any]) -> bool:
    """Whether its type has no table, and it takes that of the class that it names."""
    return _by_type(config)[0] is NO_TABLE and _by_class(config) is not NO_TABLE


def _by_class(config: Mapping[str, Any]) -> Family:
    """The family's defaults may not be those of another type, so the config must state its main sizes."""
    classes, code = config.get("architectures"), config.get("auto_map")
    if isinstance(code, Mapping) and any(str(key).startswith("AutoModel") for key in code):
        loaded = str(code.get("AutoModelForCausalLM")).rpartition(".")[2]
        classes = classes if classes == [loaded] else None
    for family in families().values() if isinstance(config.get("model_type"), str) else ():
        sizes = (config.get(family.keys.get(key, key)) for key in _MAIN_SIZES)
        if classes == [family.architecture] and all(type(size) is int for size in sizes):
            return family
    return NO_TABLE


def _by_type(config: Mapping[str, Any]) -> tuple[Family, Mapping[str, Any]]:
    known = families()
    nested = config.get("text_config")
    candidates = [(config.get("model_type"), config)]
    if isinstance(nested, Mapping):
        if str(config.get("model_type")) in WITHIN:
            candidates.clear()
        candidates.append((nested.get("model_type", f"{config.get('model_type')}_text"), nested))
    for model_type, text in candidates:
        if isinstance(model_type, str) and (
            family := known.get(model_type)
            or WITHIN.get(model_type)
            or known.get(_ALIASES.get(model_type, ""))
        ):
            return (NO_TABLE, config) if is_ambiguous(family, text) else (family, text)
    return NO_TABLE, config


def has_null_towers(config: Mapping[str, Any]) -> bool:
    """Whether a multimodal class is told to build only its language model, as Gemma 4's can be."""
    towers = [config[key] for key in ("vision_config", "audio_config") if key in config]
    return bool(towers) and all(tower is None for tower in towers)


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a config that describes the language model."""
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) else config


def with_true_type(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy whose `model_type` is that of the class that saved it, if only its settings tell the two apart.

    optimum-neuron's Granite has Llama's config class, so it saves "llama" beside Granite's multipliers.
    """
    if (config.get("model_type"), config.get("architectures")) == ("llama", ["GraniteForCausalLM"]):
        own = families()["granite"].defaults.keys() - families()["llama"].defaults.keys()
        if any(config.get(key) is not None for key in own):
            return {**config, "model_type": "granite"}
    return dict(config)


def amended(config: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """A copy with keys set, or removed where the value is None, here and in the configs nested in it."""
    result = {**config}
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = value
    for key, nested in config.items():
        if key.endswith("_config") and key in result and isinstance(nested, Mapping):
            stated = {
                name: value for name, value in changes.items() if name in nested or key == "text_config"
            }
            result[key] = amended(nested, **stated)
    return result


def with_vocab_size(config: Mapping[str, Any], size: int) -> dict[str, Any]:
    """A tower's own `vocab_size` stays."""
    text = text_part(config)
    if text is config:
        return {**config, "vocab_size": size}
    outer = {"vocab_size": size} if "vocab_size" in config else {}
    return {**config, **outer, "text_config": {**text, "vocab_size": size}}


def labels(count: int) -> dict[str, Any]:
    """The keys that give a classification head its number of rows."""
    names = [f"LABEL_{i}" for i in range(count)]
    return {
        "id2label": {str(i): n for i, n in enumerate(names)},
        "label2id": {n: i for i, n in enumerate(names)},
    }


def settings_of(config: Mapping[str, Any]) -> Settings:
    family, text = family_of(config)
    return Settings(text, family.keys, family.defaults)
