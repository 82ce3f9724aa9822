"""What an adapter's config says about merging it. A setting that is not known here refuses the merge."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from math import isfinite
from typing import Any

from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts.contents import Contents

# Whatever their values, the adapter's tensors and the functions below account for these.
HARMLESS = frozenset((
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_dropout", "fan_in_fan_out",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern", "bias",
    "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "eva_config", "runtime_config",
    "megatron_core", "qalora_group_size",
    "merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr",  # of PEFT 0.2 and of ms-swift
))  # fmt: skip
# These only set up an initialization, which `init_lora_weights` has to ask for.
INITIALIZERS = frozenset(
    ("init_lora_weights", "loftq_config", "corda_config", "astra_config", "lora_ga_config")
)
# With any other, such as PiSSA, PEFT changes the base when it loads the adapter.
PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_LONGEST_PATTERN = 10_000
BY_PEFT = "Merge it with PEFT's merge_and_unload, and convert the result"
_FACTOR = re.compile(r"[._]lora[._](linear_layer\.)?([AB]|down|up)\b|\.(hada|lokr)_w1")


def refuse_other_lora(given: Contents) -> None:
    """Factors that came with no adapter_config.json."""
    factors = [name for name in given.model.shapes if _FACTOR.search(name)]
    if not factors:
        return
    if factors[0].startswith("base_model.model."):
        raise CheckpointError(
            f"{given.root} holds a PEFT adapter's tensors, but no adapter_config.json to give their lora_alpha. Put "
            "the run's beside them, and name the file adapter_model.safetensors"
        )
    whose = "kohya's" if factors[0].startswith(("lora_", "lycoris_")) else "diffusers'"
    raise CheckpointError(
        f"{given.root} holds a LoRA in {whose} format, with {plain(factors[0])}, and only PEFT's format is merged. "
        "Have a diffusers pipeline call load_lora_weights, fuse_lora, unload_lora_weights and save_pretrained"
    )


def require_plain(settings: Mapping[str, Any], what: str, names: Iterable[str]) -> None:
    """Refuses an adapter, with tensors of these names, unless it can be merged."""
    if (kind := settings.get("peft_type")) != "LORA":
        step = (
            "It changes no weights, so keep it beside its base and load it with PEFT"
            if re.search("PROMPT|PREFIX|P_TUNING|^CPT$|CARTRIDGE", str(kind))
            else BY_PEFT
        )
        raise CheckpointError(f"{what} has peft_type {plain(repr(kind))}; only LORA is merged. {step}")
    unmergeable = [key for key, value in settings.items() if value and key not in HARMLESS | INITIALIZERS]
    if str(start := settings.get("init_lora_weights", True)).lower() not in PLAIN_INITIALIZATIONS:
        unmergeable.append(f"init_lora_weights={start}")
    if settings.get("use_dora") and any("lora_embedding_A" in name for name in names):
        unmergeable.append("DoRA on an embedding")
    if unmergeable:
        raise CheckpointError(
            f"{what} uses {listing(unmergeable)}, which is not known to be plain LoRA. " + BY_PEFT
        )


def names_in(settings: Mapping[str, Any], key: str) -> list[str]:
    """A setting that lists names. One that is a regular expression gives none."""
    value = settings.get(key)
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []


def is_named(module: str, names: list[str]) -> bool:
    return any(module == name or module.endswith("." + name) for name in names)


def is_trained_whole(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether a tensor lies in one of the `modules_to_save`, which PEFT takes for any ending of a module's name."""
    return any(f"{module}." in name for module in names_in(settings, "modules_to_save"))


def compiled(pattern: str) -> re.Pattern[str] | None:
    """None for a regular expression that is malformed, or that could take very long on a short name."""
    bare = re.sub(r"\[\^?\]?(\\.|[^\]\\])*\]|\\[^1-9]", "x", pattern[:_LONGEST_PATTERN])
    repeats, forks = len(re.findall(r"[*+{]", bare)), len(re.findall(r"\((?!\?)|(?<![*+])\?", bare))
    # Alternatives at the top are tried one after another, and each is judged alone.
    if "(" not in bare:
        repeats = max(len(re.findall(r"[*+{]", part)) for part in bare.split("|"))
    if len(pattern) > _LONGEST_PATTERN or repeats > 4 or forks > 10 or re.search(r"\)[*+{]|\\\d", bare):
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None


def scaling(settings: Mapping[str, Any]) -> Callable[[str, int], float]:
    """From a module's name and its rank, the factor of its update."""
    stated = settings.get("alpha_pattern") or {}
    if not isinstance(stated, Mapping):
        raise CheckpointError("the adapter's alpha_pattern must map module names to numbers")
    usual, patterns = _alpha("lora_alpha", settings.get("lora_alpha", 8)), []
    for key, value in stated.items():
        if not compiled(key):
            raise CheckpointError(
                f"the adapter's alpha_pattern has the key {plain(key[:80])}, which is malformed or too intricate; "
                "use modules' names, or plainer expressions"
            )
        patterns.append((re.compile(rf"(.*\.)?({key})"), _alpha("alpha_pattern", value)))

    def scale(module: str, rank: int) -> float:
        alpha = next((value for pattern, value in patterns if pattern.fullmatch(module[-200:])), usual)
        return float(alpha / (rank**0.5 if settings.get("use_rslora") else rank))

    return scale


def _alpha(key: str, value: Any) -> float:
    if type(value) not in (int, float) or abs(value) > 1e30 or not isfinite(value):
        raise CheckpointError(f"the adapter's {key} must be a finite number, not {plain(repr(value)[:40])}")
    return float(value)


def token_indices(settings: Mapping[str, Any], module: str) -> list[int]:
    """The rows of a module that were trained by themselves."""
    stated = settings.get("trainable_token_indices")
    if isinstance(stated, Mapping):
        stated = next((rows for name, rows in stated.items() if module.endswith(name)), None)
    return stated if isinstance(stated, list) and all(type(row) is int for row in stated) else []
