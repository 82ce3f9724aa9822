"""A head that the config ties to the embedding."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from neuronpar import _core
from neuronpar.layouts.contents import Contents, renamed
from neuronpar.models import Role
from neuronpar.models.config import amended
from neuronpar.plan import Held, Limits, Source
from neuronpar.sameness import same_view


def settle_tie(contents: Contents, limits: Limits) -> Contents:
    """Compares a tied model's stored head with its embedding, and unties the model if they differ."""
    if not contents.head_copies:
        return contents
    embedding, first = contents.model.embedding, _embedding(contents)
    stored = [*contents.head_copies, *first]
    leaders = same_view(stored, _core.last_alike([held.view.offset for held in stored]), _bytes_of)
    # Those that are the embedding's own bytes under a second name need no comparison.
    count = len(contents.head_copies)
    copies = [held for held, leader in zip(contents.head_copies, leaders, strict=False) if leader < count]
    same_type = all(held.view.dtype is first[0].view.dtype for held in copies)
    shapes = {embedding.name: embedding.shape}
    if not copies or (same_type and not Source(shapes, [*first, *copies]).check_replicas(limits)):
        return replace(contents, head_copies=())
    warning = (
        f"the config ties {contents.model.row(Role.HEAD).name} to {embedding.name}, but the stored tensors differ. "
        "Both are kept apart, and a config that is written has tie_word_embeddings set to false"
    )
    return untied(contents).said(warnings=[warning])


def untied(contents: Contents) -> Contents:
    """A tied model with a head of its own: the stored one if there is one, else the embedding's bytes."""
    model = contents.model.rebuilt(amended(contents.model.config, tie_word_embeddings=False), with_head=True)
    assert model.head
    head = renamed(contents.head_copies or _embedding(contents), model.head.name)
    wide = contents.types.get(model.embedding.name)
    types = {**contents.types, model.head.name: wide} if wide else contents.types
    return replace(contents, model=model, held=[*contents.held, *head], head_copies=(), types=types)


def _embedding(contents: Contents) -> list[Held]:
    return [held for held in contents.held if held.pieces[0].name == contents.model.embedding.name]


def _bytes_of(held: Held) -> tuple[Any, ...]:
    view = held.view
    return view.store.name, view.offset, view.dtype, view.strides, *held.pieces
