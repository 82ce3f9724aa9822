"""From the path that a user gives to the checkpoint that it means."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from neuronpar.errors import CheckpointError, listing
from neuronpar.formats import storage
from neuronpar.jobs import destination
from neuronpar.layouts import LAYOUTS, HuggingFace, Layout
from neuronpar.layouts.adapters.neuron import AdapterShards
from neuronpar.layouts.adapters.peft import PeftFolder
from neuronpar.layouts.base import Place
from neuronpar.models import hub

PathLike = str | os.PathLike[str]
Kind = type[Layout] | type[AdapterShards] | type[PeftFolder]
KINDS: tuple[Kind, ...] = (*LAYOUTS, PeftFolder, AdapterShards)
SHARDED = tuple(kind for kind in KINDS if kind not in (HuggingFace, PeftFolder))
_STEP = re.compile(r"(?:checkpoint|step)[-_](\d+)")


def find(source: PathLike, kinds: Sequence[Kind] = KINDS) -> tuple[Kind, Place, list[str]]:
    """The checkpoint's kind and place, and notes on any choice that had to be made."""
    path = hub.resolve(source)
    destination.require_finished(path)
    found: dict[str, tuple[Kind, Place]] = {}
    for kind in kinds:
        if place := kind.locate(path):
            found.setdefault(place.weights, (kind, place))
    if found:
        (kind, place), *others = found.values()
        destination.require_finished(place.root)
        return (
            kind,
            place,
            [f"there are also {other.name} weights in {at.weights}, not read" for other, at in others],
        )
    names = storage.listdir(path) if storage.is_dir(path) else []
    if steps := sorted((int(match[1]), name) for name in names if (match := _STEP.fullmatch(name))):
        kind, place, notes = find(storage.join(path, steps[-1][1]), kinds)
        return (
            kind,
            place,
            [f"reading {steps[-1][1]}, the latest of {len(steps)} checkpoints in {path}", *notes],
        )
    if destination.WORK in names:
        raise destination.unfinished(path)
    raise CheckpointError(
        f"{path} has no weights of a kind that is read here ({', '.join(kind.name for kind in kinds)})"
        + (f"; it has {listing(names)}" if names else "")
    )
