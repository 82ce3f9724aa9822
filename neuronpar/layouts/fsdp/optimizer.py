"""Joining the ranks' optimizers. FSDP2 cuts a moment as it does the weight, and FSDP1 cuts flat vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from neuronpar import storage
from neuronpar.errors import CheckpointError, NoState, listing
from neuronpar.formats import torchzip
from neuronpar.layouts.binder import layer_of
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.fsdp import folder
from neuronpar.layouts.fsdp.pickled import joined
from neuronpar.layouts.optimizer import adam, modules, numbering, trainer_files
from neuronpar.models import Model
from neuronpar.models.companions import MOMENTS
from neuronpar.plan import Shape, Tensor, View
from neuronpar.plan.chunked import Chunk, Stored, stretch_of

VERL = "verl"


def read(weights: Sequence[str], contents: Contents, tensors: bool) -> Trained | None:
    """`weights` are the ranks' files of the model."""
    files = [folder.beside(path, "optim") for path in weights]
    if len(missing := [path for path in files if not storage.exists(path)]) == len(files):
        return None
    if missing:
        raise CheckpointError(f"{contents.root} lacks {listing(map(storage.basename, missing))}")
    saved = storage.map_io(lambda path: adam.parse(torchzip.read(path), path), files, files[-1])
    ranks = dict(zip(files, saved, strict=True))
    adam.require_one_step({path: one.state for path, one in ranks.items()})
    flat = any(
        isinstance(one, View) and len(one.shape) == 1
        for own in saved[0].state.values()
        for one in own.values()
    )
    grouped = _from_units(contents.model, ranks) if flat else None
    if grouped is None:
        grouped = modules.grouped(contents.model, _whole(ranks), files[0], _shape)
    run = adam.training(f"FSDP's files of {len(files)} ranks", grouped, files[0], in_order=True)
    extra = [
        path for path in (folder.beside(path, "extra_state") for path in weights) if storage.exists(path)
    ]
    if extra:
        scheduler = torchzip.read(extra[0])
        scheduler = scheduler.get("lr_scheduler") if isinstance(scheduler, dict) else None
        step = scheduler.get("last_epoch") if isinstance(scheduler, dict) else None
        own = {storage.basename(path): path for path in extra}
        run = replace(run, files={VERL: own}, iteration=step if type(step) is int else run.step)
    stepped = [one for _, own in grouped for one in own if one.state and tensors]
    held = [
        x
        for one in stepped
        for kind in MOMENTS
        for x in adam.held(kind, one.tensor, one.state[kind], files[0])
    ]
    return trainer_files.with_files(run, contents.root), held


def _shape(saved: adam.Saved, key: object) -> Shape | None:
    stored: Stored | None = saved.state.get(key, {}).get(MOMENTS[0])
    return stored and stored.shape


def _each(ranks: dict[str, adam.Saved], key: object, kind: str) -> dict[str, object]:
    return {path: saved.state.get(key, {}).get(kind) for path, saved in ranks.items()}


def _whole(ranks: dict[str, adam.Saved]) -> adam.Saved:
    first = next(iter(ranks.values()))
    state = {
        key: {**own, **{kind: joined(f"{kind} of {key}", _each(ranks, key, kind)) for kind in MOMENTS}}
        for key, own in first.state.items()
        if own
    }
    return adam.Saved(first.groups, state)


def _from_units(model: Model, ranks: dict[str, adam.Saved]) -> adam.Grouped | None:
    """One vector for each wrapped unit. None if there are as many entries as parameters, which are then whole."""
    where, first = next(iter(ranks.items()))
    keys = [key for group in first.groups for key in group["params"]]
    orders = modules.possible_orders(model)
    if not orders or isinstance(keys[0], str) or any(len(order) == len(keys) for order in orders):
        if any(
            len(view.shape) > 1
            for own in first.state.values()
            for view in own.values()
            if isinstance(view, View)
        ):
            return None
        cause = (
            "its moments are flat, as use_orig_params leaves them" if orders else modules.why_no_order(model)
        )
        raise numbering.unsettled(where, cause)
    for units in (units for order in orders for units in _wrappings(order)):
        if len(first.groups) == 1 and len(units) == len(keys):
            found = [_unit(unit, key, ranks) for unit, key in zip(units, keys, strict=True)]
            if all(found):
                return [(first.groups[0], [one for own in found for one in own])]
    raise NoState(
        f"{where} has {len(keys)} flat vectors, whose lengths fit neither a unit of FSDP for each layer nor one for "
        "the whole model. How the run wrapped its modules is not recorded"
    )


def _wrappings(order: Sequence[Tensor]) -> Iterator[list[list[Tensor]]]:
    units: dict[int | None, list[Tensor]] = {None: []}
    for tensor in order:
        units.setdefault(layer_of(tensor.name), []).append(tensor)
    yield list(units.values())
    yield [list(order)]


def _unit(unit: Sequence[Tensor], key: object, ranks: dict[str, adam.Saved]) -> list[adam.Parameter]:
    """Empty if the vectors do not fit. Under hybrid sharding the later ranks repeat the first."""
    *starts, total = accumulate((prod(tensor.shape) for tensor in unit), initial=0)
    own = next(iter(ranks.values())).state.get(key, {})
    states = [dict(own) for _ in unit]
    for kind in MOMENTS if own else ():
        views = [view for view in map(torchzip.as_view, _each(ranks, key, kind).values()) if view]
        sizes = (size for size in range(len(ranks), 0, -1) if len(ranks) % size == 0)
        size = next((size for size in sizes if {v.shape for v in views} == {(-(-total // size),)}), 0)
        if not size or len(views) < len(ranks):
            return []
        vector: list[Chunk] = [((rank * view.shape[0],), view) for rank, view in enumerate(views[:size])]
        for state, tensor, start in zip(states, unit, starts, strict=True):
            state[kind] = stretch_of(vector, start, tensor.shape)
    return list(map(adam.Parameter, unit, states))
