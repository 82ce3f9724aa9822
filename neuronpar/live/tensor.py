"""Live tensors as the engine's sources and targets, wherever their bytes are."""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from operator import add, mul
from types import SimpleNamespace
from typing import Any

import numpy

from neuronpar import dtypes, ops
from neuronpar.ops.tensors import describe, empty, framework_of
from neuronpar.plan import Held, Memory, Piece, Shape, Source, View, row_major
from neuronpar.plan.boxes import Box, read_elements, slices, split

_DEVICE_LOCK = threading.Lock()  # the engine reads on several threads, which not every back end allows


def is_meta(tensor: Any) -> bool:
    return bool(getattr(tensor, "is_meta", False))


def is_wrapper(tensor: Any) -> bool:
    """Whether a torch tensor is of a subclass that keeps its values in its own way."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_addressable(tensor: Any) -> bool:
    if isinstance(tensor, Computed):
        return False
    return isinstance(tensor, numpy.ndarray) or (tensor.is_cpu and not is_wrapper(tensor))


class Computed(ABC):
    """A tensor like the part `base`, whose values are worked out from that one's when they are read."""

    def __init__(self, base: Part) -> None:
        self.base, self.dtype, self.shape = base, base.dtype, base.shape

    @abstractmethod
    def write(self, box: Box, out: Any) -> None:
        """Into an array of the box's shape. Several threads may call it at once."""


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

    def held_alone(self, piece: Piece) -> Held:
        """One piece. If its bytes must be fetched or computed, the rest of its rows are not."""
        if self.addressable or set(piece.steps) != {1} or len(set(piece.axes)) < len(piece.axes):
            return self.held([piece])
        extents = dict(zip(piece.axes, piece.extent, strict=True))
        shape = tuple(extents.get(axis, 1) for axis in range(len(self.shape)))
        window = Elements(self, (piece.at, shape))
        view = View(window, 0, self.dtype, shape, row_major(shape, self.dtype.size))
        return Held(self.name, view, [piece._replace(at=(0,) * len(shape))])

    @property
    def in_memory(self) -> Part:
        """The part that its values come from."""
        return self.tensor.base if isinstance(self.tensor, Computed) else self


class Elements:
    """The bytes of a part, or of a box of it, in row-major order. They are copied to the reader on demand."""

    request_size = 4 << 20  # a copy from a device costs a round trip

    def __init__(self, part: Part, box: Box | None = None) -> None:
        self.name, self._dtype = part.name, part.dtype
        self._origin, self._shape = box or ((0,) * len(part.shape), part.shape)
        self.size = prod(self._shape) * part.dtype.size
        self.owner = None if box else part.tensor
        self._part = part if box else None  # which may be attached to another tensor

    def read_into(self, offset: int, buffer: memoryview) -> None:
        read_elements(self._shape, self._dtype.size, offset, buffer, self._copy)

    def _copy(self, box: Box, buffer: memoryview) -> None:
        box = tuple(map(add, box[0], self._origin)), box[1]
        tensor: Any = self._part.tensor if self._part else self.owner
        if isinstance(tensor, Computed):
            tensor.write(box, numpy.frombuffer(buffer, self._dtype.numpy()).reshape(box[1]))
        elif framework_of(tensor) == "numpy":
            ops.copy(numpy.frombuffer(buffer, tensor.dtype).reshape(box[1]), tensor[(*slices(box), ...)])
        else:
            import torch

            with _DEVICE_LOCK:
                torch.frombuffer(buffer, dtype=tensor.dtype).view(box[1]).copy_(tensor.detach()[slices(box)])


def box_of(part: Part, box: Box) -> Any:
    """As a NumPy array, which is a view if the part is in host memory."""
    if part.addressable:
        strides = part.view.strides
        return part.array(sum(map(mul, box[0], strides)), box[1], strides, part.dtype.size).view(
            part.dtype.numpy()
        )
    array = empty(box[1], part.dtype)
    Elements(part, box).read_into(0, array.reshape(-1).view(numpy.uint8).data)
    return array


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
    for device in {part.in_memory.tensor.device for part in parts if not part.in_memory.addressable}:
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
