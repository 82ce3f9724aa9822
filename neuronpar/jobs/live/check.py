"""Comparing a live, sharded model with a checkpoint or another model, without moving any weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from neuronpar import dtypes
from neuronpar.jobs import connected
from neuronpar.jobs.casting import Casting
from neuronpar.jobs.contents import make_limits
from neuronpar.jobs.finding import PathLike
from neuronpar.jobs.live import prints
from neuronpar.jobs.live.share import Share
from neuronpar.jobs.live.state import State, model_of, own_config, own_position
from neuronpar.jobs.opening import open_weights
from neuronpar.jobs.replicas import Policy
from neuronpar.jobs.reports import warn
from neuronpar.jobs.team import Team
from neuronpar.jobs.verify import Mismatch, Verification
from neuronpar.jobs.weights import Weights
from neuronpar.layouts import Layout, Rank
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Held, Limits, Shape

LIVE = "the live model"


class Side(NamedTuple):
    """One side of a comparison, as all ranks know it."""

    label: str
    shapes: dict[str, Shape]
    totals: dict[str, prints.Total]
    drifted: list[Mismatch]
    skipped: set[str]  # which the ranks were told to ignore, and none holds

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: total.dtype for name, total in self.totals.items()}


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
    offers = team.collect(lambda: (dict(shapes), prints.boxes_of(pieces, shapes), skipped))
    grid = prints.Grid(box for _, boxes, _ in offers for box in boxes)
    taken = team.collect(lambda: prints.take(shapes, held, grid, limits, cast))
    totals, drifted = prints.add_up((holder(rank), own) for rank, own in enumerate(taken))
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


def verify_shards(
    module_or_dict: State,
    src: PathLike | None = None,
    layout: Layout | str | None = None,
    rank: Rank | None = None,
    config: ConfigLike | None = None,
    *,
    group: Any = None,
    timeout: float = connected.TIMEOUT,
    ignore: Collection[str] = (),
    threads: int | None = None,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
) -> Verification:
    """Compares the model that the ranks of `group` hold between them with the checkpoint at `src`.

    Every rank calls it and gets the same report, which is true if `load_into` would change nothing. It names
    the tensors that differ and the replicas that have drifted apart; with no `src`, only the latter.
    """
    started = time.perf_counter()

    def prepare() -> tuple[Limits, Weights | None, Share]:
        limits, own = make_limits(threads), own_config(module_or_dict)
        weights = None
        if src is not None:
            weights = open_weights(
                src, config, fallback_config=own, drop=drop, kv_order=source_kv_order, replicas=replicas
            )
            weights = weights.settled(limits)
        model = weights.model if weights else model_of(config, module_or_dict)
        offered = weights.extras if weights else None
        share = Share(
            model, *own_position(module_or_dict, layout, rank), written=False, ignore=ignore, offered=offered
        )
        return limits, weights, share.bind(module_or_dict)

    with connected.join(group, timeout) as team:
        limits, weights, share = team.run(prepare)
        held = [part.held() for part in share.parts]
        live = survey(team, LIVE, share.shapes, held, limits, {}, share.skipped)
        if weights is None:
            return compare(live, None, started)
        shapes, held = team.run(lambda: _portion(weights, live, team))
        stored = survey(team, weights.root, shapes, held, limits, live.dtypes, holder=lambda _: weights.root)
    warn(weights.warnings)
    return replace(compare(live, stored, started), warnings=list(weights.warnings))


def _portion(weights: Weights, live: Side, team: Team) -> tuple[dict[str, Shape], list[Held]]:
    """The checkpoint's tensors that this rank reads. They are dealt out in order of size."""
    names = [name for name in weights.shapes if name in live.shapes and name not in live.skipped]
    names.sort(key=lambda name: prod(weights.shapes[name]))
    wide = {name for name in weights.scaled if not live.dtypes.get(name, "float8").startswith("float8")}
    held = [one for one in weights.source.held if one.pieces[0].name not in wide]
    if wide:
        dequantized = Casting(weights, dtypes.FLOAT32).source().held
        held += [one for one in dequantized if one.pieces[0].name in wide]
    return {name: weights.shapes[name] for name in names[team.rank :: team.size]}, held
