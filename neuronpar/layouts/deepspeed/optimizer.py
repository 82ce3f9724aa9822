"""The moments and settings in ZeRO's own files and in the universal form. The masters are read as the weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.errors import listing
from neuronpar.formats import torchzip
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.deepspeed import universal
from neuronpar.layouts.deepspeed.folder import CLIENT
from neuronpar.layouts.deepspeed.model_states import ModelStates, as_saved
from neuronpar.layouts.deepspeed.partitions import Group
from neuronpar.layouts.deepspeed.saved import Saved
from neuronpar.layouts.deepspeed.zero import Zero
from neuronpar.layouts.optimizer import adam, modules, trainer_files
from neuronpar.layouts.training import plain_values
from neuronpar.models.companions import MOMENTS
from neuronpar.plan.chunked import Stored

# For the settings of each group, the state of each of its parameters by name.
_Groups = Sequence[tuple[Mapping[str, Any], Mapping[str, Mapping[str, Any]]]]


def of_zero(
    zero: Zero, flat: Sequence[Group], states: ModelStates, contents: Contents, tensors: bool
) -> Trained:
    first = zero.ranks[0]
    saved = adam.parse(zero.inner(first), first.path)

    def moments(kind: str) -> dict[str, Stored]:
        found: dict[str, Stored] = {}
        for index in saved.state:
            own = (adam.parse(zero.inner(rank), rank.path).state.get(index, {}) for rank in zero.ranks)
            vectors = [rank.tensor(one.get(kind), kind) for rank, one in zip(zero.ranks, own, strict=True)]
            found.update(flat[index].tensors(vectors))
        return found

    numbers = [number for group in saved.groups for number in group["params"]]
    if numbers != list(range(len(flat))) or not saved.state.keys() <= set(numbers):
        raise first.damaged("param_groups")
    groups = [
        (
            group,
            {name: saved.state.get(index, {}) for index in group["params"] for name in flat[index].shapes},
        )
        for group in saved.groups
    ]
    form = f"ZeRO stage {zero.stage} on {len(zero.ranks)} ranks"
    return _trained(form, groups, moments if tensors else None, states, contents, first.path)


def of_universal(
    where: str, files: Sequence[str], states: ModelStates, contents: Contents, tensors: bool
) -> Trained | None:
    flat = states.param_shapes(False)
    shapes = {name: shape for own in flat for name, shape in own.items()}
    kept = {file.rpartition("/")[2].removesuffix(".pt") for file in files if "/" in file}
    adam.require_adam(kept - {universal.MASTER}, where)
    if not (stepped := [*dict.fromkeys(n for kind in MOMENTS for n in universal.having(files, kind))]):
        return None
    saved = Saved.read(storage.join(where, "optimizer_state.pt"))
    inner = Saved(saved.path, saved.get("optimizer_state_dict", dict, saved.entries))
    counted = universal.having(files, "step")
    steps = storage.map_io(lambda name: torchzip.read(storage.join(where, name, "step.pt")), counted)
    state = {name: {"step": step} for name, step in zip(counted, steps, strict=True)}
    try:
        settings = saved.get("param_groups", list, inner.entries.get("param_groups"))
        members = saved.entries.get("param_group_param_names") or [
            [name for index in group["params"] for name in flat[index]] for group in settings
        ]
        for index, own in enumerate(flat if "state" in inner.entries else ()):
            state.update((name, inner.entries["state"].get(index, {})) for name in own)
        having = set(stepped)
        groups = [
            ({**adam.DEFAULTS, **group}, {name: state[name] if name in having else {} for name in names})
            for group, names in zip(settings, members, strict=True)
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise saved.damaged("param_groups") from None

    def moments(kind: str) -> dict[str, Stored]:
        return universal.tensors(
            where, files, kind, {name: shapes[name] for name in stepped if name in shapes}
        )

    return _trained(
        "a universal checkpoint", groups, moments if tensors else None, states, contents, saved.path
    )


def _trained(
    form: str,
    groups: _Groups,
    moments: Callable[[str], Mapping[str, Stored]] | None,
    states: ModelStates,
    contents: Contents,
    where: str,
) -> Trained:
    known = modules.by_names(contents.model, [name for _, own in groups for name in own], where)
    order = states.order()
    grouped = [
        (
            group,
            [adam.Parameter(known[n], own[n]) for n in sorted(own, key=lambda n: order.get(as_saved(n), 0))],
        )
        for group, own in groups
    ]
    run = adam.training(form, grouped, where, in_order=all(as_saved(name) in order for name in known))
    iteration, samples = states.position()
    run = replace(run, iteration=iteration or run.step, samples=samples)
    if own := plain_values(states.client):
        run = replace(run, facts={CLIENT: own}, also_read=[f"{CLIENT}.{key}" for key in own])
    if lost := [key for key in states.client if key not in own]:
        warning = (
            f"these entries of DeepSpeed's {CLIENT} hold more than numbers, text, lists and dicts with text as keys, "
            f"so they are left out, and a script that reads them must get them elsewhere: {listing(lost, 12)}"
        )
        run = replace(run, warnings=[warning])
    held = [
        one
        for kind in (MOMENTS if moments else ())
        for name, stored in (moments(kind) if moments else {}).items()
        if name in known
        for one in adam.held(kind, known[name], stored, where)
    ]
    return trainer_files.with_files(run, contents.root), held
