"""Where bytes come from and go to, as the engine sees it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple, Protocol

from neuronpar.dtypes import UINT8, DType
from neuronpar.errors import CheckpointError, plain
from neuronpar.plan.piece import Piece, Shape, whole


class File(NamedTuple):
    """A local file, which the engine opens and reads by itself."""

    name: str  # its path
    size: int
    # When its content and its inode last changed. The second cannot be set, so a copy that keeps times shows.
    times: tuple[int, int] | None = None

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> File:
        return cls(path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))

    def changed(self) -> bool:
        """Whether the path now leads to other bytes than when it was opened."""
        try:
            return self.times is not None and self != File.of(self.name, os.stat(self.name))
        except OSError:
            return True


class Memory:
    """Memory of this process, starting at `address`. `owner` keeps it alive."""

    __slots__ = ("address", "name", "owner")

    def __init__(self, name: str, address: int, owner: object) -> None:
        self.name = name
        self.address = address
        self.owner = owner


class Reader(Protocol):
    """Bytes that Python supplies: a remote object, or a tensor computed on demand.

    The engine's threads call it concurrently. One for which each call is slow says, in an attribute
    `request_size`, how many bytes are worth asking for at a time. One that can be replaced without a
    read noticing has a method `changed`, as a File does.
    """

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises. Keeps no view of it, since its memory is reused."""


class Unpacked:
    """A store as if each of its bytes were two: the `codes` of its low and its high half. The engine unpacks it."""

    def __init__(self, packed: File | Reader, codes: bytes) -> None:
        self.name, self.size = packed.name, 2 * packed.size
        self.packed, self.codes = packed, codes
        self.request_size = 2 * getattr(packed, "request_size", 0)

    def changed(self) -> bool:
        changed = getattr(self.packed, "changed", None)
        return bool(changed and changed())


class Unreadable(NamedTuple):
    """The store of a tensor that has a name but no bytes that we can read. It can only be dropped."""

    name: str  # of its file
    what: str
    size: int = 0

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise CheckpointError(f"{self.name} holds a tensor that is {self.what}, which is not supported")

    def view(self) -> View:
        return View(self, 0, UINT8, (), ())


@dataclass(frozen=True)
class Unopened:
    """The store of a tensor that is known from an index alone, for a caller that will not read it."""

    name: str  # of its folder
    size: int
    computed = True  # so its name is no file's

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise AssertionError(f"{self.name} was opened only to be described")


class Writer(Protocol):
    """A file that Python writes, front to back. Exactly one of `close` and `abort` ends it."""

    @property
    def name(self) -> str: ...

    def write(self, data: memoryview) -> None:
        """Takes all of `data`, or raises. Keeps no view of it, since its memory is reused."""

    def close(self) -> None: ...

    def abort(self) -> None: ...


Store = File | Memory | Reader | Unpacked


class Checksum(NamedTuple):
    """The CRC-32 of a range of a store, checked by any run that reads the whole range."""

    offset: int
    size: int
    crc: int


class Scale(NamedTuple):
    """One factor for each `block` of a quantized matrix; reading the matrix multiplies by it."""

    view: View
    block: tuple[int, int]


class View(NamedTuple):
    """The bytes of a stored tensor."""

    store: Store
    offset: int  # bytes from the start of the store
    dtype: DType
    shape: Shape
    strides: Shape  # bytes
    checksum: Checksum | None = None
    scale: Scale | None = None


@lru_cache(maxsize=1024)
def row_major(shape: Shape, itemsize: int) -> Shape:
    """The byte strides of a contiguous tensor."""
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return tuple(reversed(strides))


class Held(NamedTuple):
    """A stored tensor that has bytes, with the pieces that it holds."""

    name: str
    view: View
    pieces: Sequence[Piece]


class Entry(NamedTuple):
    """A stored tensor to be written, row-major."""

    name: str
    dtype: DType
    shape: Shape
    pieces: Sequence[Piece]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size


class Slot(NamedTuple):
    """The place of an entry's bytes in a frame."""

    entry: Entry
    position: int  # the bytes go in front of frame[position]
    crc_at: Shape = ()  # positions in the frame, from `position` on, that receive their CRC-32


class Frame(NamedTuple):
    """A file to be written: every byte of it that is not tensor data, and the slots in file order."""

    data: bytes
    slots: Sequence[Slot] = ()

    @property
    def size(self) -> int:
        """The bytes of the whole file."""
        return len(self.data) + sum(slot.entry.nbytes for slot in self.slots)


def sliced(view: View, index: Sequence[int | slice]) -> View:
    """`view[index]`, as for an array."""
    offset, shape, strides = view.offset, [], []
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        taken = range(size)[index[axis] if axis < len(index) else slice(None)]
        if isinstance(taken, range):
            shape.append(len(taken))
            strides.append(stride * taken.step)
        offset += stride * (taken.start if isinstance(taken, range) else taken)
    return view._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))


def require_readable(name: str, view: View) -> None:
    if isinstance(view.store, Unreadable):
        raise CheckpointError(
            f"{plain(name)} in {view.store.name} is {view.store.what}, which is not supported. Save it as a plain "
            f"tensor or, if the model works without it, leave it out with --drop {shlex.quote(plain(name))} "
            "(drop= in Python)"
        )


def held_whole(name: str, view: View) -> Held:
    """A stored tensor that is all of the logical one of its name."""
    return Held(name, view, whole(name, view.shape).pieces)
