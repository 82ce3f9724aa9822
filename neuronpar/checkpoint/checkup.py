"""Reading all of a checkpoint's weights for what is wrong with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from neuronpar.checkpoint.lora.names import lacking_factors
from neuronpar.checkpoint.measures import health
from neuronpar.checkpoint.replicas import disagreement, with_faulty_copies
from neuronpar.checkpoint.reports import Health, faults
from neuronpar.errors import listing, plain
from neuronpar.layouts.contents import Contents
from neuronpar.plan import Difference, Limits


class Checkup(NamedTuple):
    health: dict[str, Health]
    faults: list[str]
    lacking: list[str]
    warnings: list[str]


def checkup(contents: Contents, unequal: list[Difference], limits: Limits) -> Checkup:
    """`unequal` are the tensors whose copies differ."""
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
    return Checkup(values, [*found], lacking_factors(model) if model.is_adapter else [], warnings)


def _not_finite(values: Mapping[str, Health]) -> dict[str, Health]:
    return {name: one for name, one in values.items() if one.first is not None}
