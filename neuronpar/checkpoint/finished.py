"""Recognizing a conversion's own finished output, so that resuming it again succeeds."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from neuronpar import storage
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.destination import Destination
from neuronpar.checkpoint.journal import Progress
from neuronpar.checkpoint.publish import copies
from neuronpar.errors import OutputError
from neuronpar.layouts.contents import Contents
from neuronpar.plan import Limits
from neuronpar.ranks.team import Team


class _Differs(Exception):
    """A file is not what would be written."""


class _Comparer:
    """A writer that reads the file instead."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._store = storage.open_store(path)
        self._offset = 0

    def write(self, data: memoryview) -> None:
        if storage.read_range(self._store, self._offset, len(data)) != bytes(data):
            raise _Differs
        self._offset += len(data)

    def close(self) -> None:
        pass

    abort = close


def already_written(
    contents: Contents, blueprint: Blueprint, destination: Destination, limits: Limits, team: Team
) -> Progress | None:
    """None unless the destination holds, byte for byte, every file of the blueprint.

    A finished run leaves no journal, and names and sizes would also match another model of the same shape.
    """
    files = blueprint.files
    paths = {name: storage.join(destination.root, name) for name in (*files, *blueprint.copies)}

    def looks_finished() -> bool:
        source, copied = copies(blueprint)
        if not destination.is_finished() or not all(map(storage.is_file, paths.values())):
            return False
        if any(
            storage.open_store(paths[name]).size != frame.size for name, frame in (files | copied).items()
        ):
            return False
        try:
            source.write(
                [(partial(_Comparer, paths[name]), frame) for name, frame in copied.items()], flush=False
            )
        except _Differs:
            return False
        return True

    def compare() -> list[str] | None:
        own = team.share({name: frame.size for name, frame in files.items()})
        outputs = [(partial(_Comparer, paths[name]), files[name]) for name in own]
        try:
            return contents.source.write(outputs, team.watching(limits), flush=False).overflowed
        except _Differs:
            return None

    def tidy() -> None:
        with destination.locked(), suppress(OutputError):
            storage.remove(destination.work)

    if not team.lead(looks_finished) or None in (found := team.collect(compare)):
        return None
    team.lead(tidy)
    return Progress(set(paths), {name for names in found for name in names or ()})
