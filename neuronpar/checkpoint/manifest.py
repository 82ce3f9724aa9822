"""What a sharded layout has no place for, kept beside it so that the way back loses nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError, counted
from neuronpar.formats import jsonfile, safetensors
from neuronpar.layouts.disk import Output
from neuronpar.models import Model, Spelling
from neuronpar.plan import Entry, Frame, View

MANIFEST = "neuronpar.json"
EXTRAS = "neuronpar_extras.safetensors"
_VERSION = 1


def add(output: Output, model: Model, extras: Sequence[Entry]) -> None:
    """Adds no files at all for a model that the layout holds completely."""
    spelling = {} if model.spelling == model.usual_spelling else model.spelling._asdict()
    if not model.family.other_endings:
        spelling.pop("endings", None)
    recorded = {**spelling, **output.recorded}
    if recorded or extras:
        output.files[MANIFEST] = Frame(
            jsonfile.dumps({"format_version": _VERSION, "extras": bool(extras), **recorded})
        )
    if extras:
        output.files[EXTRAS] = safetensors.frame(extras)
        note = (
            f"{EXTRAS} keeps {counted(len(extras), 'tensor')} outside the language model, such as {extras[0].name}, "
            "whole until this is converted back"
        )
        output.notes = [*output.notes, note]


def spelled(model: Model, recorded: Mapping[str, Any]) -> Model:
    """In the spelling that it had before it went through another layout."""
    body, head, fused, listed = (recorded.get(name, own) for name, own in model.spelling._asdict().items())
    endings = (
        one for one in model.family.other_endings if isinstance(listed, (list, tuple)) and one in listed
    )
    return model.having(spelling=Spelling(str(body), str(head), bool(fused), tuple(endings)))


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
