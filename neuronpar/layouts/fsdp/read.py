"""Joining the ranks' state dicts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError, listing
from neuronpar.formats import jsonfile, torchzip
from neuronpar.formats.state_dicts import state_dict
from neuronpar.layouts.fsdp import folder
from neuronpar.layouts.fsdp.pickled import joined
from neuronpar.models.config import ADAPTER_CONFIG
from neuronpar.plan import View
from neuronpar.plan.chunked import Stored


def weights(files: Sequence[str]) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors by name, and the reason for leaving out each other entry."""
    states = storage.map_io(lambda file: state_dict(torchzip.read(file), file), files, files[-1])
    for file, state in zip(files, states, strict=True):
        if odd := sorted(state.keys() ^ states[0].keys()):
            raise CheckpointError(
                f"only one of {files[0]} and {storage.basename(file)} has {listing(odd, 4)}. Are they from "
                "different runs, or from stages of a pipeline, which is not supported?"
            )
    tensors, left_out = {}, {}
    for name, value in states[0].items():
        if isinstance(value, (torchzip.Deferred, View)):
            tensors[name] = joined(
                name, {file: state[name] for file, state in zip(files, states, strict=True)}
            )
        else:
            left_out[name] = "not a tensor"
    if not tensors:
        raise CheckpointError(f"{files[0]} holds no tensors")
    return tensors, left_out


def lora_config(root: str, names: Collection[str]) -> dict[str, Any] | None:
    """An adapter's config from what verl keeps of it: PEFT's own file, or only the rank and alpha."""
    modules = {name.partition(".lora_")[0].rpartition(".")[2] for name in names if ".lora_" in name}
    if not modules:
        return None
    if storage.exists(path := storage.join(root, "lora_adapter", ADAPTER_CONFIG)):
        return jsonfile.read(path)
    if not storage.exists(path := storage.join(root, folder.LORA)):
        return None
    saved = jsonfile.read(path)
    if lacking := [key for key in ("r", "lora_alpha") if not saved.get(key)]:
        raise CheckpointError(f"{path} gives no {lacking[0]}; add the run's")
    return {"peft_type": "LORA", **saved, "target_modules": sorted(modules)}
