"""From the path that a user gives to the checkpoint that it means."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from neuronpar.errors import CheckpointError, listing
from neuronpar.formats import storage
from neuronpar.jobs import destination
from neuronpar.layouts import LAYOUTS, Layout
from neuronpar.layouts.base import Place
from neuronpar.models import hub

PathLike = str | os.PathLike[str]
_STEP = re.compile(r"(?:checkpoint|step)[-_](\d+)")


def find(
    source: PathLike, layouts: Sequence[type[Layout]] = LAYOUTS
) -> tuple[type[Layout], Place, list[str]]:
    """The checkpoint's layout and place, and notes on any choice that had to be made."""
    path = hub.resolve(source)
    destination.require_finished(path)
    found = [(layout, place) for layout in layouts if (place := layout.locate(path))]
    if found:
        (layout, place), *others = found
        destination.require_finished(place.root)
        notes = [
            f"{path} also has {other.name} weights, in {at.weights}; they were not read"
            for other, at in others
        ]
        return layout, place, notes
    names = storage.listdir(path) if storage.is_dir(path) else []
    if steps := sorted((int(match[1]), name) for name in names if (match := _STEP.fullmatch(name))):
        layout, place, notes = find(storage.join(path, steps[-1][1]), layouts)
        return (
            layout,
            place,
            [f"reading {steps[-1][1]}, the latest of {len(steps)} checkpoints in {path}", *notes],
        )
    if destination.WORK in names:
        raise destination.unfinished(path)
    raise CheckpointError(
        f"{path} is not a checkpoint in the {' or '.join(layout.name for layout in layouts)} layout: "
        + (f"it has {listing(names)}, but no weights" if names else "no weights were found there")
    )
