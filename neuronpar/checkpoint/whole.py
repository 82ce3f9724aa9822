"""Whole tensors, copied, renamed and compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from neuronpar.layouts.contents import Contents, renamed, without
from neuronpar.models.companions import STATES
from neuronpar.plan import Held, Limits, Source


def held_as(contents: Contents, name: str, other: str) -> list[Held]:
    """A tensor's bytes under another name."""
    return renamed(without(contents.held, contents.model.shapes.keys() - {name}), other)


def with_copies(base: Contents, source: Contents, names: Mapping[str, str]) -> Contents:
    """With extras of these names, each the source's tensor that it maps to."""
    shapes = {name: source.model.shapes[theirs] for name, theirs in names.items()}
    held = [one for name, theirs in names.items() for one in held_as(source, theirs, name)]
    return replace(
        base,
        model=base.model.having(extras={**base.model.extras, **shapes}),
        held=[*without(base.held, names), *held],
        types={**base.types, **{name: source.dtypes[theirs] for name, theirs in names.items()}},
    )


def with_names(base: Contents, names: Mapping[str, str]) -> Contents:
    """With the extras renamed that are among the keys."""
    states = {kind: [names.get(name, name) for name in own] for kind, own in base.model.states.items()}
    suffixes = ["", *(STATES[kind].suffix for kind in states)]
    names = {old + suffix: new + suffix for old, new in names.items() for suffix in suffixes}
    held = [
        one._replace(pieces=[piece._replace(name=names.get(piece.name, piece.name)) for piece in one.pieces])
        for one in base.held
    ]
    extras = {names.get(name, name): shape for name, shape in base.model.extras.items()}
    types = {names.get(name, name): dtype for name, dtype in base.types.items()}
    return replace(base, model=base.model.having(extras=extras, states=states), held=held, types=types)


def equal(contents: Contents, one: str, other: str) -> bool:
    shapes = {one: contents.model.shapes[one]}
    if shapes[one] != contents.model.shapes[other]:
        return False
    return not Source(shapes, held_as(contents, other, one)).compare(contents.source.select([one]), Limits())
