"""Cutting tensors into the chunks of a distributed checkpoint, and dealing those over its files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from operator import add

from neuronpar.formats.distcp import Chunk
from neuronpar.layouts.dcp import folder
from neuronpar.plan import Entry, Piece, Shape, crop
from neuronpar.plan.boxes import Box, chunks, split

Files = dict[str, list[Chunk]]
Holders = Mapping[str, Mapping[Box, int]]

# A rank loads the whole of each chunk that it needs a part of.
_CHUNK_BYTES = 32 << 20
_FILE_BYTES = 512 << 20
OBJECTS = f"__0_1{folder.ENDING}"


def dealt(entries: Mapping[str, Entry], holders: Holders) -> Files:
    """What lies in one rank's memory goes into files of that rank, which then needs nothing from the others."""
    files: dict[int | None, list[list[Chunk]]] = {} if holders else {None: [[]]}
    sizes: dict[int | None, int] = {}
    for key, entry in entries.items():
        for rank, offset, part in _as_held(entry, holders) or [(None, (0,) * len(entry.shape), entry)]:
            own = files.setdefault(rank, [[]])
            for chunk in _chunks(key, entry.shape, offset, part):
                if sizes.get(rank, 0) >= _FILE_BYTES:
                    own.append([])
                    sizes[rank] = 0
                own[-1].append(chunk)
                sizes[rank] = sizes.get(rank, 0) + chunk.entry.nbytes
    return {
        (f"__{index}_0" if rank is None else f"__{rank}_{index + 2}") + folder.ENDING: one
        for rank, own in files.items()
        for index, one in enumerate(own)
    }


def _as_held(entry: Entry, holders: Holders) -> Sequence[tuple[int | None, Shape, Entry]]:
    """The ranks' boxes of a stored tensor, or none unless they tile it."""
    found = []
    for piece in entry.pieces:
        if any(step != 1 for step in piece.steps):
            return []
        for box, rank in holders.get(piece.name, {}).items():
            if own := split(piece, *box)[0]:
                found.append((rank, own.at, _alone(entry, own)))
    return found if sum(prod(part.shape) for *_, part in found) == prod(entry.shape) else []


def _alone(entry: Entry, piece: Piece) -> Entry:
    extents = dict(zip(piece.axes, piece.extent, strict=True))
    shape = tuple(extents.get(axis, 1) for axis in range(len(entry.shape)))
    return entry._replace(shape=shape, pieces=[piece._replace(at=(0,) * len(shape))])


def _chunks(key: str, shape: Shape, start: Shape, entry: Entry) -> Iterator[Chunk]:
    if entry.nbytes <= _CHUNK_BYTES:
        yield Chunk(key, shape, start, entry)
        return
    for offset, extent in chunks(entry.shape, _CHUNK_BYTES // entry.dtype.size):
        part = entry._replace(shape=extent, pieces=crop(entry.pieces, offset, extent))
        yield Chunk(key, shape, tuple(map(add, start, offset)), part)
