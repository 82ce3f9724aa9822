"""Checking that what was opened is one checkpoint, and not parts of one and of its replacement."""

from __future__ import annotations

from neuronpar import storage
from neuronpar.checkpoint import destination
from neuronpar.errors import Changed
from neuronpar.layouts.contents import Contents
from neuronpar.models.config import ADAPTER_CONFIG, CONFIG
from neuronpar.plan import File
from neuronpar.plan.changes import require_unchanged


def configs(root: str) -> list[object]:
    """What `require_steady` needs from before anything is read."""
    paths = filter(storage.is_file, (storage.join(root, name) for name in (CONFIG, ADAPTER_CONFIG)))
    return [storage.stamp(path) for path in paths]


def require_steady(contents: Contents, before: list[object]) -> None:
    """A replacement is either still under way, and then flagged, or has changed a file that was opened before it."""
    destination.require_finished(contents.root)
    stores = dict.fromkeys(held.view.store for held in (*contents.held, *contents.head_copies))
    # Asking about a remote file is slow, and reading it notices a change anyway.
    require_unchanged([store for store in stores if isinstance(store, File)])
    if configs(contents.root) != before:
        raise Changed(f"the config in {contents.root} changed while the checkpoint was opened; run again")
