"""Where bytes come from and go to, as the engine sees it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, Protocol

from neuronpar.dtypes import DType
from neuronpar.plan.piece import Piece, Shape, whole


class File(NamedTuple):
    """A local file, which the engine opens and reads by itself."""

    name: str  # its path
    size: int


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
    `request_size`, how many bytes are worth asking for at a time.
    """

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises. Keeps no view of it, since its memory is reused."""


class Writer(Protocol):
    """A file that Python writes, front to back. Exactly one of `close` and `abort` ends it."""

    @property
    def name(self) -> str: ...

    def write(self, data: memoryview) -> None:
        """Takes all of `data`, or raises. Keeps no view of it, since its memory is reused."""

    def close(self) -> None: ...

    def abort(self) -> None: ...


Store = File | Memory | Reader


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


def held_whole(name: str, view: View) -> Held:
    """A stored tensor that is all of the logical one of its name."""
    return Held(name, view, whole(name, view.shape).pieces)
