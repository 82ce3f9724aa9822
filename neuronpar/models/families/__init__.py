"""The tables, and the registry that finds one by `model_type`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType

from neuronpar.models.table import Family

# Each has `FAMILIES`. Where several families would fit a checkpoint, the earliest is suggested.
_MODULES = (
    "llama",
    "mistral",
    "qwen",
    "qwen3_next",
    "granite",
    "phi",
    "gemma",
    "gpt",
    "gpt_oss",
    "deepseek",
    "glm",
    "indexed",
    "mamba",
    "olmo",
    "gpt_neox",
    "nemotron",
    "ernie",
    "exaone",
    "minimax",
    "sarvam",
    "llama_like",
    "beam",
    "deepseek_v4",
    "exaone_moe",
    "gemma4",
    "hunyuan_v3",
    "mimo",
    "qwen4",
)
BUILT_IN = {one.model_type: one for name in _MODULES for one in import_module(f"{__name__}.{name}").FAMILIES}
_FAMILIES = dict(BUILT_IN)


def families() -> Mapping[str, Family]:
    """Every supported architecture, by `model_type`."""
    return MappingProxyType(_FAMILIES)


def register_family(family: Family) -> None:
    """Adds an architecture for this process, replacing any of the same `model_type`."""
    if not isinstance(family, Family):
        raise TypeError(f"expected a Family, not {type(family).__name__}")
    _FAMILIES[family.model_type] = family
