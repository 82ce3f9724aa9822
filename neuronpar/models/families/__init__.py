"""The tables, and the registry that finds one by `model_type`."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from neuronpar.models.families import dense, sparse
from neuronpar.models.table import Family

_FAMILIES = {family.model_type: family for family in (*dense.FAMILIES, *sparse.FAMILIES)}


def families() -> Mapping[str, Family]:
    """Every supported architecture, by `model_type`."""
    return MappingProxyType(_FAMILIES)


def register_family(family: Family) -> None:
    """Adds an architecture for this process, replacing any of the same `model_type`."""
    if not isinstance(family, Family):
        raise TypeError(f"expected a Family, not {type(family).__name__}")
    _FAMILIES[family.model_type] = family
