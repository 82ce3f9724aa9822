"""Adam's state as torch keeps it: groups of settings, and for each parameter a step and two moments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.dtypes import FLOAT32
from neuronpar.errors import CheckpointError, NoState, listing, plain
from neuronpar.formats import torchzip
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.training import ESSENTIAL, Group, Settings, Training, names_in, peak, plain_values
from neuronpar.models.companions import MOMENTS, STATES
from neuronpar.plan import Entry, Held, Tensor, require_readable
from neuronpar.plan.chunked import Stored, chunks_in, holding

_FLAGS = {
    "amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False,
    "fused": None, "decoupled_weight_decay": True,
}  # fmt: skip
DEFAULTS = {"lr": 0.0, "betas": (0.9, 0.999), "eps": 1e-8}  # for a form that may leave settings to the job
_RATES = ("initial_lr", "min_lr")
_NOT_OTHERS = ("params", "param_names", "step", *_RATES, *_FLAGS)
# Optimizers that keep the same two moments and use them otherwise.
_OTHERS = {"max_grad_norm": "LAMB", "max_coeff": "LAMB", "momentum_decay": "NAdam", "proj_type": "GaLore"}


class Saved(NamedTuple):
    """An optimizer's state dict. Its keys are numbers or names."""

    groups: list[dict[str, Any]]
    state: dict[Any, dict[str, Any]]


class Parameter(NamedTuple):
    tensor: Tensor
    state: Mapping[str, Any]  # empty if it has never had a gradient


Grouped = Sequence[tuple[Mapping[str, Any], Sequence[Parameter]]]


def parse(value: object, where: str, key: str = "state") -> Saved:
    """Refuses any other optimizer's."""
    groups, state = (value.get(name) if isinstance(value, dict) else None for name in ("param_groups", key))
    if not (
        isinstance(groups, list)
        and isinstance(state, dict)
        and groups
        and all(isinstance(one, dict) for one in (*groups, *state.values()))
        and all(isinstance(group.get("params"), (list, tuple)) for group in groups)
        and all(isinstance(one, (int, str)) for group in groups for one in group["params"])
    ):
        raise NoState(f"{where} is not an optimizer's state dict, with {key} and param_groups")
    for own in state.values():
        require_adam(own, where)
    return Saved(groups, state)


def require_adam(kept: Iterable[str], where: str) -> None:
    """`kept` is what the optimizer has for one parameter."""
    if (names := set(kept) - {"step"}) and names != set(MOMENTS):
        raise NoState(
            f"the optimizer in {where} keeps {listing(sorted(map(str, names)))}, and only Adam and AdamW are "
            f"carried, which keep {' and '.join(MOMENTS)}"
        )


