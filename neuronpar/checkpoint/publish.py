"""The last step of writing, after which the output counts."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress

from neuronpar import storage
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.destination import Destination
from neuronpar.dtypes import UINT8
from neuronpar.errors import OutputError, listing
from neuronpar.formats import limits
from neuronpar.plan import Entry, File, Frame, Reader, Slot, Source, View, whole
from neuronpar.units import format_size


def require_space(root: str, needed: int) -> None:
    free = storage.free_space(root)
    if free is not None and free < needed:
        raise OutputError(
            f"not enough disk space: the output needs {format_size(needed)}, and {root} has {format_size(free)} free"
        )


def intact(names: Iterable[str], blueprint: Blueprint, destination: Destination) -> set[str]:
    """Those of the named files that are staged at their full size."""

    def is_whole(name: str) -> bool:
        path = destination.path(name)
        return storage.is_file(path) and storage.open_store(path).size == blueprint.files[name].size

    known = [name for name in names if name in blueprint.files]
    sample = destination.path(known[-1]) if known else None
    return {name for name, ok in zip(known, storage.map_io(is_whole, known, sample), strict=True) if ok}


def publish(blueprint: Blueprint, destination: Destination, others_wrote: bool = True) -> None:
    """Adds the files that hold no tensors, and makes the whole the destination's content."""
    large = [name for name, frame in blueprint.files.items() if frame.slots and others_wrote]
    if others_wrote:
        destination.refresh()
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
        storage.write_bytes(destination.path(name), blueprint.files[name].data, destination.flush)

    source, frames = copies(blueprint)
    outputs = [(storage.sink(destination.path(name), frame.size), frame) for name, frame in frames.items()]
    if outputs:
        source.write(outputs, flush=destination.flush)
    storage.map_io(
        put, [n for n, frame in blueprint.files.items() if not frame.slots and n not in blueprint.markers]
    )
    for name in blueprint.markers:
        if not blueprint.files[name].slots:
            put(name)


def copies(blueprint: Blueprint) -> tuple[Source, dict[str, Frame]]:
    """The side files as the engine writes them, since some hold weights and may be large."""
    views, frames = {}, {}
    for name, path in blueprint.copies.items():
        store = storage.open_store(path)
        if name.endswith(".json") and (recoded := _as_utf8(store)):
            frames[name] = Frame(recoded)
        else:
            view = views[name] = View(store, 0, UINT8, (store.size,), (1,))
            frames[name] = Frame(
                b"", [Slot(Entry(name, UINT8, view.shape, whole(name, view.shape).pieces), 0)]
            )
    return Source.of(views), frames


def _as_utf8(store: File | Reader) -> bytes | None:
    """JSON in another encoding than plain UTF-8, which is all that transformers reads."""
    encoding = json.detect_encoding(storage.read_range(store, 0, min(store.size, 4)))
    with suppress(UnicodeError):
        if encoding != "utf-8":
            return storage.read_bytes(store.name, limits.JSON_BYTES).decode(encoding).encode()
    return None
