"""The checkpoint that a restarted job goes on from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from neuronpar import storage
from neuronpar.checkpoint import destination, optimizer, run_record, runs
from neuronpar.checkpoint.find import NoWeights, PathLike, find
from neuronpar.checkpoint.open import open_contents
from neuronpar.errors import CheckpointError, NoState, NoTable, ReadFailure, warn
from neuronpar.formats import torchzip
from neuronpar.layouts.optimizer import trainer_files

_NUMBERED = re.compile(r"(?:[^.].*?\D)??(\d{1,18})|.*\bstep=(\d{1,18})\b.*", re.ASCII)
_PARTS = re.compile(r"(pytorch_model_fsdp|optimizer)_\d+")  # of one checkpoint, as accelerate names them


def latest_checkpoint(run: PathLike) -> str | None:
    """The path of the newest complete checkpoint in the folder `run`, or None if there is none yet.

    The newest is the folder whose name ends in the highest number, as `step-1200` does; with no such folders,
    it is `run` itself. Only headers are read. A save that another trainer did not finish is passed over with
    a warning, and so are weights with no optimizer if an earlier checkpoint has one. Raises CheckpointError
    if the only checkpoint was being replaced, so that a job does not start afresh over what `recover` can put
    back.

    >>> for step in (9, 10):
    ...     _ = npar.convert("examples/tiny-llama", f"run/step-{step}")
    >>> npar.latest_checkpoint("run").endswith("step-10")
    True
    """
    root = os.fspath(run)
    if not storage.is_dir(root):
        return None
    bare: list[str] = []
    passed: list[str] = []
    paths = [*_numbered(root), root]
    for path in paths:
        try:
            if path == root and not _is_one(root):
                break
            if _has_optimizer(path):
                warn([*passed, *(f"passing over {one}, which has no optimizer's state" for one in bare)])
                return path
            bare.append(path)
        except ReadFailure:
            raise
        except CheckpointError as error:
            if destination.has_set_aside(path) or not storage.exists(storage.join(path, destination.WORK)):
                passed.append(f"passing over {path}: {error}")
    if not bare and (replaced := next(filter(destination.has_set_aside, paths), None)):
        raise destination.unfinished(replaced)
    warn(passed)
    return bare[0] if bare else None


def _numbered(root: str) -> Iterator[str]:
    matches = (_NUMBERED.fullmatch(name) for name in storage.listdir(root) if not _PARTS.fullmatch(name))
    found = sorted(((int(match[1] or match[2]), match[0]) for match in matches if match), reverse=True)
    return filter(storage.is_dir, (storage.join(root, name) for _, name in found))


def _is_one(root: str) -> bool:
    """Whether a folder that has no numbered checkpoints to offer is one itself."""
    if runs.steps(root, storage.listdir(root)):
        return False
    with suppress(NoWeights):
        return bool(find(root))
    return False


def _has_optimizer(path: str) -> bool:
    """Raises unless the checkpoint is complete."""
    present = storage.listdir(path)
    if (
        storage.basename(path).startswith("checkpoint-")
        and trainer_files.ARGUMENTS in present
        and trainer_files.STATE not in present
    ):
        raise CheckpointError(f"it has no {trainer_files.STATE}, which the Trainer writes last")
    if run_record.FOLDER in present and storage.exists(extra := storage.join(path, run_record.EXTRA)):
        torchzip.read(extra)
    with suppress(NoTable, NoState):  # which say nothing of whether the save finished
        return optimizer.read(open_contents(path, optimizer=None), tensors=True) is not None
    return True
