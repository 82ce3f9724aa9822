"""Comparing a live, sharded model with a checkpoint, without moving any weights."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import replace
from math import prod
from typing import Any

from neuronpar import dtypes
from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.contents import make_limits
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_weights
from neuronpar.checkpoint.replicas import Policy
from neuronpar.checkpoint.reports import Verification, warn
from neuronpar.checkpoint.weights import Weights
from neuronpar.layouts import Layout, Rank
from neuronpar.live.bind import Binding
from neuronpar.live.state_dict import State, model_of, own_config, own_position
from neuronpar.live.survey import LIVE, Side, compare, survey
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Held, Limits, Shape
from neuronpar.ranks import gloo
from neuronpar.ranks.joining import join
from neuronpar.ranks.team import Team


def verify_shards(
    module_or_dict: State,
    src: PathLike | None = None,
    layout: Layout | str | None = None,
    rank: Rank | None = None,
    config: ConfigLike | None = None,
    *,
    group: Any = None,
    timeout: float = gloo.TIMEOUT,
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

    def prepare() -> tuple[Limits, Weights | None, Binding]:
        limits, own = make_limits(threads), own_config(module_or_dict)
        weights = None
        if src is not None:
            weights = open_weights(
                src, config, fallback_config=own, drop=drop, kv_order=source_kv_order, replicas=replicas
            )
            weights = weights.settled(limits)
        model = weights.model if weights else model_of(config, module_or_dict)
        offered = weights.extras if weights else None
        share = Binding(
            model, *own_position(module_or_dict, layout, rank), written=False, ignore=ignore, offered=offered
        )
        return limits, weights, share.bind(module_or_dict)

    with join(group, timeout) as team:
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
