"""The names of FSDP's rank files: verl's, and accelerate's where it is told not to use a distributed checkpoint."""

from __future__ import annotations

import re

from neuronpar import storage
from neuronpar.errors import CheckpointError, if_usable, listing
from neuronpar.formats import jsonfile
from neuronpar.layouts.disk import Place
from neuronpar.layouts.in_memory import place_in

SETTINGS = "fsdp_config.json"
LORA = "lora_train_meta.json"
_FILE = re.compile(
    r"(?P<stem>model_world_size_(?P<size>[1-9]\d{0,5})_rank_|pytorch_model_fsdp(_\d+)?_rank)"
    r"(?P<rank>\d{1,6})(?P<ending>\.pt|\.bin)",
    re.ASCII,
)


def locate(path: str) -> list[Place]:
    """A place's `weights` is one of the files, or the folder if that has several sets and does not say which."""
    if _FILE.fullmatch(storage.basename(path)):
        return [place_in(storage.parent(path), path)]
    sets = _sets(path) if storage.is_dir(path) else {}
    if len(sets) > 1:
        with if_usable(KeyError):
            stem = f"model_world_size_{jsonfile.read(storage.join(path, SETTINGS))['world_size']}_rank_"
            sets = {stem: sets[stem]}
    first, *others = list(sets.values()) or [""]
    return [place_in(path, path if others else storage.join(path, first))] if first else []


def _sets(folder: str) -> dict[str, str]:
    """The first file of each."""
    matches = filter(None, map(_FILE.fullmatch, reversed(storage.listdir(folder))))
    return {match["stem"]: match[0] for match in matches}


def beside(weights: str, kind: str) -> str:
    """A rank's file of another kind: "optim" or "extra_state"."""
    name = storage.basename(weights).replace("model_world", f"{kind}_world")
    return storage.join(
        storage.parent(weights), name.replace("pytorch_model_fsdp", kind.replace("optim", "optimizer"))
    )


def rank_files(weights: str) -> list[str]:
    """Their paths, in the order of the ranks."""
    if not (one := _FILE.fullmatch(storage.basename(weights))):
        raise CheckpointError(
            f"{weights} has the rank files of several saves, such as {listing(_sets(weights).values())}. Give the "
            "path of one file of the save to read"
        )
    folder = storage.parent(weights)
    matches = filter(None, map(_FILE.fullmatch, storage.listdir(folder)))
    present = {int(match["rank"]) for match in matches if match["stem"] == one["stem"]}
    size = int(one["size"] or max(present, default=0) + 1)
    names = [f"{one['stem']}{rank}{one['ending']}" for rank in range(size)]
    if missing := [name for rank, name in enumerate(names) if rank not in present]:
        raise CheckpointError(
            f"{folder} lacks {listing(missing)}. Each of the {size} ranks writes a file of its own; if they were "
            "on several machines, copy all into one folder"
        )
    return [storage.join(folder, name) for name in names]
