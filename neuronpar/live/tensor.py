"""Live tensors as the engine's sources and targets, wherever their bytes are."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy

from neuronpar import dtypes, ops
from neuronpar.ops.tensors import describe, empty, framework_of
from neuronpar.plan import Held, Memory, Piece, Shape, Source, View, row_major
from neuronpar.plan.boxes import Box, spans, split

_DEVICE_LOCK = threading.Lock()  # the engine reads on several threads, which not every back end allows


def is_meta(tensor: Any) -> bool:
    return bool(getattr(tensor, "is_meta", False))


def is_wrapper(tensor: Any) -> bool:
    """Whether a torch tensor is of a subclass that keeps its values in its own way."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_addressable(tensor: Any) -> bool:
    return isinstance(tensor, numpy.ndarray) or (tensor.is_cpu and not is_wrapper(tensor))


class Part:
    """A NumPy array or a torch tensor on any device, with the pieces that it holds.

    Plans refer to `view.store`, which `attach` can point at another tensor of the same `geometry`.
    """

    def __init__(self, name: str, tensor: Any, pieces: Sequence[Piece]) -> None:
        self.name, self.tensor, self.pieces = name, tensor, pieces
        self.addressable = is_addressable(tensor)
        self._store: Memory | Elements
        if self.addressable:
            address, self.dtype, self.shape, strides, _ = describe(tensor)
            self._store = Memory(name, address, tensor)
        else:
            self.dtype, self.shape = dtypes.parse(tensor.dtype), tuple(tensor.shape)
            self._store, strides = Elements(self), row_major(self.shape, self.dtype.size)
        self.view = View(self._store, 0, self.dtype, self.shape, strides)

    @property
    def geometry(self) -> tuple[object, ...]:
        return self.name, self.addressable, self.dtype, self.shape, self.view.strides, self.pieces

    @property
    def address(self) -> int:
        assert isinstance(self._store, Memory)
        return self._store.address

    def attach(self, other: Part | None) -> None:
        """None lets go of the tensor."""
        self.tensor = self._store.owner = other and other.tensor
        if isinstance(self._store, Memory):
            self._store.address = other.address if other else 0

    def raw(self, offset: int, size: int) -> Any:
        """A range of the tensor's own memory as an array of bytes; None unless that memory is row-major."""
        steps = zip(self.shape, self.view.strides, row_major(self.shape, self.dtype.size), strict=True)
        if not self.addressable or any(count > 1 and stride != dense for count, stride, dense in steps):
            return None
        return self.array(offset, (size,), (1,), 1)

    def array(self, offset: int, shape: Shape, strides: Shape, itemsize: int) -> Any:
        """An array of unsigned integers over this part's memory, which it keeps alive."""
        interface = {
            "version": 3,
            "data": (self.address + offset, False),
            "typestr": f"=u{itemsize}" if itemsize <= 8 else f"|V{itemsize}",
            "shape": shape,
            "strides": strides,
        }
        return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=self.tensor))

    def held(self, pieces: Sequence[Piece] | None = None) -> Held:
        return Held(self.name, self.view, self.pieces if pieces is None else pieces)


class Elements:
    """A part's bytes in row-major order, copied to the reader's buffer on demand."""

    request_size = 4 << 20  # a copy from a device costs a round trip

    def __init__(self, part: Part) -> None:
        self.name = part.name
        self.size = prod(part.shape) * part.dtype.size
        self.owner = part.tensor
        self._shape, self._itemsize = part.shape, part.dtype.size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        size = self._itemsize
        first, stop = offset // size, -(-(offset + len(buffer)) // size)
        if (stop - first) * size != len(buffer):
            whole = memoryview(bytearray((stop - first) * size))
            self.read_into(first * size, whole)
            buffer[:] = whole[offset % size :][: len(buffer)]
            return
        for box in spans(self._shape, first, stop):
            length = prod(box[1]) * size
            self._copy(box, buffer[:length])
            buffer = buffer[length:]

    def _copy(self, box: Box, buffer: memoryview) -> None:
        tensor = self.owner
        if framework_of(tensor) == "numpy":
            ops.copy(numpy.frombuffer(buffer, tensor.dtype).reshape(box[1]), tensor[(*slices(box), ...)])
            return
        import torch

        with _DEVICE_LOCK:
            torch.frombuffer(buffer, dtype=tensor.dtype).view(box[1]).copy_(tensor.detach()[slices(box)])


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, start + count) for start, count in zip(*box, strict=True))


def real_pieces(pieces: Iterable[Piece], shapes: Mapping[str, Shape]) -> Iterator[Piece]:
    """The pieces without their padding."""
    for piece in pieces:
        real, _ = split(piece, (0,) * len(piece.offset), shapes[piece.name])
        if real:
            yield real


def source_of(shapes: Mapping[str, Shape], parts: Iterable[Part]) -> Source:
    return Source(shapes, [part.held() for part in parts])


def await_devices(parts: Iterable[Part]) -> None:
    """Lets queued work finish, since the engine's threads are not on the caller's stream."""
    for device in {part.tensor.device for part in parts if not part.addressable}:
        backend = getattr(sys.modules["torch"], device.type, None)
        if hasattr(backend, "synchronize") and hasattr(backend, "Stream"):
            backend.synchronize(device)  # type: ignore[union-attr]


def snapshot(parts: Iterable[Part]) -> list[Part]:
    """Copies in host memory."""
    copies = []
    for part in parts:
        copies.append(Part(part.name, empty(part.shape, part.dtype), part.pieces))
        overwrite(copies[-1], part)
    return copies


def overwrite(copy: Part, part: Part) -> None:
    """Brings one of `snapshot`'s copies up to date."""
    if part.addressable:
        ops.copy(copy.tensor, part.tensor)
    else:
        Elements(part).read_into(0, copy.tensor.reshape(-1).view(numpy.uint8).data)
