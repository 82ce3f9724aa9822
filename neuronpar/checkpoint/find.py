"""From the path that a user gives to the checkpoint that it means."""

from __future__ import annotations

import os
from typing import NamedTuple

from neuronpar import storage
from neuronpar.checkpoint import destination
from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts import LAYOUTS, OnDisk
from neuronpar.layouts.disk import Place
from neuronpar.storage import hub, side_files

PathLike = str | os.PathLike[str]


class Found(NamedTuple):
    layout: type[OnDisk]
    place: Place
    notes: list[str]  # on any choice that had to be made


def find(source: PathLike, sharded: bool = False) -> Found:
    """With `sharded`, Hugging Face's files are passed over."""
    path = hub.resolve(source)
    destination.require_finished(path)
    every = [Found(layout, place, []) for layout in LAYOUTS.values() for place in layout.locate(path)]
    wanted = [one for one in every if not (sharded and one.layout.name == "hf")]
    known = sorted((one for one in wanted if not one.place.bare), key=lambda one: bool(one.place.adapter))
    names = storage.listdir(path) if storage.is_dir(path) else []
    numbered = sorted((int(match[1]), name) for name in names if (match := side_files.STEP.fullmatch(name)))
    steps = [name for _, name in numbered]
    if known or (wanted and not steps):
        first, *others = known or wanted
        destination.require_finished(first.place.root)
        for layout, place, _ in others:
            kind = "adapter weights" if place.adapter else "weights"
            first.notes.append(f"there are also {layout.name} {kind} in {place.weights}, not read")
        if steps:
            first.notes.append(f"reading the weights in {path} itself, not {listing(steps)}")
        return first
    if steps:
        *earlier, latest = steps
        try:
            found = find(storage.join(path, latest), sharded)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. Earlier checkpoints there: {listing(earlier[::-1]) or 'none'}"
            ) from None
        return found._replace(notes=[f"reading {latest}, the latest checkpoint in {path}", *found.notes])
    if every:
        raise CheckpointError(
            f"{path} has no shards, and is in Hugging Face form already; `convert` rewrites it"
        )
    if destination.WORK in names:
        raise destination.unfinished(path)
    advice = f"; it has {listing(names)}. If one of those holds the weights, give its path" if names else ""
    raise CheckpointError(f"{path} has no weights of a kind that is read here ({', '.join(LAYOUTS)}){advice}")
