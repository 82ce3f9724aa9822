"""A message as the elements in which it differs from the previous one. csrc/core/delta.h has the encoding.

Everything here is a contiguous array of bytes. A delta carries the fingerprint of its result.
"""

from __future__ import annotations

from typing import Any

from neuronpar import _core

_WIDEST = 4  # bytes. Wider elements are compared in parts


def room(size: int) -> int:
    """The most bytes that the delta of a message can have."""
    return _core.delta_room(size)


def encode(new: Any, kept: Any, itemsize: int, out: Any, update: bool, threads: int | None = None) -> Any:
    """The part of `out` that now holds the delta from `kept` to `new`. With `update`, `kept` becomes `new`."""
    return out[: _core.find_delta(out, new, kept, min(itemsize, _WIDEST), update, threads or 0)]


def apply(encoded: Any, current: Any, itemsize: int, threads: int | None = None) -> tuple[int, bool]:
    """Changes `current`. Returns the encoding's length, and whether the result is the sender's message."""
    return _core.apply_delta(current, encoded, min(itemsize, _WIDEST), threads or 0)
