"""The last step of writing, after which the output counts."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress

from neuronpar import storage
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.destination import Destination
from neuronpar.errors import OutputError, listing
from neuronpar.formats import limits
from neuronpar.units import format_size


def require_space(root: str, needed: int) -> None:
    free = storage.free_space(root)
    if free is not None and free < needed:
        raise OutputError(
            f"not enough disk space: the output needs {format_size(needed)}, and {root} has {format_size(free)} free"
        )


def intact(names: Iterable[str], blueprint: Blueprint, destination: Destination) -> set[str]:
    """Those of the named files that are staged at their full size."""

    def whole(name: str) -> bool:
        path = destination.path(name)
        return storage.is_file(path) and storage.open_store(path).size == blueprint.files[name].size

    known = [name for name in names if name in blueprint.files]
    sample = destination.path(known[-1]) if known else None
    return {name for name, ok in zip(known, storage.map_io(whole, known, sample), strict=True) if ok}


def publish(blueprint: Blueprint, destination: Destination, others_wrote: bool = True) -> None:
    """Adds the files that hold no tensors, and makes the whole the destination's content."""
    large = [name for name, frame in blueprint.files.items() if frame.slots and others_wrote]
    if absent := sorted(set(large) - intact(large, blueprint, destination)):
        raise OutputError(
            f"other ranks wrote {listing(absent, 4)}, but this one cannot see them; {destination.root} must be "
            "on storage that all ranks share"
        )
    _write_the_rest(blueprint, destination)
    destination.publish()


def _write_the_rest(blueprint: Blueprint, destination: Destination) -> None:
    """Side files, metadata, and last of all the markers."""

    def put(name: str) -> None:
        copied = blueprint.copies.get(name)
        data = _side_file(copied) if copied else blueprint.files[name].data
        storage.write_bytes(destination.path(name), data, destination.flush)

    small = [name for name, frame in blueprint.files.items() if not frame.slots]
    storage.map_io(put, [name for name in (*blueprint.copies, *small) if name not in blueprint.markers])
    for name in blueprint.markers:
        if not blueprint.files[name].slots:
            put(name)


def _side_file(path: str) -> bytes:
    """A side file's bytes. JSON becomes plain UTF-8, which is all that transformers reads."""
    data = storage.read_bytes(path, limits.JSON_BYTES)
    if path.endswith(".json") and (encoding := json.detect_encoding(data)) != "utf-8":
        with suppress(UnicodeError):
            return data.decode(encoding).encode()
    return data
