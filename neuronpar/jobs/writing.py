"""Writing a blueprint's files into a destination."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from neuronpar.errors import OutputError
from neuronpar.formats import storage
from neuronpar.jobs.blueprint import Blueprint
from neuronpar.jobs.casting import Casting
from neuronpar.jobs.contents import Inconsistent
from neuronpar.jobs.destination import Destination
from neuronpar.jobs.journal import Journal
from neuronpar.models import side_files
from neuronpar.plan import Limits
from neuronpar.units import format_size

_WORTH_A_BATCH = 64 << 20  # bytes


class Written(NamedTuple):
    resumed_files: int
    overflowed: list[str]


def write(
    casting: Casting,
    blueprint: Blueprint,
    destination: Destination,
    identity: Mapping[str, Any],
    limits: Limits,
    resume: bool,
) -> Written:
    """Writes and publishes the output. After a failure, finished files stay hidden for a later resume."""
    journal = Journal(destination.work, destination.flush)
    with destination.locked():
        resuming = resume and journal.matches(identity)
        journal.has_progress = resuming
        try:
            destination.prepare(keep=resuming)
            done = intact(journal.finished(), blueprint, destination) if resuming else set()
            if not resuming:
                journal.start(identity)
            names = [name for name, frame in blueprint.files.items() if frame.slots and name not in done]
            if resuming:
                for name in names:
                    storage.remove(destination.path(name))
            require_space(destination.root, sum(blueprint.files[name].size for name in names))
            overflowed = _write_tensors(casting, blueprint, names, destination, journal, limits)
            if identity["source"] != casting.weights.stamp():
                raise Inconsistent(
                    f"the files in {casting.weights.root} changed while they were read; run again"
                )
            write_the_rest(blueprint, destination)
            destination.publish()
        except BaseException as error:
            with suppress(OutputError):
                journal.write()
            if isinstance(error, Inconsistent) or not journal.has_progress:
                destination.discard()
            raise
    return Written(len(done), overflowed)


def require_space(root: str, needed: int) -> None:
    free = storage.free_space(root)
    if free is not None and free < needed:
        raise OutputError(
            f"not enough disk space: the output needs {format_size(needed)}, and {root} has {format_size(free)} free"
        )


def intact(names: Iterable[str], blueprint: Blueprint, destination: Destination) -> set[str]:
    """Those of the journal's files that are still there at their full size."""

    def whole(name: str) -> bool:
        path = destination.path(name)
        return storage.is_file(path) and storage.open_store(path).size == blueprint.files[name].size

    known = [name for name in names if name in blueprint.files]
    return {name for name, ok in zip(known, storage.map_io(whole, known), strict=True) if ok}


def _write_tensors(
    casting: Casting,
    blueprint: Blueprint,
    names: list[str],
    destination: Destination,
    journal: Journal,
    limits: Limits,
) -> list[str]:
    frames = [blueprint.files[name] for name in names]
    sizes = [frame.size for frame in frames]
    sinks = [storage.sink(destination.path(name), size) for name, size in zip(names, sizes, strict=True)]
    outcome = casting.source().write(
        list(zip(sinks, frames, strict=True)),
        limits,
        flush=destination.flush,
        finished=lambda i: journal.add(names[i], urgent=sizes[i] >= _WORTH_A_BATCH),
    )
    casting.weights.require_agreement(outcome.differences)
    return list(outcome.overflowed)


def write_the_rest(blueprint: Blueprint, destination: Destination) -> None:
    """Side files, metadata, and last of all the markers."""

    def put(name: str) -> None:
        copied = blueprint.copies.get(name)
        data = side_files.read(copied) if copied else blueprint.files[name].data
        storage.write_bytes(destination.path(name), data, destination.flush)

    small = [name for name, frame in blueprint.files.items() if not frame.slots]
    storage.map_io(put, [name for name in (*blueprint.copies, *small) if name not in blueprint.markers])
    for name in blueprint.markers:
        if not blueprint.files[name].slots:
            put(name)
