"""Opening two checkpoints so that their tensors can be compared by name."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.optimizer import promoted
from neuronpar.checkpoint.tie import untied
from neuronpar.checkpoint.whole import with_copies, with_names
from neuronpar.errors import CheckpointError, Incomplete, NoConfig, if_usable
from neuronpar.layouts.contents import Contents
from neuronpar.models import Role
from neuronpar.models.companions import MASTER
from neuronpar.models.config import ConfigLike
from neuronpar.models.renaming import own_renamer
from neuronpar.models.vocabulary import unstored

Pair = tuple[Contents, Contents]


def open_pair(
    paths: tuple[PathLike, PathLike], config: ConfigLike | None, read: Callable[..., Contents]
) -> Pair:
    """`read` is like `open_contents`. A side with no config uses `config`, or else the other's.

    An error names its side. A side that lacks tensors is opened by name, with a warning, if the other has all of
    its names and more.
    """
    incomplete: dict[int, Incomplete] = {}

    def opened(side: int, fallback: ConfigLike | None) -> Contents:
        path = os.fspath(paths[side])
        try:
            return read(path, fallback_config=fallback)
        except CheckpointError as error:
            problem = str(error)
            if (
                not problem.startswith((f"{path}:", f"{path} ", f"{path}/"))
                and os.path.abspath(path) not in problem
            ):
                error.args = (f"{path}: {error.args[0]}",)
            if not isinstance(error, Incomplete):
                raise
            incomplete[side] = error
        return replace(read(path, {}), notes=(), warnings=[problem])

    def both() -> Pair:
        first = None
        with suppress(NoConfig):
            first = opened(0, config)
        if first and first.config:
            return first, opened(1, first.config if config is None else config)
        second = opened(1, config)
        return opened(0, second.config), second

    try:
        pair = both()
    except CheckpointError as error:
        raise next(iter(incomplete.values()), error) from error.__cause__
    for side, lack in incomplete.items():
        if not pair[side].model.shapes.keys() < pair[1 - side].model.shapes.keys():
            raise lack
    return _of_one_kind(pair, paths, read)


def _of_one_kind(pair: Pair, paths: tuple[PathLike, PathLike], read: Callable[..., Contents]) -> Pair:
    """Shards that have LoRA factors among their weights are the adapter or the merged model, like the other side."""
    for side, (one, other) in enumerate((pair, pair[::-1])):
        if one.model.is_adapter != other.model.is_adapter and (one.folded or one.model.is_adapter):
            with if_usable():
                again = read(os.fspath(paths[side]), fallback_config=other.config)
                if again.model.is_adapter == other.model.is_adapter:
                    return (other, again) if side else (again, other)
    return pair


def alike(a: Contents, b: Contents) -> Pair:
    """With the same names for what only is stored in another way."""
    if a.training:
        a, b = _masters_alike(a, b)
    a, b = _untied_like(a, b), _untied_like(b, a)
    return _named_like(a, b), _named_like(b, a)


def _masters_alike(a: Contents, b: Contents) -> tuple[Contents, Contents]:
    """Unless both have masters beside weights of one type, each master takes its weight's place."""
    masters = [{*one.model.states[MASTER]} for one in (a, b)]
    same = masters[0] == masters[1] and a.weights.dtypes == b.weights.dtypes
    return (a, b) if same else (promoted(a), promoted(b))


def _untied_like(contents: Contents, other: Contents) -> Contents:
    """Gives a tied model a head of its own if the other has one, so that the two are compared."""
    return untied(contents) if contents.model.tied_head and other.model.find(Role.HEAD) else contents


def _named_like(contents: Contents, other: Contents) -> Contents:
    """With no table, the other may have the names that the model has in memory, and a tied tensor under each."""
    model, theirs = contents.model, other.model.extras
    if model.has_table or model.extras.keys() == theirs.keys():
        return contents
    renamed = own_renamer(model.config)
    tied = {name: own for name, own in unstored(model).items() if name in theirs or renamed(name) in theirs}
    contents = with_copies(contents, contents, tied)
    ours = contents.model.extras
    moved = {name: renamed(name) for name in ours if name not in theirs}
    return with_names(contents, {old: new for old, new in moved.items() if new in theirs and new not in ours})
