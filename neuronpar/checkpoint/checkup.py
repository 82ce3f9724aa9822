"""Reading all of a checkpoint for what is wrong with it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from neuronpar.checkpoint import crc, damage, optimizer, run_record
from neuronpar.checkpoint.find import PathLike, find
from neuronpar.checkpoint.lora.names import lacking_factors, parts_of, shortfall
from neuronpar.checkpoint.measures import distances, health
from neuronpar.checkpoint.replicas import disagreement, settled, with_faulty_copies
from neuronpar.checkpoint.reports import Health, faults
from neuronpar.checkpoint.saved_run import SavedRun
from neuronpar.errors import NoState, if_usable, listing, plain
from neuronpar.formats.limits import JSON_BYTES
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.optimizer import masters
from neuronpar.layouts.optimizer.trainer_files import SCHEDULER
from neuronpar.models import Model
from neuronpar.models.companions import MOMENTS, STATES
from neuronpar.plan import Difference, Limits

_STATE = "the optimizer's state"
_NOT_READ = "the optimizer's values were not read; --optimizer (optimizer= in Python) checks them too"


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


def checkup(
    contents: Contents,
    path: PathLike,
    unequal: list[Difference],
    saved: SavedRun,
    values: bool,
    limits: Limits,
) -> Checkup:
    """`unequal` are the weights whose copies differ, and `values` is whether the optimizer's are read."""
    found = _of_weights(contents, unequal, limits) + Checkup(lacking=[_STATE] if saved.damaged else [])
    if not saved.trained:
        return found + _of_files([(contents, path)]) + _of_no_optimizer(contents)
    assert saved.run
    opened = [(contents, path), *([(saved.trained, saved.elsewhere)] if saved.elsewhere else [])]
    found += _of_files(opened, damage.kept_files(saved.run, saved.trained.root))
    if not values:
        return found + Checkup(notes=[_NOT_READ])
    found += _of_state(saved.trained, saved.states(), limits)
    if saved.elsewhere and saved.trained.root == contents.root and not found.faults:
        found += _of_export(contents, saved.trained, saved.elsewhere.place.weights, limits)
    return found


def _of_tensors(
    contents: Contents, names: Collection[str], unequal: list[Difference], limits: Limits
) -> Checkup:
    contents, faulty = with_faulty_copies(contents, [one.name for one in unequal])
    warnings = [f"the ranks' copies of {plain(name)} differ: {text}" for name, text in faulty.items()]
    warnings += [
        disagreement(contents, one) for one in [one for one in unequal if one.name not in faulty][:1]
    ]
    values = health(contents, names, limits)
    found = dict.fromkeys([*_not_finite(values), *(one.name for one in unequal)])
    return Checkup(health=values, faults=[*found], warnings=warnings)


def _of_weights(contents: Contents, unequal: list[Difference], limits: Limits) -> Checkup:
    found, warnings = _of_tensors(contents, contents.model.shapes, unequal, limits), []
    if contents.adapter:
        found += _of_tensors(contents.adapter, contents.adapter.model.shapes, [], limits)
        crc.check_rest(contents.adapter, contents.adapter.model.shapes, limits)
    for adapter in contents.folded if _not_finite(found.health) else ():
        if factors := _not_finite(health(adapter, adapter.model.shapes, limits)):
            name, one = next(iter(factors.items()))
            others = f"; so do {listing([*factors][1:], 3)}" if len(factors) > 1 else ""
            warnings.append(
                f"the LoRA factor {plain(name)}, which is folded into its weight, has "
                f"{faults(one.nans, one.infinities, one.first)}{others}"
            )
    model = (contents.adapter or contents).model
    lacking = lacking_factors(model) if model.is_adapter else []
    if model.is_adapter and model.base:
        with if_usable():  # what keeps an adapter from being merged is no fault of its files
            warnings += shortfall(model, Model.from_config(model.base), parts_of(model))
    return found + Checkup(lacking=lacking, warnings=warnings)


def _of_files(opened: Sequence[tuple[Contents, PathLike]], kept: Sequence[str] = ()) -> Checkup:
    """Those that only a trainer or transformers needs. `kept` are the paths of any that go with an optimizer."""
    lacking, unread = [], []
    for contents, path in opened:
        layout, place, _ = find(path)
        lacking += [*layout.damaged(place), *damage.lost_of_trainer(place.root)]
        lacking += damage.in_side_files(contents, JSON_BYTES)
        unread += damage.unread_files(contents)
    return Checkup(lacking=[*lacking, *damage.cut_short([*unread, *kept])])


def _of_state(trained: Contents, states: Mapping[str, str], limits: Limits) -> Checkup:
    """`states` gives the name to report each tensor under."""
    trained = settled(trained, limits, keep_faulty=True)
    found = _of_tensors(trained, states, trained.source.select(states).check_replicas(limits), limits)
    crc.check_rest(trained, states, limits)
    values, faulty = {states[n]: one for n, one in found.health.items()}, [states[n] for n in found.faults]
    damaged = []
    squares = (name for name in values if name.endswith(STATES[MOMENTS[1]].suffix))
    if negative := [name for name in squares if (values[name].least or 0) < 0]:
        damaged.append(f"these are averages of squares, but have negative values: {listing(negative, 4)}")
    try:
        optimizer.prove(trained, limits, trained.model.shapes.keys() - {n.rpartition(":")[0] for n in faulty})
    except NoState as error:
        damaged.append(str(error))
    return Checkup(
        health=values,
        faults=faulty,
        lacking=[_STATE] if damaged else [],
        warnings=[*found.warnings, *damaged],
    )


def _of_export(contents: Contents, trained: Contents, shards: str, limits: Limits) -> Checkup:
    """Whether the weights that a trainer saved beside its `shards` are theirs. They may be an average on purpose."""
    names = [
        name
        for name, shape in contents.model.shapes.items()
        if trained.model.shapes.get(name) == shape and name not in contents.scaled
    ]
    far = [one.name for one in distances(contents, trained, names, masters.ROUNDING, limits).differences]
    warning = (
        f"the Hugging Face files in {contents.root} are not a rounded copy of the weights in {shards}, so they may be "
        f"from another step. This concerns {listing(far, 3)}"
    )
    return Checkup(warnings=[warning] if far else [])


def _of_no_optimizer(contents: Contents) -> Checkup:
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
