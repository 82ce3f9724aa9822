"""From the path that a user gives to the checkpoint that it means."""

from __future__ import annotations

import os
from collections.abc import Sequence

from neuronpar import storage
from neuronpar.checkpoint import destination
from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts import LAYOUTS, HuggingFace, Layout
from neuronpar.layouts.base import Place
from neuronpar.layouts.huggingface.peft import PeftFolder
from neuronpar.layouts.neuron.lora import AdapterShards
from neuronpar.storage import hub, side_files

PathLike = str | os.PathLike[str]
Kind = type[Layout] | type[AdapterShards] | type[PeftFolder]
KINDS: tuple[Kind, ...] = (*LAYOUTS, PeftFolder, AdapterShards)
SHARDED = tuple(kind for kind in KINDS if kind not in (HuggingFace, PeftFolder))


def find(source: PathLike, kinds: Sequence[Kind] = KINDS) -> tuple[Kind, Place, list[str]]:
    """The checkpoint's kind and place, and notes on any choice that had to be made."""
    path = hub.resolve(source)
    destination.require_finished(path)
    found: dict[str, tuple[Kind, Place]] = {}
    for kind in kinds:
        if place := kind.locate(path):
            found.setdefault(place.weights, (kind, place))
    names = storage.listdir(path) if storage.is_dir(path) else []
    numbered = sorted((int(match[1]), name) for name in names if (match := side_files.STEP.fullmatch(name)))
    steps = [name for _, name in numbered]
    if found:
        (kind, place), *others = found.values()
        destination.require_finished(place.root)
        unread = [f"there are also {other.name} weights in {at.weights}, not read" for other, at in others]
        return (
            kind,
            place,
            unread + [f"reading the weights in {path} itself, not {listing(steps)}"] * bool(steps),
        )
    if steps:
        *earlier, latest = steps
        try:
            kind, place, notes = find(storage.join(path, latest), kinds)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. Earlier checkpoints there: {listing(earlier[::-1]) or 'none'}"
            ) from None
        return kind, place, [f"reading {latest}, the latest checkpoint in {path}", *notes]
    if HuggingFace not in kinds and (HuggingFace.locate(path) or PeftFolder.locate(path)):
        raise CheckpointError(
            f"{path} has no shards, and is in Hugging Face form already; `convert` rewrites it"
        )
    if destination.WORK in names:
        raise destination.unfinished(path)
    raise CheckpointError(
        f"{path} has no weights of a kind that is read here ({', '.join(kind.name for kind in kinds)})"
        + (f"; it has {listing(names)}" if names else "")
    )
