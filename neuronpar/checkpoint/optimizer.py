"""An optimizer's state as part of a checkpoint: joining it to the weights, proving it, and fitting it to a target."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from neuronpar import dtypes
from neuronpar.checkpoint import damage, less_one, run_record
from neuronpar.checkpoint.cast import cast
from neuronpar.errors import NoState, listing
from neuronpar.layouts import OnDisk
from neuronpar.layouts.contents import Contents, Trained, without
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.in_memory import truly_typed
from neuronpar.layouts.optimizer import masters, trainer_files
from neuronpar.models.companions import MASTER, MOMENTS, STATES
from neuronpar.plan import Limits

_HALVES = (dtypes.BFLOAT16, dtypes.FLOAT16)


def read(contents: Contents, tensors: bool) -> Trained | None:
    found = contents.read_training(contents, tensors) if contents.read_training else None
    if found is None:
        return None
    run, held = run_record.restored(found, contents.root, contents.model)
    return replace(run, doubts=[*run.doubts, *trainer_files.out_of_step(run)]), held


def joined(contents: Contents, found: Trained | None) -> Contents:
    """With the state of the optimizer that was saved with the weights, as `read` gives it with its tensors."""
    if found is None:
        raise NoState(f"{contents.root} has no optimizer's state of a kind that is read here")
    run, held = found
    trained = {name for group in run.groups for name in group.names if run.steps.get(name) != 0}
    # Transformer Engine's precision-aware optimizer keeps only the 16 bits that a weight lacks.
    whole = [one for one in held if one.view.dtype.castable]
    stored = dict.fromkeys(piece.name for one in whole for piece in one.pieces)
    states = having(stored, trained)
    # Some layouts have a state for the frozen weights too. Their moments mean nothing, but a master is the weight.
    states[MASTER] = having(stored, contents.model.shapes.keys() | trained)[MASTER]
    idle = stored.keys() - {name + STATES[kind].suffix for kind, names in states.items() for name in names}
    if (odd := states[MOMENTS[0]].keys() ^ states[MOMENTS[1]].keys()) or (held and not whole):
        raise NoState(
            f"{contents.root} lacks a floating-point moment of {listing(sorted(odd or trained), 4)}"
        )
    warnings = [] if len(whole) == len(held) else [
        f"{contents.root} has remainders of 16 bits in place of masters, which are left out. The run will go on from "
        "the rounded weights, and nothing proves the order of the moments"
    ]  # fmt: skip
    return replace(
        contents,
        model=contents.model.having(states=states),
        held=[*contents.held, *(without(whole, idle) if idle else whole)],
        training=replace(run, masters=bool(states[MASTER])),
        drift=contents.drift.with_state(),
        left_out={
            name: why
            for name, why in contents.left_out.items()
            if why != OPTIMIZER and name not in run.also_read
        },
    ).said(warnings=[*run.doubts, *warnings])


def having(names: Iterable[str], weights: Collection[str]) -> dict[str, dict[str, None]]:
    """For each state, those of the `weights` that have a companion among the `names`."""
    states: dict[str, dict[str, None]] = {kind: {} for kind in STATES}
    for weight, _, kind in (name.rpartition(":") for name in names):
        if kind in states and weight in weights:
            states[kind][weight] = None
    return states


def prove(contents: Contents, limits: Limits, names: Collection[str] | None = None) -> None:
    """Raises unless the masters, or those of some weights, round to their weights."""
    shapes = contents.model.shapes
    own = [n for n in contents.model.states.get(MASTER, ()) if n in shapes and (names is None or n in names)]
    own = [
        name for name in own if not less_one.is_changed(contents.model, name)
    ]  # each was rounded by itself
    if not own or not contents.training:
        return
    source = contents.source.select([*own, *(name + STATES[MASTER].suffix for name in own)])
    if strays := masters.strays(source, limits._replace(progress=None), contents.share):
        cause = "The files may be from different steps, or the run's parameters were in an order that is not known here"
        if "fully_reshardable" in contents.training.form:
            cause = (
                "Megatron-Core 0.15.3 to 0.19.0 shift the state as they save this form from several padded buckets, "
                "and load it with no error. Save the run in the default form, dp_reshardable, and convert that"
            )
        raise NoState(
            f"the optimizer's state in {contents.root} is damaged or misplaced: {len(strays)} of {len(own)} masters do "
            f"not round to their weights, such as those of {listing(strays, 3)}. {cause}"
        )


def promoted(contents: Contents) -> Contents:
    """With the masters in the weights' place, and any other weight widened to their type."""
    model, suffix = contents.model, STATES[MASTER].suffix
    if not (names := model.states.get(MASTER)):
        return contents
    assert contents.training
    held = [
        one._replace(pieces=[piece._replace(name=piece.name.removesuffix(suffix)) for piece in one.pieces])
        if one.pieces[0].name.endswith(suffix)
        else one
        for one in without(contents.held, names)
    ]
    halves = (name for name, dtype in contents.weights.dtypes.items() if dtype in _HALVES)
    return truly_typed(
        replace(
            contents,
            model=model.having(states={**model.states, MASTER: ()}),
            held=held,
            types={**contents.types, **dict.fromkeys(halves, dtypes.FLOAT32)},
            training=replace(contents.training, masters=False),
        )
    )


