"""The layouts that a number of devices can train a model in, and what the fullest rank then holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from neuronpar.arithmetic import divisors
from neuronpar.errors import LayoutError
from neuronpar.layouts import DCP, LAYOUTS, Layout, Rank
from neuronpar.models import Model

MOST_DEVICES = 1 << 20
_GRADIENT, _OPTIMIZER = 4, 12  # bytes for each parameter: float32 gradients; a master and two moments


class Fit(NamedTuple):
    """One way to train on a number of devices. The sizes are those of the fullest rank, with no activations.

    Fields:
        layout: The layout, with its parallel sizes.
        dp: The number of data-parallel replicas.
        weights: The bytes of the rank's weights.
        training_state: The bytes of its gradients and of its part of Adam's state.
    """

    layout: Layout
    dp: int
    weights: int
    training_state: int


def fits(model: Model, devices: int, size: int) -> tuple[list[Fit], dict[str, str]]:
    """And why sizes are excluded, by the layout and the size. A weight has `size` bytes."""
    count = -(-sum(map(prod, model.shapes.values())) // devices)
    found, excluded = [Fit(DCP(), devices, count * size, count * (_GRADIENT + _OPTIMIZER))], {}
    for kind in (kind for kind in LAYOUTS.values() if kind.trains):
        if not model.config:
            excluded[kind.name] = "there is no config.json to say which model this is; give one with --config"
        elif not model.has_table:
            excluded[kind.name] = f"{model.model_type} has no table that gives its tensors' roles"
        elif problem := _problem(kind(), model):
            excluded[kind.name] = problem
        else:
            found += _of_kind(kind, model, devices, size, excluded)
    return found, excluded


def _of_kind(
    kind: type[Layout], model: Model, devices: int, size: int, excluded: dict[str, str]
) -> Iterator[Fit]:
    working: dict[str, list[int]] = {"tp": [], "pp": [], "ep": []}
    for axis, values in working.items():
        for value in divisors(devices) if model.experts or axis != "ep" else [1]:
            if problem := _problem(kind.arranged(model, **{"tp": 1, "pp": 1, "ep": 1, axis: value}), model):
                excluded[f"{kind.name} {axis}={value}"] = problem
            else:
                values.append(value)
    for tp, pp in ((tp, pp) for tp in working["tp"] for pp in working["pp"] if devices % (tp * pp) == 0):
        dp, held = devices // (tp * pp), dict[int, tuple[int, int]]()
        for ep in reversed(working["ep"]):
            layout = kind.arranged(model, tp, pp, ep)
            sharing = (
                layout.expert_ranks if model.experts else tp
            )  # the ranks of a stage that hold its experts once
            if devices // pp % sharing:
                continue
            if problem := _problem(layout, model):
                excluded[str(layout)] = problem
                continue
            held = held or {stage: _elements(layout, model, Rank(pp=stage)) for stage in range(pp)}
            yield _fit(layout, held, dp, sharing, devices // pp // sharing, size)


def _problem(layout: Layout, model: Model) -> str | None:
    try:
        layout.check(model)
    except LayoutError as error:
        return str(error)
    return None


def _elements(layout: Layout, model: Model, rank: Rank) -> tuple[int, int]:
    """What a rank has besides experts, and what all of its stage's experts come to."""
    distinct = {tuple(tensor.pieces): prod(tensor.shape) for tensor in layout.tensors(model, rank)}
    routed = sum(
        count for pieces, count in distinct.items() if model.params[pieces[0].name].expert is not None
    )
    return sum(distinct.values()) - routed, routed * layout.expert_ranks


def _fit(
    layout: Layout, stages: Mapping[int, tuple[int, int]], dp: int, sharing: int, copies: int, size: int
) -> Fit:
    def cost(dense: int, experts: int) -> tuple[int, int]:
        own = experts // sharing
        return (dense + own) * size, (dense + own) * _GRADIENT + (dense // dp + own // copies) * _OPTIMIZER

    return Fit(layout, dp, *max((cost(*stage) for stage in stages.values()), key=sum))
