"""The folders and file names of a Megatron checkpoint."""

from __future__ import annotations

import re

from neuronpar import storage
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.formats import jsonfile
from neuronpar.layouts.base import Rank
from neuronpar.layouts.disk import Place
from neuronpar.models.config import CONFIG

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
BACKENDS = "metadata.json"
COMMON = "common.pt"
RANK_FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_\d{1,5}(_\d{1,5}){0,2}", re.ASCII)

_ITERATION = re.compile(r"release|iter_\d+")
_INDEX = ".metadata"
_READABLE = "only torch_dist and torch can be read. Have Megatron save it again with --ckpt-format torch_dist"


def rank_folder(rank: Rank, pp: int, ep: int) -> str:
    others = [f"_{index:03}" for index, size in ((rank.pp, pp), (rank.ep, ep)) if size > 1]
    return f"mp_rank_{rank.tp:02}{''.join(others)}"


def locate(path: str) -> Place | None:
    """Recognizes a run's folder, an iteration's, a rank's, or one of their files."""
    if storage.basename(path) in (TRACKER, COMMON, RANK_FILE, _INDEX) or path.endswith(".distcp"):
        path = storage.parent(path)
    if RANK_FOLDER.fullmatch(storage.basename(path)):
        path = storage.parent(path)
    names = storage.listdir(path) if storage.is_dir(path) else []
    if TRACKER in names or any(name.startswith("iter_") and _ITERATION.fullmatch(name) for name in names):
        return Place(path, path)
    if _INDEX in names or COMMON in names or any(map(RANK_FOLDER.fullmatch, names)):
        above = _ITERATION.fullmatch(storage.basename(path)) and CONFIG not in names
        return Place(storage.parent(path) if above else path, path)
    return None


def iteration(path: str) -> str:
    """The folder that the tracker file in `path` selects, or `path` if it is an iteration's own."""
    names = storage.listdir(path)
    saved = [name for name in names if _ITERATION.fullmatch(name)]
    instead = f"Give the path of an iteration's folder: {listing(saved)}" if saved else "It has no iteration"
    if TRACKER not in names:
        if saved:
            raise CheckpointError(f"{path} has no {TRACKER} to tell which save is complete. {instead}")
        return path
    text = storage.read_bytes(storage.join(path, TRACKER), 4096).decode("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", text):
        raise CheckpointError(
            f"{TRACKER} in {path} should hold a number or the word {RELEASE}, not '{plain(text[:40])}'. {instead}"
        )
    name = text if text == RELEASE else f"iter_{int(text):07}"
    if name not in saved:
        raise CheckpointError(f"{TRACKER} selects {name}, which {path} does not have. {instead}")
    return storage.join(path, name)


def is_distributed(path: str) -> bool:
    """Whether an iteration's folder is torch_dist and not legacy torch. Other formats are refused."""
    names = storage.listdir(path)
    if BACKENDS in names:
        backend = jsonfile.read(storage.join(path, BACKENDS)).get("sharded_backend")
        if backend != "torch_dist":
            raise CheckpointError(f"{path} is in the format {plain(str(backend))}; {_READABLE}")
        return True
    if any(map(RANK_FOLDER.fullmatch, names)):
        return False
    if _INDEX in names:
        raise CheckpointError(
            f"{path} has {_INDEX} but no {BACKENDS}, so its save did not finish, or it is in the format "
            f"torch_dcp or fsdp_dtensor; {_READABLE}"
        )
    raise CheckpointError(
        f"{path} has neither {BACKENDS} nor mp_rank_* folders, so its save did not finish. Use an earlier one"
    )
