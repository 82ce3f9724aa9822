"""Architectures as tables, and the logical tensors that a table and a config give."""

from neuronpar.models.families import families, register_family
from neuronpar.models.model import Group, Model, Param
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

__all__ = ["Family", "Group", "Model", "Param", "Role", "Row", "families", "register_family"]
