"""What an adapter's config says about merging it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts.contents import Contents

_UNMERGEABLE = (
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
# PEFT changes the base when it loads an adapter that was initialized in one of these ways.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def require_mergeable(adapter: Contents) -> None:
    settings = adapter.config
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(
            f"the adapter in {adapter.root} has peft_type {settings.get('peft_type')!r}; only LORA is merged"
        )
    unmergeable = [key for key in _UNMERGEABLE if settings.get(key)]
    if str(settings.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        unmergeable.append(f"init_lora_weights={settings['init_lora_weights']}")
    if settings.get("use_dora") and any("lora_embedding_A" in name for name in adapter.model.shapes):
        unmergeable.append("DoRA on an embedding")
    if unmergeable:
        raise CheckpointError(
            f"the adapter in {adapter.root} uses {listing(unmergeable)}, which only PEFT can merge"
        )


def scale_of(settings: Mapping[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        alpha = next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        alpha = settings.get("lora_alpha", 8) if alpha is None else alpha
        return float(alpha / (rank**0.5 if settings.get("use_rslora") else rank))
    except (AttributeError, TypeError, re.error) as error:
        raise CheckpointError(f"the adapter's lora_alpha or alpha_pattern is malformed: {error}") from error
