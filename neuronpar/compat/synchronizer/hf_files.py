"""The Hugging Face folder: its tensors under the model's names, and publishing new files in it."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from neuronpar import storage
from neuronpar.compat import transfer
from neuronpar.compat.synchronizer.hf_model import are_stacked_experts, expert_names, is_mixtral
from neuronpar.errors import CheckpointError
from neuronpar.formats import jsonfile, limits
from neuronpar.layouts.huggingface import files
from neuronpar.plan.stores import View
from neuronpar.storage import side_files


class MissingTensorError(CheckpointError, KeyError):
    """Pai's callers know this as a KeyError."""

    __str__ = Exception.__str__


def read(folder: str) -> tuple[dict[str, View], bool]:
    """The stored tensors, and whether they are in a lone model.safetensors."""
    start = files.choose(storage.listdir(folder))
    if not start:
        raise FileNotFoundError(f"{folder} has no weights: neither model.safetensors nor an index of files")
    return files.read(folder).views, start == [files.SINGLE["safetensors"]]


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
                views[f"{prefix}{expert}.{name}.weight"] = transfer.crop(view, (expert, rows))
    return views


def unfinished(folder: str, name: str) -> str:
    """Where a file is written, so that no loader takes it before all the others are whole."""
    return storage.join(folder, f".{name}.unfinished")


def clear(folder: str) -> None:
    """Removes an earlier model's weights, first the files from which a loader would start."""
    names = [name for name in storage.listdir(folder) if fnmatchcase(name, "model*.safetensors*")]
    for name in sorted(names, key=lambda name: "-of-" in name):
        storage.remove(storage.join(folder, name))


def publish(folder: str, names: Collection[str]) -> None:
    for name in names:
        storage.rename(unfinished(folder, name), storage.join(folder, name))


def copy_side_files(source: str, folder: str) -> None:
    """The config, tokenizer and code, so that `folder` loads with no further step."""
    for name, path in {
        "config.json": storage.join(source, "config.json"),
        **side_files.find([source]),
    }.items():
        target = storage.join(folder, name)
        if storage.is_file(path) and not (storage.is_file(target) and os.path.samefile(path, target)):
            storage.makedirs(storage.parent(target))
            data = storage.read_bytes(path, limits.JSON_BYTES)
            config = jsonfile.loads(data, path) if name == "config.json" else {}
            if config.pop("quantization_config", None):  # it described other weights than Megatron's
                data = jsonfile.dumps(config)
            storage.write_bytes(target, data)
