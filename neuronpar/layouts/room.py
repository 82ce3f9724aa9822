"""Holding a config against the stored tensors before its table is expanded, which takes time for each layer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import prod
from typing import Any

from neuronpar.errors import CheckpointError
from neuronpar.models.config import family_of, with_true_type
from neuronpar.models.settings import Settings
from neuronpar.models.table import NO_TABLE
from neuronpar.plan import Shape

_QUICK = 1000  # layers or experts. So few are expanded anyway, as the error can then name what is missing


def require_room(config: Mapping[str, Any], shapes: Iterable[Shape], root: str) -> None:
    """Each layer and each expert needs a stored tensor, or a matrix in a stack of them."""
    family, text = family_of(with_true_type(config))
    if family is NO_TABLE:
        return
    settings, room = Settings(text, family.keys, family.defaults), Room(shapes, root)
    layers = settings.size("num_hidden_layers")
    room.require(layers, f"the config has {settings.explain('num_hidden_layers')}")
    with suppress(TypeError, AttributeError):  # a setting of the wrong type, which the model reports
        if sparse := sum(bool(family.sparse(settings, layer)) for layer in range(layers)):
            claim = f"the config has {settings.explain('num_experts')} in {sparse} layers"
            room.require(sparse * settings.size("num_experts"), claim)


class Room:
    """It takes no more of the shapes than it needs, since each may cost a request."""

    def __init__(self, shapes: Iterable[Shape], root: str) -> None:
        self._sizes = (prod(shape[:-2]) if all(shape) else 1 for shape in shapes)
        self._root, self._found = root, 0

    def require(self, count: int, claim: str) -> None:
        while count > self._found + _QUICK:
            if (size := next(self._sizes, None)) is None:
                raise CheckpointError(
                    f"{claim}, but {self._root} has only {self._found:,} tensors. Give the config that belongs to "
                    "these weights with --config, and check that the checkpoint is whole"
                )
            self._found += size
