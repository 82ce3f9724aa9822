"""The named tensors in what a torch file holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from neuronpar.errors import CheckpointError, plain
from neuronpar.formats import safetensors, torchzip
from neuronpar.plan import View

# Where training scripts keep the weights, among the rest of a run's state.
WRAPPERS = ("model", "state_dict", "model_state_dict", "module")


def read_weights(path: str, format: str) -> tuple[dict[str, View], dict[str, str], dict[str, str]]:
    """The weights of a safetensors or any torch file, why each other entry is left out, and the metadata."""
    if format == "safetensors":
        tensors, metadata = safetensors.read_with_metadata(path)
        return tensors, {}, metadata
    state = state_dict(torchzip.read(path), path)
    left_out: dict[str, str] = {}
    if isinstance(inner := state.get("state"), dict) and isinstance(inner.get("model"), dict):  # Composer's
        left_out.update((name, "the weights are those under 'state'") for name in state if name != "state")
        state = state_dict(inner, path)
    while key := next((key for key in WRAPPERS if isinstance(state.get(key), dict)), None):
        if views_of({name: value for name, value in state.items() if "." in name}):
            break  # a dotted name is a weight's, so this level is the state dict
        left_out.update((name, f"the weights are those under '{key}'") for name in state if name != key)
        state = state_dict(state[key], path)
    views: dict[str, View] = {}
    for name, value in _leaves(state, ""):
        view = torchzip.as_view(value)
        if view is None:
            left_out[name] = "neither a tensor nor a dict of tensors"
        elif views.setdefault(name, view) is not view:
            raise CheckpointError(
                f"{path} has two tensors that are both {plain(name)}, once its dicts are flattened"
            )
    return views, left_out, {}


def _leaves(state: Mapping[Any, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in state.items():
        if isinstance(value, dict) and any(map(torchzip.as_view, value.values())):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def unwrapped(saved: object) -> object:
    """What a torch file holds, or its entry "model" if the weights are wrapped in one."""
    return saved["model"] if isinstance(saved, dict) and isinstance(saved.get("model"), dict) else saved


def state_dict(saved: object, path: str) -> dict[str, object]:
    """Checks that what a torch file holds is keyed by names."""
    if not isinstance(saved, dict) or not all(isinstance(name, str) for name in saved):
        raise CheckpointError(f"{path} does not hold a state dict, which maps names to tensors")
    return saved


def views_of(state: Mapping[str, object]) -> dict[str, View]:
    """The tensors among a state dict's values."""
    return {name: view for name, value in state.items() if (view := torchzip.as_view(value)) is not None}


class Unopened(Mapping[str, View]):
    """`views_of`, where a tensor that has a file of its own is opened when it is first asked for."""

    def __init__(self, state: Mapping[str, object]) -> None:
        self._state = {name: x for name, x in state.items() if isinstance(x, (View, torchzip.Deferred))}

    def __getitem__(self, name: str) -> View:
        if not isinstance(found := self._state[name], View):
            found = self._state[name] = found.view()
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._state

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)