def settings(group: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Of a saved group, as plain values."""
    other = next((name for key, name in _OTHERS.items() if key in group), None)
    if (
        not other
        and "decoupled_weight_decay" in group
        and "differentiable" in group
        and "amsgrad" not in group
    ):
        other = "RAdam"
    betas = group.get("betas")
    if other or not isinstance(betas, (list, tuple)) or len(betas) != 2:
        raise NoState(
            f"the optimizer in {where} is {other or 'not Adam'}, and only Adam and AdamW are carried. Its groups "
            f"have {listing(key for key in group if key != 'params')}"
        )
    stated = {"weight_decay": 0.0, **group}
    numbers = ("lr", "eps", "weight_decay", *(key for key in _RATES if group.get(key) is not None))
    found: dict[str, Any] = {key: float(number(stated.get(key), key, where)) for key in numbers}
    found["betas"] = tuple(float(number(beta, "betas", where)) for beta in betas)
    # A scheduler or a script may keep values of its own there.
    others = {key: one for key, one in plain_values(group).items() if key not in _NOT_OTHERS}
    return others | found | {key: group[key] for key in _FLAGS if isinstance(group.get(key), bool)}


def known(own: Settings) -> dict[str, Any]:
    """Without the values that only one trainer understands."""
    return {key: one for key, one in own.items() if key in (*ESSENTIAL, *_RATES, *_FLAGS)}


def number(value: object, what: str, where: str) -> float:
    """A saved number, which may be a tensor."""
    found = torchzip.number(value)
    if found is None or not abs(found) < 1 << 62:
        raise NoState(f"the {what} in {where} is missing, or is no finite number")
    return found


def training(form: str, grouped: Grouped, where: str, **others: Any) -> Training:
    """From the parameters of each saved group. A step is the parameter's, or else its group's."""
    steps: dict[str, int] = {}
    for group, parameters in grouped:
        stepped = [one for one in parameters if one.state]
        counts = storage.map_io(
            lambda step: int(number(step, "step", where)),
            [one.state.get("step", group.get("step")) for one in stepped],
            where,
        )
        for one, taken in zip(stepped, counts, strict=True):
            steps.update((piece.name, taken) for piece in one.tensor.pieces)
    groups = [Group(settings(group, where), names_in(one.tensor for one in own)) for group, own in grouped]
    return Training.counted(groups, steps, form=form, **others)


def require_one_step(files: Mapping[str, Mapping[Any, Mapping[str, Any]]]) -> None:
    """For the states, by path, of ranks that have parts of the same parameters. One step is read from each."""
    paths = list(files)
    key = next((key for key, state in files[paths[0]].items() if "step" in state), None)
    steps = storage.map_io(
        lambda path: torchzip.number(files[path].get(key, {}).get("step")), paths, paths[-1]
    )
    for path, step in zip(paths, steps, strict=True):
        if step != steps[0] and step is not None and steps[0] is not None:
            raise CheckpointError(
                f"{paths[0]} is at step {steps[0]:.12g} and {storage.basename(path)} at step {step:.12g}, so they are "
                "not parts of one checkpoint. Did a save over an earlier one stop halfway?"
            )


def held(kind: str, tensor: Tensor, stored: Stored | None, where: str) -> list[Held]:
    """What holds one state of a stored weight, under the names of its companions."""
    if stored is None or stored.shape != tensor.shape:
        found = "no tensor" if stored is None else f"of the shape {list(stored.shape)}"
        raise NoState(
            f"the {kind} of {plain(tensor.name)} in {where} is {found}, but the weight has the shape "
            f"{list(tensor.shape)}"
        )
    require_readable(tensor.name, chunks_in(stored)[0][1])
    own = STATES[kind].follow(tensor, {})
    return holding(own.name, stored, own.pieces)


def moments(grouped: Grouped, where: str) -> list[Held]:
    """Where each is saved whole."""
    return [
        one
        for _, parameters in grouped
        for tensor, state in parameters
        for kind in (MOMENTS if state else ())
        for one in held(kind, tensor, torchzip.as_view(state.get(kind)), where)
    ]


class Regrouped(NamedTuple):
    """A run's parameters in the groups that another trainer makes."""

    groups: list[tuple[dict[str, Any], Sequence[Entry]]]
    warnings: list[str]


def regrouped(run: Training, groups: Sequence[Sequence[Entry]], trainer: str) -> Regrouped:
    """Each has all the settings of torch's AdamW, with the values that most of its members had."""
    found, changed = [], []
    for entries in groups:
        own, others = run.settings_for(entries)
        found.append((complete(own), entries))
        changed += others
    return Regrouped(found, changed_group(run, changed, trainer))


def complete(own: Settings) -> dict[str, Any]:
    return {**_FLAGS, **own, "initial_lr": peak(own)}


def changed_group(run: Training, names: Sequence[str], trainer: str, spares: bool = False) -> list[str]:
    """With `spares`, some lose their weight decay whatever the run's groups are."""
    differing = [key for key in ESSENTIAL if len({group.settings[key] for group in run.groups}) > 1]
    differing = [*dict.fromkeys([*differing, "weight_decay"])] if spares or not differing else differing
    warning = (
        f"{trainer} puts {listing(names)} in a group with another {' or '.join(differing)} than the source had, since "
        "a group takes the settings of most of its weights. A run that it resumes will drift from its curve"
    )
    return [warning] if names else []


def state_of(contents: Contents, entry: Entry) -> dict[str, object]:
    """What torch keeps for a parameter, to be written. It is empty if that has never had a gradient."""
    assert contents.training
    if not contents.has_state(MOMENTS[0], entry):
        return {}
    step = torchzip.Scalar(contents.training.step_of(entry))
    return {"step": step, **{kind: contents.state(kind, entry) for kind in MOMENTS}}


def numbered(groups: Sequence[tuple[Settings, Sequence[Entry]]]) -> list[dict[str, Any]]:
    """The groups as they are saved. torch keeps the names beside the numbers through later saves."""
    numbers = count()
    return [
        {**own, "params": [next(numbers) for _ in entries], "param_names": [entry.name for entry in entries]}
        for own, entries in groups
    ]


def state_dict(contents: Contents, groups: Sequence[tuple[Settings, Sequence[Entry]]]) -> dict[str, Any]:
    states = (state_of(contents, entry) for _, entries in groups for entry in entries)
    return {
        "state": {index: one for index, one in enumerate(states) if one},
        "param_groups": numbered(groups),
    }


def in_float32(contents: Contents, kind: str, entry: Entry) -> Entry:
    return contents.state(kind, entry)._replace(dtype=FLOAT32)
