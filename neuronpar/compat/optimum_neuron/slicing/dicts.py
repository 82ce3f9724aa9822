"""Takes a state dict through a spec's table, in either direction."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import torch

from neuronpar.compat.optimum_neuron.slicing.blocks import Fusion
from neuronpar.errors import CheckpointError, LayoutError, listing

Tensors: TypeAlias = dict[str, torch.Tensor]
ByRank: TypeAlias = Mapping[str, Sequence[torch.Tensor]]  # by name, then by TP rank

_ADAPTER = re.compile(r"(\.lora_(?:embedding_)?[AB])\.(\w+)")


def saved_name(live: str) -> str:
    """A parameter's name as files have it, without its adapter's."""
    return _ADAPTER.sub(r"\1", live)


def adapter_of(live: str) -> str | None:
    match = _ADAPTER.search(live)
    return match and match[2]


def cut(table: Iterable[Fusion], state: Tensors, waiting: Tensors, rank: int, live: Collection[str]) -> None:
    """Replaces full tensors in `state` with the rank's. `live` names the parameters of the model.

    A base weight whose fellows are in a later file moves to `waiting`. An adapter is one file, so any of its
    tensors that cannot be placed is an error: PEFT would load the rest and carry on.
    """
    local, fused = {}, set()
    for stored in table:
        if not any(name in state for name in stored.sources):
            continue
        if _is_lora(stored.name):
            _check_adapter(stored, state, live)
            fused |= {
                f"{name.partition('.lora_')[0]}.lora_" for name in stored.sources if name != stored.name
            }
        waiting.update({name: state.pop(name) for name in stored.sources if name in state})
        if all(name in waiting for name in stored.sources):
            local[stored.name] = stored.local({name: waiting.pop(name) for name in stored.sources}, rank)
    if rest := [name for name in state if name.startswith(tuple(fused))]:
        raise LayoutError(
            f"a fused layer has no place for {listing(rest)}; "
            "fold the adapter into its base with PEFT's merge_and_unload() instead"
        )
    state.update(local)


def _check_adapter(stored: Fusion, state: Tensors, live: Collection[str]) -> None:
    present = [name for name in stored.sources if name in state]
    if absent := [name for name in stored.sources if name not in state]:
        raise LayoutError(
            f"Neuron fuses layers into {stored.name}, and the adapter has {listing(present)} but not "
            f"{listing(absent)}; fold it into its base with `neuronpar convert --merge-adapter` instead"
        )
    if stored.name not in map(saved_name, live):
        raise LayoutError(
            f"the adapter has {listing(present)}, but the model has no {stored.name}; "
            "target_modules must list the layers by their last names, such as q_proj. If it does, fold the "
            "adapter into its base with PEFT's merge_and_unload() instead"
        )


def merge(table: Iterable[Fusion], shards: ByRank, listed: Iterable[str]) -> tuple[Tensors, list[str]]:
    """The full tensors, and which of the `listed` parameters they use up."""
    live: dict[str, list[str]] = {}
    for name in listed:
        live.setdefault(saved_name(name), []).append(name)
    # An adapter's shards hold no base weights, and only the layers that it targets.
    is_adapter = any(_is_lora(name) for name in shards)
    full, used = {}, []
    for stored in table:
        if stored.name in shards and stored.name in live:
            full.update(stored.full(shards[stored.name]))
            used += live[stored.name]
        elif not is_adapter and not _is_lora(stored.name):
            where = "parameters of this stage" if stored.name in shards else "shards"
            raise CheckpointError(f"a spec needs {stored.name}, which is not among the {where}")
    return full, used


def _is_lora(name: str) -> bool:
    return ".lora_" in name
