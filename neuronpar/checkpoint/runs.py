"""The folders that trainers put around a checkpoint: the run's, the step's and the role's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from neuronpar import storage
from neuronpar.layouts.neuron.folder import DEFAULT_ADAPTER

_STEP = re.compile(r"(?:checkpoint|step|global_step)[-_]?(\d{1,18})|.*--.*\bstep=(\d{1,18})\b.*")
_TRACKER = "latest_checkpointed_iteration.txt"  # verl's names the last step that was saved whole
# What leads to the weights, in order of preference: in NeMo's and torchtitan's runs, and in verl's steps.
_INNER = (
    "checkpoints", "checkpoint", "actor", "policy", "huggingface", "model", "dist_ckpt", "weights", "model_weights",
)  # fmt: skip
EXPORT = "huggingface"  # where verl may save a whole model too, beside its shards
_BESIDE = (EXPORT, "context")  # where verl and NeMo keep the config and the tokenizer


def steps(path: str, names: Sequence[str]) -> list[str]:
    """The checkpoints in a run's folder, ending with the one that counts as the latest."""
    found = sorted((int(m[1] or m[2]), name) for name in names if (m := _STEP.fullmatch(name)))
    found = [(step, name) for step, name in found if storage.is_dir(storage.join(path, name))]
    if _TRACKER in names and found:
        tracked = (
            storage.read_bytes(storage.join(path, _TRACKER), 4096).decode("utf-8-sig", "replace").strip()
        )
        found.sort(key=lambda one: str(one[0]) == tracked)
    return [name for _, name in found]


def inner(path: str, names: Sequence[str]) -> list[str]:
    return [name for name in _INNER if name in names and storage.is_dir(storage.join(path, name))]


def around(folder: str) -> Iterator[str]:
    """The folders that hold this one as their step, role or adapter, up to the run's."""
    while storage.basename(folder) in (*_INNER, DEFAULT_ADAPTER) or _STEP.fullmatch(storage.basename(folder)):
        if (parent := storage.parent(folder)) == folder:
            return
        yield (folder := parent)


def beside(root: str) -> list[str]:
    """The folders in which the trainer that wrote `root` keeps its config and tokenizer, if not there."""
    homes = [root, storage.parent(root)] if storage.basename(root) in ("dist_ckpt", "weights") else [root]
    found = []
    for folder in (storage.join(home, name) for home in homes for name in _BESIDE):
        if storage.is_dir(folder):
            below = (storage.join(folder, name) for name in storage.listdir(folder) if "tokenizer" in name)
            found += [*filter(storage.is_dir, below), folder]
    return found
