"""The named tensors in what a torch file holds."""

from __future__ import annotations

from collections.abc import Mapping

from neuronpar.errors import CheckpointError
from neuronpar.formats import torchzip
from neuronpar.plan import View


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
