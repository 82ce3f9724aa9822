"""The checkpoint that a restarted job goes on from."""

from __future__ import annotations

import os
import re

from neuronpar import storage
from neuronpar.checkpoint import destination, optimizer
from neuronpar.checkpoint.find import PathLike, find
from neuronpar.checkpoint.open import open_contents
from neuronpar.errors import CheckpointError, NoState, NoTable, ReadFailure, warn
from neuronpar.layouts.optimizer import trainer

_NUMBERED = re.compile(r"(?:[^.].*?\D)??(\d{1,18})|.*\bstep=(\d{1,18})\b.*", re.ASCII)


def latest_checkpoint(run: PathLike) -> str | None:
    """The path of the newest complete checkpoint in a run's folder, or None if there is none yet.

    The newest is the folder whose name ends in the highest number, as `step-1200` does; with no such folders, it is
    `run` itself. Only headers are read. A save that another trainer did not finish is passed over with a warning.
    """
    root = os.fspath(run)
    names = storage.listdir(root) if storage.is_dir(root) else []
    numbered = sorted(((int(m[1] or m[2]), m[0]) for m in map(_NUMBERED.fullmatch, names) if m), reverse=True)
    for path in filter(storage.is_dir, (storage.join(root, name) for _, name in numbered)):
        try:
            _require_complete(path)
            return path
        except ReadFailure:
            raise
        except CheckpointError as error:
            if not storage.exists(storage.join(path, destination.WORK)):
                warn([f"passing over {path}: {error}"])
    try:
        own = bool(names) and find(root).place.root.rstrip("/") == root.rstrip("/")
        if own:
            _require_complete(root)
    except ReadFailure:
        raise
    except CheckpointError:
        return None
    return root if own else None


def _require_complete(path: str) -> None:
    present = storage.listdir(path)
    if (
        storage.basename(path).startswith("checkpoint-")
        and trainer.ARGUMENTS in present
        and trainer.STATE not in present
    ):
        raise CheckpointError(f"it has no {trainer.STATE}, which the Trainer writes last")
    try:
        optimizer.read(open_contents(path, optimizer=None), tensors=False)
    except (NoTable, NoState):  # which say nothing of whether the save finished
        return
