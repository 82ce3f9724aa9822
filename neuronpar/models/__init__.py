"""Architectures as tables, and the logical tensors that a table and a config give."""

from neuronpar.models.companions import Companion
from neuronpar.models.families import families, register_family
from neuronpar.models.model import Model
from neuronpar.models.params import Group, Param
from neuronpar.models.roles import AnyRole, Custom, Role, Split
from neuronpar.models.table import Family, Row, Spelling

__all__ = [
    "AnyRole", "Companion", "Custom", "Family", "Group", "Model", "Param", "Role", "Row", "Spelling", "Split",
    "families", "register_family",
]  # fmt: skip
