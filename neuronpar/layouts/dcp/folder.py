"""The folders and file names of a distributed checkpoint."""

from __future__ import annotations

import re

from neuronpar import storage
from neuronpar.formats import limits
from neuronpar.layouts.disk import Place
from neuronpar.layouts.in_memory import place_in
from neuronpar.models.config import CONFIG

INDEX = ".metadata"
LOOP = "dcp"  # among a run's facts, the values that its own loop saved
TRAINER = "pytorch_model_fsdp_0"  # where accelerate, and so the Trainer, keeps the model
OPTIMIZER = "optimizer_0"
ENDING = ".distcp"
_ACCELERATE = re.compile(r"pytorch_model_fsdp_\d+")


def is_accelerates(folder: str) -> bool:
    return bool(_ACCELERATE.fullmatch(storage.basename(folder)))


def optimizer_beside(folder: str) -> str:
    """Where accelerate keeps the optimizer of the model in `folder`."""
    if not is_accelerates(folder):
        return storage.join(folder, OPTIMIZER)
    return storage.join(storage.parent(folder), f"optimizer_{folder.rpartition('_')[2].rstrip('/')}")


def locate(path: str) -> list[Place]:
    """Recognizes the folder, one of its files, or the Trainer's around it. A place's `weights` is a file in it."""
    if storage.basename(path) == INDEX or path.endswith(ENDING):
        path = storage.parent(path)
    names = storage.listdir(path) if storage.is_dir(path) else []
    inner = [storage.join(path, name) for name in names if _ACCELERATE.fullmatch(name)]
    places = [place for folder in inner if storage.is_dir(folder) for place in locate(folder)]
    files = [name for name in names if name.endswith(ENDING)]
    if files or (INDEX in names and not places and storage.is_file(storage.join(path, INDEX))):
        root = storage.parent(path) if is_accelerates(path) and CONFIG not in names else path
        if places and INDEX in names:
            index = storage.read_bytes(storage.join(path, INDEX), limits.PICKLE_BYTES)
            places = [place for place in places if not _reaches(index, storage.parent(place.weights))]
        places.insert(0, place_in(root, storage.join(path, INDEX if INDEX in names else files[0])))
    return places


def _reaches(index: bytes, inner: str) -> bool:
    """Whether a folder's index names files of its subfolder, so that the two are one checkpoint."""
    return f"{storage.basename(inner)}/".encode() in index
