"""Reading all of a checkpoint for what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from neuronpar.checkpoint import damage, optimizer, run_record
from neuronpar.checkpoint.find import PathLike, find
from neuronpar.checkpoint.lora.names import lacking_factors, parts_of, shortfall
from neuronpar.checkpoint.measures import health
from neuronpar.checkpoint.replicas import disagreement, settled, with_faulty_copies
from neuronpar.checkpoint.reports import Health, faults
from neuronpar.errors import NoState, if_usable, listing, plain
from neuronpar.formats.limits import JSON_BYTES
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.optimizer.trainer import SCHEDULER
from neuronpar.models import Model
from neuronpar.plan import Difference, Limits


@dataclass(frozen=True, kw_only=True)
class Checkup:
    health: Mapping[str, Health] = field(default_factory=dict)
    faults: Sequence[str] = ()
    lacking: Sequence[str] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __add__(self, other: Checkup) -> Checkup:
        return Checkup(
            health={**self.health, **other.health},
            faults=[*self.faults, *other.faults],
            lacking=[*self.lacking, *other.lacking],
            warnings=[*self.warnings, *other.warnings],
            notes=[*self.notes, *other.notes],
        )


def of_weights(contents: Contents, unequal: list[Difference], limits: Limits) -> Checkup:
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
    lacking = lacking_factors(model) if model.is_adapter else []
    if model.is_adapter and model.base:
        with if_usable():  # what keeps an adapter from being merged is no fault of its files
            warnings += shortfall(model, Model.from_config(model.base), parts_of(model))
    lacking += damage.in_side_files(contents, JSON_BYTES)
    return Checkup(health=values, faults=[*found], lacking=lacking, warnings=warnings)


def of_files(path: PathLike) -> Checkup:
    """Those that only the layout's own loader needs."""
    layout, place, _ = find(path)
    return Checkup(lacking=layout.damaged(place))


def of_optimizer(trained: Contents, with_values: bool, limits: Limits) -> Checkup:
    """`trained` has the optimizer's state, of which only the headers are read unless `with_values`."""
    assert trained.training
    lacking = damage.in_trainers_files(trained.training, trained.root)
    warnings = list(trained.training.doubts)
    if not with_values:
        note = "the optimizer's values were not read; --optimizer (optimizer= in Python) checks them too"
        return Checkup(lacking=lacking, warnings=warnings, notes=[note])
    trained = settled(trained, limits, keep_faulty=True)
    weights = trained.weights.model.shapes
    states = [name for name in trained.model.shapes if name not in weights]
    unequal = trained.source.select(states).check_replicas(limits)
    warnings += [disagreement(trained, one) for one in unequal[:1]]
    trained, _ = with_faulty_copies(trained, [one.name for one in unequal])
    values = health(trained, states, limits)
    found = dict.fromkeys([*_not_finite(values), *(one.name for one in unequal)])
    try:
        optimizer.prove(trained, limits, weights.keys() - {name.rpartition(":")[0] for name in found})
    except NoState as error:
        lacking.append(optimizer.NAME)
        warnings.append(str(error))
    return Checkup(health=values, faults=[*found], lacking=lacking, warnings=warnings)


def of_no_optimizer(contents: Contents) -> Checkup:
    """Its absence is no fault, since it is often deleted to save space."""
    unread = {name for name, why in contents.left_out.items() if why == OPTIMIZER} - {run_record.FOLDER}
    signs = [name for name in (SCHEDULER, run_record.FOLDER) if name in contents.left_out]
    if unread or not signs:
        return Checkup()
    return Checkup(
        notes=[f"{signs[0]} is here but the optimizer's state is not, so the run cannot be resumed"]
    )


def _not_finite(values: Mapping[str, Health]) -> dict[str, Health]:
    return {name: one for name, one in values.items() if one.first is not None}
