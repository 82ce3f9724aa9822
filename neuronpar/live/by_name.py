"""The live tensors that no table describes, as logical tensors that are known by their names."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from neuronpar.errors import LayoutError
from neuronpar.live import aliasing, dtensor
from neuronpar.live.as_saved import as_saved
from neuronpar.live.state_dict import Home
from neuronpar.live.tensor import Part
from neuronpar.models.renaming import matched
from neuronpar.plan import Shape, Tensor, whole


class Named(NamedTuple):
    tensors: dict[str, Tensor]  # by live name
    shapes: dict[str, Shape]  # of the logical tensors


def as_they_are(homes: Mapping[str, Home]) -> Named:
    shapes = {name: tuple(getattr(home.tensor, "shape", ())) for name, home in homes.items()}
    return Named({name: whole(name, shape) for name, shape in shapes.items()}, shapes)


def as_its_library_saves(homes: Mapping[str, Home], module: Any) -> Named:
    """`module` is a transformers model, or None."""
    named = as_they_are(homes)
    return named if module is None else Named(*as_saved(module, named.shapes))


def as_offered(homes: Mapping[str, Home], module: Any, offered: Mapping[str, Shape]) -> Named:
    """Those that a checkpoint with the tensors `offered` has all of, in the form that they have or are saved in."""
    prefix = f"{module.base_model_prefix}." if module is not None else ""
    tensors = {
        name: whole(stored, offered[stored], name) for name, stored in matched(homes, offered, prefix).items()
    }
    if module is not None and len(tensors) < len(homes):
        # All go through the conversion, since it may give a name that another tensor has in memory.
        saved, shapes = as_its_library_saves(homes, module)
        names = matched(shapes, offered, prefix)
        converted = {
            name: tensor._replace(pieces=[piece._replace(name=names[piece.name]) for piece in tensor.pieces])
            for name, tensor in saved.items()
            if all(offered.get(names.get(piece.name, "")) == shapes[piece.name] for piece in tensor.pieces)
        }
        taken = {piece.name for tensor in converted.values() for piece in tensor.pieces}
        if len(converted) >= len(tensors):
            tensors = {
                name: one for name, one in tensors.items() if one.pieces[0].name not in taken
            } | converted
    return Named(
        tensors, {piece.name: offered[piece.name] for one in tensors.values() for piece in one.pieces}
    )


def ties(homes: Mapping[str, Home], module: Any) -> list[list[str]]:
    """The sets of names for one tensor. Each starts with the name that transformers saves."""
    groups: dict[Hashable, list[str]] = {}
    tied = getattr(module, "all_tied_weights_keys", None) or getattr(module, "_tied_weights_keys", None) or ()
    for name in sorted(homes, key=lambda name: name in tied):
        key: Hashable = id(homes[name].tensor)
        with suppress(
            TypeError, ValueError, AttributeError, LayoutError
        ):  # what is no tensor is reported later
            part = Part(name, dtensor.local(homes[name].tensor), ())
            key = key if 0 in part.shape else aliasing.identity(part)
        groups.setdefault(key, []).append(name)
    return [names for names in groups.values() if names[1:]]
