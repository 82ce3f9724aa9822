"""Undoing a write that was killed."""

from __future__ import annotations

import os

from neuronpar import storage
from neuronpar.checkpoint.destination import WORK, Destination
from neuronpar.checkpoint.find import PathLike


def recover(path: PathLike) -> bool:
    """Puts the folder `path` back as it was before a save or a conversion that did not finish.

    It returns whether there was such a write to undo. Nothing else may be writing to the folder.

    >>> npar.recover(npar.convert("examples/tiny-llama", "model").path)
    False
    """
    destination = Destination(os.fspath(path), (), (), overwrite=True, flush=True)
    if not storage.exists(storage.join(destination.root, WORK)):
        return False
    with destination.locked():
        destination.restore()
    return True
