"""Comparing a live, sharded model with a checkpoint or another model, without moving any weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from neuronpar import dtypes
from neuronpar.checkpoint.reports import Mismatch, Verification
from neuronpar.layouts.contents import renamed
from neuronpar.live import fingerprints
from neuronpar.plan import Held, Limits, Shape
from neuronpar.ranks.team import Team

LIVE = "the live model"


class Side(NamedTuple):
    """One side of a comparison, as all ranks know it."""

    label: str
    shapes: dict[str, Shape]
    totals: dict[str, fingerprints.Total]
    drifted: list[Mismatch]
    skipped: set[str]  # which the ranks were told to ignore, and none holds

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: total.dtype for name, total in self.totals.items()}


def with_twins(
    shapes: Mapping[str, Shape], held: Sequence[Held], twins: Mapping[str, str], wanted: Collection[str]
) -> tuple[dict[str, Shape], list[Held]]:
    """With tied tensors under those of their second names that the other side of a comparison has."""
    shapes, every = dict(shapes), list(held)
    for twin, name in twins.items():
        if twin in wanted and twin not in shapes:
            shapes[twin] = shapes[name]
            every += renamed((one for one in held if one.pieces[0].name == name), twin)
    return shapes, every


def survey(
    team: Team,
    label: str,
    shapes: Mapping[str, Shape],
    held: Sequence[Held],
    limits: Limits,
    cast: Mapping[str, str],
    skipped: Collection[str] = (),
    holder: Callable[[int], str] = "rank {}".format,
) -> Side:
    """Collective: sums the fingerprints of what each rank holds of the tensors in its `shapes`."""
    pieces = [piece for tensor in held for piece in tensor.pieces if piece.name in shapes]
    offers = team.collect(lambda: (dict(shapes), fingerprints.boxes_of(pieces, shapes), skipped))
    grid = fingerprints.Grid(box for _, boxes, _ in offers for box in boxes)
    taken = team.collect(lambda: fingerprints.take(shapes, held, grid, limits, cast))
    totals, drifted = fingerprints.add_up((holder(rank), own) for rank, own in enumerate(taken))
    known = {name: shape for own, _, _ in offers for name, shape in own.items()}
    unheld = {name for _, _, names in offers for name in names if name not in totals}
    return Side(label, known, totals, drifted, unheld)


def compare(model: Side, reference: Side | None, started: float) -> Verification:
    """With no `reference`, only the model's replicas are compared."""
    sides = [model, reference] if reference else [model]
    differences = [mismatch for side in sides for mismatch in side.drifted]
    names = [name for name in model.shapes | sides[-1].shapes if name not in model.skipped]
    if reference:
        differences += filter(None, (_mismatch(name, model, reference) for name in names))
    return Verification(
        a=model.label,
        b=sides[-1].label,
        equal=not differences,
        tensor_count=len(names),
        bytes=sum(total.elements * dtypes.parse(total.dtype).size for total in model.totals.values()),
        seconds=time.perf_counter() - started,
        differences=differences,
    )


def _mismatch(name: str, a: Side, b: Side) -> Mismatch | None:
    for side, other in ((a, b), (b, a)):
        if name not in side.shapes:
            return Mismatch(name, "missing", f"only in {other.label}")
    if a.shapes[name] != b.shapes[name]:
        return Mismatch(name, "shape", f"shape {list(a.shapes[name])} against {list(b.shapes[name])}")
    if not (size := prod(a.shapes[name])):
        return None
    for side in (a, b):
        if (held := side.totals[name].elements if name in side.totals else 0) < size:
            return Mismatch(name, "missing", f"{side.label} holds only {held:,} of its {size:,} elements")
    ours, theirs = a.totals[name], b.totals[name]
    if ours.dtype != theirs.dtype:
        return Mismatch(name, "dtype", f"{ours.dtype} against {theirs.dtype}")
    return None if ours == theirs else Mismatch(name, "values", f"differs from that of {b.label}")