def for_target(contents: Contents, layout: OnDisk, dtype: object) -> Contents:
    """`cast`, for contents that may have an optimizer. A weight is then made from its master."""
    if (run := contents.training) is None:
        return cast(contents, dtype)
    types = {
        one for name, one in contents.weights.dtypes.items() if name in contents.model.states[MOMENTS[0]]
    }
    narrow = next((half.name for half in _HALVES if types == {half}), run.rounded_to)
    if dtype is not None:
        target = dtypes.parse(dtype)
        narrow = target.name if target in _HALVES else None
    elif layout.keeps_masters and types == {dtypes.FLOAT32}:
        dtype = run.rounded_to
    warnings = list(run.warnings)
    if short := damage.cut_short(damage.kept_files(run, contents.root)):
        warnings.append(
            f"these files of the trainer's are cut short or damaged, so it cannot resume from them: {listing(short)}"
        )
    if (
        dtype
        and narrow
        and (run.masters or dtypes.FLOAT32 in types)
        and not (layout.keeps_masters or layout.widens)
    ):
        warnings.append(
            f"the layout has no place for masters beside the weights, so they are narrowed to {narrow}, and the run "
            "will drift from its curve. Without --dtype they are kept as float32"
        )
    if dtypes.FLOAT64 in types and (layout.keeps_masters or layout.widens):
        warnings.append(
            "the optimizer's state is narrowed from float64 to float32, which is all that the layout has"
        )
    bare = layout.unmastered(contents)
    as_they_are = layout.keeps_masters and not dtype
    result = _without_masters(contents, bare) if as_they_are else cast(promoted(contents), dtype)
    wide = (n for n in bare if n in contents.model.states[MASTER] or contents.dtypes[n] == dtypes.FLOAT32)
    if frozen := [name for name in wide if result.dtypes[name] in _HALVES]:
        warnings.append(
            f"the layout has masters only for weights that are trained, so these are narrowed: {listing(frozen, 4)}"
        )
    assert result.training
    return replace(result, training=replace(result.training, rounded_to=narrow, warnings=warnings))


def _without_masters(contents: Contents, names: Iterable[str]) -> Contents:
    states = contents.model.states
    if not (lost := {*names} & {*states[MASTER]}):
        return contents
    kept = {name: None for name in states[MASTER] if name not in lost}
    held = without(contents.held, {name + STATES[MASTER].suffix for name in lost})
    return replace(contents, model=contents.model.having(states={**states, MASTER: kept}), held=held)
