"""Comparing a live, sharded model with a checkpoint, without moving any weights."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import replace
from math import prod
from typing import Any

from neuronpar import dtypes
from neuronpar.checkpoint import less_one
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.replicas import settled
from neuronpar.checkpoint.reports import Verification
from neuronpar.errors import warn
from neuronpar.layouts import Layout, Rank
from neuronpar.layouts.contents import Contents, Policy
from neuronpar.live.bind import Binding
from neuronpar.live.bind_adapter import to_checkpoint
from neuronpar.live.state_dict import State, model_of, own_config, own_position
from neuronpar.live.survey import LIVE, Side, compare, survey, with_twins
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Held, Limits, Shape
from neuronpar.plan.budget import make_limits
from neuronpar.ranks.gloo import TIMEOUT, join
from neuronpar.ranks.team import Team


def verify_shards(
    module_or_dict: State,
    src: PathLike | None = None,
    layout: Layout | str | None = None,
    rank: Rank | None = None,
    config: ConfigLike | None = None,
    *,
    group: Any = None,
    timeout: float = TIMEOUT,
    ignore: Collection[str] = (),
    threads: int | None = None,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
) -> Verification:
    """Compares the model that the ranks hold between them with a checkpoint, without moving any weights.

    Every rank calls it and gets the same `Verification`, which is true if `load_into` would change nothing.
    It names the tensors that differ, and those whose copies on several ranks have drifted apart. A PEFT
    model's adapter is compared with an adapter, and its merged weights with a model.

    Arguments:
        src: The checkpoint, given as in `convert`. With None, only the ranks' copies are compared with each
            other.
        module_or_dict, layout, rank, ignore: As in `load_into`.
        group, timeout: As in `save_shard`.
        config, threads, drop, source_kv_order, replicas: As in `convert`.

    >>> weights = npar.load_shard("examples/tiny-llama")
    >>> weights["model.norm.weight"][0] = 7
    >>> [found.name for found in npar.verify_shards(weights, "examples/tiny-llama").differences]
    ['model.norm.weight']
    """
    started = time.perf_counter()

    def prepare() -> tuple[Limits, Contents | None, Binding]:
        limits, own = make_limits(threads), own_config(module_or_dict)
        contents = None
        if src is not None:
            contents = open_contents(
                src,
                config,
                fallback_config=own,
                drop=drop,
                source_kv_order=source_kv_order,
                replicas=replicas,
            )
            contents = settled(contents, limits)
        position = own_position(module_or_dict, layout, rank)
        if contents:
            binding = to_checkpoint(contents, module_or_dict, *position, config, written=False, ignore=ignore)
        else:
            binding = Binding(model_of(config, module_or_dict), *position, written=False, ignore=ignore)
        contents = contents and less_one.for_layout(contents, binding.layout)
        return limits, contents, binding.bind(module_or_dict)

    with join(group, timeout) as team:
        limits, contents, binding = team.run(prepare)
        team.run(binding.fetch)
        held = [part.held() for part in binding.parts]
        offered = contents.model.shapes if contents else ()
        shapes, held = with_twins(binding.model.shapes, held, binding.twins, offered)
        live = survey(team, LIVE, shapes, held, limits, {}, binding.skipped)
        if contents is None:
            return compare(live, None, started)
        shapes, held = team.run(lambda: _portion(contents, live, team))
        stored = survey(
            team, contents.root, shapes, held, limits, live.dtypes, holder=lambda _: contents.root
        )
    warn(contents.warnings)
    return replace(compare(live, stored, started), warnings=list(contents.warnings))


def _portion(contents: Contents, live: Side, team: Team) -> tuple[dict[str, Shape], list[Held]]:
    """The checkpoint's tensors that this rank reads. They are dealt out in order of size."""
    names = [name for name in contents.model.shapes if name in live.shapes and name not in live.skipped]
    names.sort(key=lambda name: prod(contents.model.shapes[name]))
    wide = {name for name in contents.scaled if not live.dtypes.get(name, "float8").startswith("float8")}
    held = [one for one in contents.source.held if one.pieces[0].name not in wide]
    if wide:
        dequantized = cast(contents, dtypes.FLOAT32).source.held
        held += [one for one in dequantized if one.pieces[0].name in wide]
    return {name: contents.model.shapes[name] for name in names[team.rank :: team.size]}, held
