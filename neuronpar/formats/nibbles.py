"""Weights of four bits, two to a byte with the first in the low half. FP8 holds each of their values exactly."""

from __future__ import annotations

from neuronpar.dtypes import FLOAT8_E4M3FN
from neuronpar.plan import Shape, View, row_major
from neuronpar.plan.stores import Unpacked

# For each code, the same number as float8_e4m3fn.
E2M1 = bytes.fromhex("00 30 38 3c 40 44 48 4c 80 b0 b8 bc c0 c4 c8 cc")  # 0 to 6, and their negatives
OFFSET_INT4 = bytes.fromhex("d0 ce cc ca c8 c4 c0 b8 00 38 40 44 48 4a 4c 4e")  # -8 to 7


def unpacked(packed: View, store: Unpacked, shape: Shape) -> View:
    """The elements of a row-major tensor. Its rows may have more room than `shape` takes."""
    room = 2 * packed.strides[len(shape) - 2]
    return View(store, 2 * packed.offset, FLOAT8_E4M3FN, shape, row_major((*shape[:-1], room), 1))
