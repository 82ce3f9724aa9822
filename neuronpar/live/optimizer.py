"""A torch optimizer's state as parts of the logical tensors."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from neuronpar import dtypes
from neuronpar.errors import LayoutError, listing
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.optimizer import adam
from neuronpar.layouts.training import ESSENTIAL, Group, decays_gradient, names_in
from neuronpar.live import small_state
from neuronpar.live.bind import Binding
from neuronpar.live.tensor import Part, await_devices
from neuronpar.models.companions import MOMENTS, STATES
from neuronpar.plan import Entry, Tensor

_WHERE = "the live optimizer"


class Bound(NamedTuple):
    """An optimizer, with each group's parameters and the tensors that they are."""

    optimizer: Any
    groups: list[tuple[dict[str, Any], list[tuple[Tensor, Any]]]]


def bound(optimizer: Any, binding: Binding, ignoring: bool) -> Bound:
    """The binding may lack frozen parameters, such as an adapter's base, and with `ignoring` any."""
    while type(optimizer).__module__.startswith("accelerate.") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    if not kinds & {"Adam", "AdamW", "FusedAdam"} or any(
        group.get("amsgrad") for group in optimizer.param_groups
    ):
        raise TypeError(
            f"optimizer= takes torch's Adam or AdamW without amsgrad, or FusedAdam, not this {type(optimizer).__name__}"
        )
    known = {id(place.tensor): tensor for tensor, place in reversed(binding.pairs)}
    every = [value for group in optimizer.param_groups for value in group["params"]]
    trained = [value for value in every if value.requires_grad or optimizer.state.get(value)]
    if (foreign := [list(value.shape) for value in trained if id(value) not in known]) and not ignoring:
        raise LayoutError(
            f"{len(foreign)} of the optimizer's {len(every)} parameters are not the model's, with the shapes "
            f"{listing(foreign, 4)}. Make the optimizer after the model is sharded. Of a PEFT model only the adapter "
            "counts, so what else is trained must be among its modules_to_save"
        )
    groups = [
        (group, [(known[id(value)], value) for value in group["params"] if id(value) in known])
        for group in optimizer.param_groups
    ]
    return Bound(optimizer, groups)


def follow(optimizer: Any, before: Sequence[Any], binding: Binding) -> None:
    """Points an optimizer at the tensors that have replaced meta ones. `before` were in the binding's places."""
    new = {id(old): place.tensor for old, place in zip(before, binding.places, strict=True)}
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(id(value), value) for value in group["params"]]


class Taken(NamedTuple):
    """What one rank has of a run."""

    parts: list[Part]
    groups: list[Group]
    steps: dict[str, int]


def take(live: Bound, binding: Binding) -> Taken:
    taken = Taken([], [], {})
    for group, members in live.groups:
        plain = {key: _plain(value) for key, value in group.items() if key != "params"}
        taken.groups.append(Group(adam.settings(plain, _WHERE), names_in(tensor for tensor, _ in members)))
        for tensor, value in members:
            if (state := live.optimizer.state.get(value)) and 0 not in tensor.shape:
                adam.require_adam(state, _WHERE)
                taken.steps.update(
                    dict.fromkeys(names_in([tensor]), int(state.get("step", group.get("step"))))
                )
                parts = (binding.part(STATES[kind].follow(tensor, {}), state[kind]) for kind in MOMENTS)
                taken.parts.extend(filter(None, parts))
    await_devices(taken.parts)
    return taken


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


class Loading:
    """The state that an optimizer is to have. The optimizer gets it only once its `parts` are filled."""

    def __init__(self, live: Bound, binding: Binding, contents: Contents, extra: Mapping[str, Any]) -> None:
        import torch

        assert contents.training
        self._live, self._run = live, contents.training
        self._saved = small_state.saved(self._run) if extra else {}
        self._states: list[tuple[Any, dict[str, Any]]] = []
        self.parts: list[Part] = []
        self._narrowed: set[str] = set()
        for group, members in live.groups:
            for tensor, value in members:
                state: dict[str, Any] = {}
                self._states.append((value, state))
                if not contents.has_state(MOMENTS[0], tensor):
                    continue
                if "bias_correction" not in group:  # FusedAdam counts in its groups
                    device = value.device if group.get("fused") or group.get("capturable") else "cpu"
                    state["step"] = torch.tensor(
                        self._run.step_of(tensor), dtype=torch.float32, device=device
                    )
                for kind in MOMENTS:
                    own = live.optimizer.state.get(value, {}).get(kind)
                    like = {"dtype": torch.float32} if "bias_correction" in group else {}
                    state[kind] = torch.empty_like(value, requires_grad=False, **like) if own is None else own
                    stored = contents.state(
                        kind, Entry(tensor.name, dtypes.FLOAT32, tensor.shape, tensor.pieces)
                    )
                    self.parts += filter(
                        None, [binding.part(Tensor(stored.name, tensor.shape, stored.pieces), state[kind])]
                    )
                    if state[kind].element_size() < stored.dtype.size:
                        self._narrowed.add(str(state[kind].dtype))

    def finish(self, extra: MutableMapping[str, Any]) -> list[str]:
        """Returns warnings."""
        run, optimizer = self._run, self._live.optimizer
        for value, state in self._states:
            optimizer.state.pop(value, None)
            if state:
                optimizer.state[value] = state
        small_state.advance(extra, self._saved, run.iteration)
        changed, fresh = [], []
        for group, members in self._live.groups:
            tensors = [tensor for tensor, _ in members if run.trains(tensor)]
            fresh += [
                tensor.name for tensor, value in members if value.requires_grad and not run.trains(tensor)
            ]
            if tensors:
                settings, others = run.settings_for(tensors)
                changed += others
                _set(group, settings, run.step)
        warnings = adam.changed_group(run, changed, "this optimizer")
        if fresh:
            warnings.append(
                f"the checkpoint has no optimizer's state for {listing(fresh, 4)}, which start with none"
            )
        decaying = [group for group in optimizer.param_groups if group["weight_decay"]]
        if decaying and any(map(decays_gradient, decaying)) != run.decays_gradient:
            theirs, ours = ("Adam", "AdamW") if run.decays_gradient else ("AdamW", "Adam")
            warnings.append(
                f"the run applied weight decay as {theirs} does, and this optimizer applies it as {ours}, so the run "
                "will leave its curve"
            )
        if self._narrowed:
            warnings.append(
                f"the optimizer's state is narrowed to {listing(sorted(self._narrowed))}, the parameters' type, so the "
                "run will drift from its curve"
            )
        return warnings + small_state.load(extra, self._saved, run, optimizer.param_groups)


def _set(group: dict[str, Any], settings: Mapping[str, Any], step: int) -> None:
    for key in (*ESSENTIAL, "initial_lr"):
        if hasattr(group.get(key), "fill_") and key in settings:
            group[key].fill_(settings[key])
        elif key in settings:
            group[key] = settings[key]
    if "bias_correction" in group:
        group["step"] = step
