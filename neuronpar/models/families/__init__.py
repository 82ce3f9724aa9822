"""The tables, and the registry that finds one by `model_type`."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cache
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


@cache
def _of_module(name: str) -> dict[str, Family]:
    return {one.model_type: one for one in import_module(f"{__name__}.{name}").FAMILIES}


class _BuiltIn(Mapping[str, Family]):
    """It imports no more of the modules than it needs, which keeps start-up short."""

    def __getitem__(self, model_type: str) -> Family:
        for found in map(_of_module, _MODULES):
            if model_type in found:
                return found[model_type]
        raise KeyError(model_type)

    def __iter__(self) -> Iterator[str]:
        return (model_type for name in _MODULES for model_type in _of_module(name))

    def __len__(self) -> int:
        return sum(len(_of_module(name)) for name in _MODULES)


BUILT_IN = _BuiltIn()
_FAMILIES: dict[str, Family] = {}  # those that were registered


def families() -> Mapping[str, Family]:
    """Every supported architecture, by `model_type`."""
    return MappingProxyType(ChainMap(_FAMILIES, BUILT_IN))  # type: ignore[arg-type]


def register_family(family: Family) -> None:
    """Adds the architecture `family` for this process, replacing any of the same `model_type`.

    docs/models.md shows how to write its table.

    >>> rows = [
    ...     npar.Row("tokens.weight", npar.Role.EMBEDDING),
    ...     npar.Row("blocks.{layer}.up.weight", npar.Role.UP),
    ...     npar.Row("blocks.{layer}.down.weight", npar.Role.DOWN),
    ...     npar.Row("output.weight", npar.Role.HEAD),
    ... ]
    >>> npar.register_family(npar.Family("mlp_only", "MlpOnlyForCausalLM", rows))
    >>> folder = npar.testing.tiny_checkpoint("mine", "mlp_only", num_hidden_layers=1)
    >>> sorted(npar.open_checkpoint(folder))
    ['blocks.0.down.weight', 'blocks.0.up.weight', 'output.weight', 'tokens.weight']
    """
    if not isinstance(family, Family):
        raise TypeError(f"expected a Family, not {type(family).__name__}")
    _FAMILIES[family.model_type] = family
