"""What a sharded layout has no place for, kept beside it so that the way back loses nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError
from neuronpar.formats import jsonfile, safetensors
from neuronpar.plan import Entry, Frame, View

MANIFEST = "neuronpar.json"
EXTRAS = "neuronpar_extras.safetensors"
_VERSION = 1


def frames(recorded: Mapping[str, Any], extras: Sequence[Entry]) -> dict[str, Frame]:
    """No files at all for a model that the layout holds completely."""
    if not recorded and not extras:
        return {}
    files = {
        MANIFEST: Frame(jsonfile.dumps({"format_version": _VERSION, "extras": bool(extras), **recorded}))
    }
    return {**files, EXTRAS: safetensors.frame(extras)} if extras else files


def read(root: str) -> tuple[dict[str, Any], dict[str, View]]:
    """The recorded facts, and the tensors from outside the language model."""
    path = storage.join(root, MANIFEST)
    if not storage.exists(path):
        return {}, {}
    recorded = jsonfile.read(path)
    version = recorded.pop("format_version", None)
    if version != _VERSION:
        raise CheckpointError(
            f"{path} has format_version {version!r}, and this neuronpar reads {_VERSION}; upgrade it"
        )
    return recorded, safetensors.read(storage.join(root, EXTRAS)) if recorded.pop("extras", False) else {}
