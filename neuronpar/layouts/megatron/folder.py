"""The folders and file names of a Megatron checkpoint."""

from __future__ import annotations

import re

from neuronpar import storage
from neuronpar.errors import CheckpointError, if_usable, listing, plain
from neuronpar.formats import jsonfile, torchzip
from neuronpar.layouts.base import Rank
from neuronpar.layouts.disk import Place
from neuronpar.models.config import CONFIG

TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"  # Megatron-Bridge's, and Megatron-LM's from 0.21 on
STATE = "train_state.pt"
TOKENIZER = "tokenizer"
RELEASE = "release"
RUN_CONFIG = "run_config.yaml"
NEMO_WEIGHTS, NEMO_CONFIG = "model_weights", "model_config.yaml"  # side by side in a .nemo archive
NEMO_2_WEIGHTS, NEMO_2_CONFIG = "weights", "context/model.yaml"
BACKENDS = "metadata.json"
COMMON = "common.pt"
COMMON_STATE = "common_state/shard_0_1"  # the object that replaces that file from 0.19 on
RANK_FILE = "model_optim_rng.pt"
DISTRIBUTED = "distrib_optim.pt"
RANK_FOLDER = re.compile(r"mp_rank_\d{1,5}(_\d{1,5}){0,2}", re.ASCII)

_ITERATION = re.compile(r"release|iter_\d+")
_INDEX = ".metadata"
_FILES = (TRACKER, STATE_TRACKER, RUN_CONFIG, COMMON, RANK_FILE, _INDEX)
_READABLE = "only torch_dist and torch can be read. Have Megatron save it again with --ckpt-format torch_dist"

# What a save puts into an iteration's folder.
SAVED = (BACKENDS, COMMON, RUN_CONFIG, STATE, "*.distcp", "mp_rank_*")


def rank_folder(rank: Rank, pp: int, ep: int) -> str:
    others = [f"_{index:03}" for index, size in ((rank.pp, pp), (rank.ep, ep)) if size > 1]
    return f"mp_rank_{rank.tp:02}{''.join(others)}"


def of_iteration(iteration: int) -> str:
    return f"iter_{iteration:07}"


def locate(path: str) -> Place | None:
    """Recognizes a run's folder, an iteration's, a rank's, or one of their files."""
    if storage.basename(path) in _FILES or path.endswith(".distcp"):
        path = storage.parent(path)
    if RANK_FOLDER.fullmatch(storage.basename(path)):
        path = storage.parent(path)
    names = storage.listdir(path) if storage.is_dir(path) else []
    if _is_run(names):
        return Place(path, path, beside=_tokenizer(path))
    numbered = _ITERATION.fullmatch(storage.basename(path))
    # Every torch.distributed.checkpoint has the index, so that alone is no sign of Megatron.
    indexed = _INDEX in names and (numbered or BACKENDS in names or RUN_CONFIG in names)
    if indexed or COMMON in names or any(map(RANK_FOLDER.fullmatch, names)):
        root = storage.parent(path) if numbered and CONFIG not in names else path
        return Place(root, path, beside=_tokenizer(path))
    return None


def _is_run(names: list[str]) -> bool:
    saved = list(filter(_ITERATION.fullmatch, names))
    if TRACKER not in names and STATE_TRACKER not in names:
        return any(name != RELEASE for name in saved)
    # verl keeps a tracker of the same name for steps of its own.
    return bool(saved) or not any(name.startswith("global_step_") for name in names)


def _tokenizer(path: str) -> tuple[str, ...]:
    with if_usable():  # reading reports it, if this checkpoint is the one that gets read
        found = storage.join(iteration(path)[0], TOKENIZER)
        if storage.is_dir(found):
            return (found,)
    return ()


def iteration(path: str) -> tuple[str, list[str]]:
    """The folder that the trackers in `path` select, or `path` if it is an iteration's own; and warnings."""
    names = storage.listdir(path)
    saved = [name for name in names if _ITERATION.fullmatch(name)]
    instead = f"Give the path of an iteration's folder: {listing(saved)}" if saved else "It has no iteration"
    readers = {
        STATE_TRACKER: _selected_by_state,
        TRACKER: _selected_by_text,
    }  # in the order that Megatron tries
    try:
        selected = {name: read(storage.join(path, name)) for name, read in readers.items() if name in names}
    except CheckpointError as error:
        raise CheckpointError(f"{error}. {instead}") from None
    if not selected:
        if saved:
            raise CheckpointError(f"{path} has no {TRACKER} to tell which save is complete. {instead}")
        return path, []
    said = " and ".join(f"{tracker} selects {name}" for tracker, name in selected.items())
    chosen = next((name for name in selected.values() if name in saved), None)
    if chosen is None:
        raise CheckpointError(f"{said}, which {path} does not have. {instead}")
    warning = (
        f"in {path}, {said}. Megatron-Bridge and Megatron-LM 0.21 follow the first, and older releases the "
        f"second. {chosen} is read; for another iteration, give its folder"
    )
    return storage.join(path, chosen), [warning] if len(set(selected.values())) > 1 else []


def _selected_by_text(path: str) -> str:
    text = storage.read_bytes(path, 4096).decode("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", text):
        raise CheckpointError(f"{path} should hold a number or the word {RELEASE}, not '{plain(text[:40])}'")
    return text if text == RELEASE else of_iteration(int(text))


def _selected_by_state(path: str) -> str:
    state = torchzip.read(path)
    step, release = (
        _number(state.get(key)) if isinstance(state, dict) else None for key in ("step", "release")
    )
    if step is None:
        raise CheckpointError(f"{path} should hold a step, but does not")
    return RELEASE if release else of_iteration(step)


def _number(value: object) -> int | None:
    """An integer, or a tensor of one integer or truth value."""
    found = torchzip.number(value)
    return found if isinstance(found, int) and 0 <= found < 1 << 63 else None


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
