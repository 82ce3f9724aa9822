"""Reading all of a checkpoint's weights for what is wrong with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from neuronpar.checkpoint.lora.names import lacking_factors, parts_of, shortfall
from neuronpar.checkpoint.measures import health
from neuronpar.checkpoint.optimizer import cut_short
from neuronpar.checkpoint.replicas import disagreement, with_faulty_copies
from neuronpar.checkpoint.reports import Health, faults
from neuronpar.errors import if_usable, listing, plain
from neuronpar.layouts import OnDisk
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.training import Training
from neuronpar.models import Model
from neuronpar.plan import Difference, Limits


class Checkup(NamedTuple):
    health: dict[str, Health]
    faults: list[str]
    lacking: list[str]
    warnings: list[str]


def checkup(contents: Contents, unequal: list[Difference], run: Training | None, limits: Limits) -> Checkup:
    """`unequal` are the tensors whose copies differ, and `run` is what was saved with the weights."""
    contents, faulty = with_faulty_copies(contents, [one.name for one in unequal])
    warnings = [f"the ranks' copies of {plain(name)} differ: {text}" for name, text in faulty.items()]
    warnings += [
        disagreement(contents, one) for one in [one for one in unequal if one.name not in faulty][:1]
    ]
    values = health(contents, contents.model.shapes, limits)
    if contents.adapter:
        values |= health(contents.adapter, contents.adapter.model.shapes, limits)
    for adapter in contents.folded if _not_finite(values) else ():
        if factors := _not_finite(health(adapter, adapter.model.shapes, limits)):
            name, one = next(iter(factors.items()))
            others = f"; so do {listing([*factors][1:], 3)}" if len(factors) > 1 else ""
            warnings.append(
                f"the LoRA factor {plain(name)}, which is folded into its weight, has "
                f"{faults(one.nans, one.infinities, one.first)}{others}"
            )
    model = (contents.adapter or contents).model
    found = dict.fromkeys([*_not_finite(values), *(one.name for one in unequal)])
    lacking = lacking_factors(model) if model.is_adapter else []
    if model.is_adapter and model.base:
        with if_usable():  # what keeps an adapter from being merged is no fault of its files
            warnings += shortfall(model, Model.from_config(model.base), parts_of(model))
    if isinstance(contents.layout, OnDisk):
        lacking += contents.layout.damaged(contents.root)
    return Checkup(values, [*found], lacking + (cut_short(run, contents.root) if run else []), warnings)


def _not_finite(values: Mapping[str, Health]) -> dict[str, Health]:
    return {name: one for name, one in values.items() if one.first is not None}
