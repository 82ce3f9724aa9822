"""Comparing two checkpoints, whatever their layouts."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain
from math import prod

from neuronpar.checkpoint.contents import Contents, make_limits
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.replicas import Policy
from neuronpar.checkpoint.reports import Mismatch, Verification, warn
from neuronpar.checkpoint.weights import Weights
from neuronpar.errors import Inconsistent
from neuronpar.layouts.binder import NoConfig
from neuronpar.models import Role
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Difference, Held, Limits
from neuronpar.ranks.joining import for_files
from neuronpar.ranks.team import SILENCE, Team


def verify(
    a: PathLike,
    b: PathLike,
    config: ConfigLike | None = None,
    *,
    threads: int | None = None,
    max_memory: int | str | None = None,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
    distributed: object = False,
    timeout: float = SILENCE,
    progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """Compares every tensor of `a` and `b`, and the copies of a tensor within each.

    A checkpoint with no config of its own uses `config`, or else the other's. `distributed` is as in `convert`.
    """
    started = time.perf_counter()
    limits = make_limits(threads, max_memory, progress)

    def opened(path: PathLike, fallback: ConfigLike | None) -> Contents:
        return open_contents(
            path, fallback_config=fallback, drop=drop, kv_order=source_kv_order, replicas=replicas
        )

    def both() -> tuple[Contents, Contents]:
        try:
            first = opened(a, config)
        except NoConfig:
            second = opened(b, None)
            return opened(a, second.config), second
        return first, opened(b, first.config if config is None else config)

    def compared() -> tuple[Contents, Contents, list[Mismatch], list[str]]:
        try:
            return *_compare(*pair, limits, team), []
        except Inconsistent as error:
            # A changed byte also breaks its zip member's CRC, but where it is makes the better answer.
            return *_compare(_unchecked(pair[0]), _unchecked(pair[1]), limits, team), [str(error)]

    with for_files(distributed, timeout) as team:
        pair = team.run(both)
        if team.size > 1:
            team.require_same(team.run(lambda: {"sources": [one.stamp() for one in pair]}))
        first, second, *own = team.run(compared)
        found, damaged = zip(*team.gather(own), strict=True)
    order = {name: index for index, name in enumerate(first.shapes | second.shapes)}
    differences = sorted(chain(*found), key=lambda mismatch: order[mismatch.name])
    damage = list(chain(*damaged))
    if damage and not differences:
        raise Inconsistent(damage[0])
    warnings = [*first.warnings, *second.warnings, *damage]
    warn(warnings)
    return Verification(
        a=first.root,
        b=second.root,
        equal=not differences,
        tensor_count=len(first.shapes | second.shapes),
        bytes=sum(prod(shape) * first.dtypes[name].size for name, shape in first.shapes.items()),
        seconds=time.perf_counter() - started,
        differences=differences,
        left_out=first.left_out | second.left_out,
        notes=[*first.notes, *second.notes],
        warnings=warnings,
    )


def _compare(
    a: Contents, b: Contents, limits: Limits, team: Team
) -> tuple[Contents, Contents, list[Mismatch]]:
    """Both as they were compared, and the differences in this rank's share of the tensors."""
    quiet = team.watching(limits._replace(progress=None))
    a, b = a.settled(quiet), b.settled(quiet)
    a, b = _untied_like(a, b), _untied_like(b, a)
    types = b.dtypes | a.dtypes
    own = team.share({name: prod(shape) * types[name].size for name, shape in (a.shapes | b.shapes).items()})
    found, comparable = [], []
    for name in own:
        if name not in a.shapes or name not in b.shapes:
            found.append(Mismatch(name, "missing", f"only in {a.root if name in a.shapes else b.root}"))
        elif a.shapes[name] != b.shapes[name]:
            found.append(
                Mismatch(name, "shape", f"shape {list(a.shapes[name])} against {list(b.shapes[name])}")
            )
        elif a.dtypes[name] is not b.dtypes[name]:
            found.append(Mismatch(name, "dtype", f"{a.dtypes[name]} against {b.dtypes[name]}"))
        else:
            comparable.append(name)
    differences = a.source.select(comparable).compare(b.source.select(comparable), team.watching(limits))
    found += _described(differences, "values", "")
    for weights in (a, b):
        differences = weights.source.select(name for name in own if name in weights.shapes).check_replicas(
            quiet
        )
        found += _described(differences, "replicas", f"its copies within {weights.root} disagree: ")
    return a, b, found


def _described(differences: Sequence[Difference], kind: str, lead: str) -> list[Mismatch]:
    return [
        Mismatch(
            name,
            kind,
            f"{lead}{count:,} {'element differs' if count == 1 else 'elements differ'}, first at {list(index)}"
            + (f" ({ours} against {theirs})" if ours != theirs else ""),
            index,
            count,
        )
        for name, index, count, ours, theirs in differences
    ]


def _untied_like(weights: Contents, other: Contents) -> Contents:
    """Gives a tied model a head of its own if the other has one, so that the two are compared."""
    if isinstance(weights, Weights) and isinstance(other, Weights):
        tied = weights.model.head is weights.model.embedding
        return weights.untied() if tied and Role.HEAD in other.model.roles else weights
    return weights


def _unchecked(weights: Contents) -> Contents:
    def stripped(group: Sequence[Held]) -> list[Held]:
        return [held._replace(view=held.view._replace(checksum=None)) for held in group]

    if isinstance(weights, Weights):
        weights = replace(weights, head_copies=stripped(weights.head_copies))
    return replace(weights, held=stripped(weights.held))
