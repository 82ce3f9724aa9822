"""Weights of four bits, two to a byte with the first in the low half. FP8 holds each of their values exactly."""

from __future__ import annotations

from neuronpar import _core, storage
from neuronpar.dtypes import FLOAT8_E4M3FN
from neuronpar.plan import File, Reader, Shape, View, row_major

# For each code, the same number as float8_e4m3fn.
E2M1 = bytes.fromhex("00 30 38 3c 40 44 48 4c 80 b0 b8 bc c0 c4 c8 cc")  # 0 to 6, and their negatives
OFFSET_INT4 = bytes.fromhex("d0 ce cc ca c8 c4 c0 b8 00 38 40 44 48 4a 4c 4e")  # -8 to 7


class Unpacked:
    """A file as if each of its bytes were two."""

    def __init__(self, store: File | Reader, codes: bytes) -> None:
        self.name, self.size = store.name, 2 * store.size
        self._store, self._codes = store, codes
        if size := getattr(store, "request_size", None):
            self.request_size = 2 * size

    def changed(self) -> bool:
        changed = getattr(self._store, "changed", None)
        return bool(changed and changed())

    def read_into(self, offset: int, buffer: memoryview) -> None:
        packed = storage.read_range(self._store, offset // 2, (offset + len(buffer) + 1) // 2 - offset // 2)
        buffer[:] = memoryview(_core.unpack_nibbles(packed, self._codes))[offset % 2 :][: len(buffer)]


def unpacked(packed: View, store: Unpacked, shape: Shape) -> View:
    """The elements of a row-major tensor. Its rows may have more room than `shape` takes."""
    room = 2 * packed.strides[len(shape) - 2]
    return View(store, 2 * packed.offset, FLOAT8_E4M3FN, shape, row_major((*shape[:-1], room), 1))
