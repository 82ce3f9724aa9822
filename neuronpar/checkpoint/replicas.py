"""Copies of a tensor that differ: which differences are accepted, and what is said of the others."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import isfinite

from neuronpar.checkpoint.copies import Apart, faulty_copies, largest_differences
from neuronpar.checkpoint.tie import settle_tie
from neuronpar.errors import Inconsistent, counted, listing, plain
from neuronpar.layouts.contents import Contents
from neuronpar.plan import Difference, Held, Limits, Shape, moves, whole


def settled(contents: Contents, limits: Limits, keep_faulty: bool = False) -> Contents:
    """Reads the copies that may differ, a tied head among them, and keeps the first of those that do.

    With `keep_faulty`, a tensor keeps all its copies if one of them has a NaN or an infinity.
    """
    shapes = contents.model.shapes
    tolerated = [name for name in shapes if contents.replicas == "first" or name in contents.drift.names]
    if contents.replicas == "strict" or not tolerated:
        return settle_tie(contents, limits)
    differing = [found.name for found in contents.source.select(tolerated).check_replicas(limits)]
    if keep_faulty:
        faulty = faulty_copies(contents.source, differing)
        differing = [name for name in differing if name not in faulty]
    largest = largest_differences(contents.source, differing, limits)
    cause = contents.drift.cause
    if contents.replicas is None:  # drift is gradual, and does not explain a NaN in one copy
        differing = [name for name in differing if isfinite(largest[name].distance)]
    elif not set(differing) <= set(contents.drift.names):
        cause = "--replicas first asks for that, though the files may be from different steps"
    if differing:
        held = _first_copies(contents.held, {name: shapes[name] for name in differing})
        contents = replace(contents, held=held).said(warnings=[warning(differing, cause, largest)])
    if contents.head_copies and (embedding := contents.model.embedding).name in tolerated:
        copies = _first_copies(contents.head_copies, {embedding.name: embedding.shape})
        contents = replace(contents, head_copies=copies)
    return settle_tie(contents, limits)


def with_faulty_copies(contents: Contents, names: Iterable[str]) -> tuple[Contents, dict[str, str]]:
    """A copy of one of these tensors that has a NaN or an infinity stands for them all. Also says what each has."""
    found = faulty_copies(contents.source, names)
    if found:
        held = [*(part for part, _ in found.values()), *contents.held]
        contents = replace(
            contents, held=_first_copies(held, {name: contents.source.shapes[name] for name in found})
        )
    return contents, {name: text for name, (_, text) in found.items()}


def require_agreement(contents: Contents, differences: Sequence[Difference]) -> None:
    """Raises for any copies of one tensor that were found to differ."""
    if differences:
        raise Inconsistent(disagreement(contents, differences[0]))


def disagreement(contents: Contents, difference: Difference) -> str:
    name, index, _, ours, theirs = difference
    if faulty := faulty_copies(contents.source, [name]):
        why = (
            f"{faulty[name][1]}, so the run diverged or the file is damaged. --replicas first (replicas='first' in "
            "Python) takes rank 0's copy, whatever that holds"
        )
    elif contents.replicas == "strict" and name in contents.drift.names:
        why = f"This is known to happen: {contents.drift.cause}. Without --replicas strict, the first copy is taken"
    else:
        doubts = "".join(f", or the source's {key} is not {value}" for key, value in contents.told.items())
        why = (
            f"The files may be from different steps or runs, or the replicas drifted apart in training{doubts}. If "
            "they are of one step, --replicas first (replicas='first' in Python) takes rank 0's copy"
        )
    return (
        f"the copies of {plain(name)} in {contents.root} differ, first at {list(index)}: {ours} against "
        f"{theirs}. {why}"
    )


def _first_copies(held: Sequence[Held], shapes: Mapping[str, Shape]) -> list[Held]:
    """`held` with only the first copy of each element of the tensors in `shapes`."""
    kept = [[piece for piece in one.pieces if piece.name not in shapes] for one in held]
    for move in moves(shapes, held, [whole(name, shape) for name, shape in shapes.items()]):
        kept[move.source].append(move.source_piece)
    return [one._replace(pieces=pieces) for one, pieces in zip(held, kept, strict=True) if pieces]


def warning(names: Sequence[str], cause: str, largest: Mapping[str, Apart] | None = None) -> str:
    """Says that the first copies were taken. A long list starts with one tensor of each kind."""
    size = ""
    if largest:
        distance, value = largest[worst := max(names, key=largest.__getitem__)]
        amount = f"{distance:.3g}, at a value of {value:.3g}" if isfinite(distance) else "not a finite number"
        size = f" The largest difference is {amount}, in {plain(worst)}."
    kinds: dict[str, str] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\d+", "", name), name)
    listed = listing(dict.fromkeys([*kinds.values(), *names]), max(len(kinds), 12))
    return (
        f"the ranks' copies of {counted(len(names), 'tensor')} differ, and the lowest rank's are taken: "
        f"{cause}.{size} This concerns {listed}"
    )
