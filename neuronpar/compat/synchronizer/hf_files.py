"""The Hugging Face folder: its tensors under the model's names, and its config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar import storage
from neuronpar.compat.synchronizer.hf_model import are_stacked_experts, expert_names, is_mixtral
from neuronpar.errors import CheckpointError
from neuronpar.formats import jsonfile
from neuronpar.layouts.huggingface import files
from neuronpar.layouts.huggingface.folder import choose
from neuronpar.models.config import CONFIG, amended
from neuronpar.plan.stores import View, sliced


class MissingTensorError(CheckpointError, KeyError):
    """Pai's callers know this as a KeyError."""

    __str__ = Exception.__str__


def read(folder: str) -> tuple[dict[str, View], bool]:
    """The stored tensors, and whether they are in a lone model.safetensors."""
    start = choose(storage.listdir(folder))
    if not start:
        raise FileNotFoundError(f"{folder} has no weights: neither model.safetensors nor an index of files")
    return files.read(folder).views, start == ["model.safetensors"]


def by_model_name(stored: Mapping[str, View], model: Any) -> dict[str, View]:
    """Adds each expert of a checkpoint that stacks them, under the names of `unfuse_experts`."""
    mixtral = is_mixtral(model)
    views = {key.replace(".mlp.", ".block_sparse_moe.") if mixtral else key: stored[key] for key in stored}
    for key, gate_up in list(views.items()):
        prefix = key.removesuffix("gate_up_proj")
        down = views.get(prefix + "down_proj")
        if down is None or not are_stacked_experts(gate_up.shape, down.shape):
            continue
        experts, _, width = down.shape
        sources = ((gate_up, slice(width)), (gate_up, slice(width, None)), (down, slice(None)))
        for expert in range(experts):
            for name, (view, rows) in zip(expert_names(model), sources, strict=True):
                views[f"{prefix}{expert}.{name}.weight"] = sliced(view, (expert, rows))
    return views


def config_of(folder: str) -> dict[str, Any]:
    """Without any quantization, which described other weights than Megatron's."""
    path = storage.join(folder, CONFIG)
    return amended(jsonfile.read(path), quantization_config=None) if storage.is_file(path) else {}
