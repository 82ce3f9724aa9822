"""A message as the elements in which it differs from the previous one.

Elements are compared by their bits. The encoding is the number that changed and the fingerprint of the whole
message, as uint64; then their values, the low 16 bits of their positions, and for each block of 2**16
positions how many lie before its end, as uint32. A count of `_WHOLE` means that the message itself follows.
"""

from __future__ import annotations

from typing import Any

import numpy

from neuronpar import ops

HEADER = 16  # bytes
_WHOLE = 2**64 - 1
_BLOCK = 1 << 16


def encode(new: Any, old: Any, itemsize: int, out: Any) -> Any:
    """Takes and returns arrays of bytes. `out` has room for `new` and a header."""
    values, before = _elements(new, itemsize), _elements(old, itemsize)
    header, body = out[:HEADER].view(numpy.uint64), out[HEADER:]
    header[1] = ops.fingerprint(values)
    changed = values != before
    count = int(numpy.count_nonzero(changed))
    sizes = _sizes(count, values)
    if sum(sizes) >= len(new):
        header[0] = _WHOLE
        body[: len(new)] = new
        return out[: HEADER + len(new)]
    header[0] = count
    positions = numpy.flatnonzero(changed)
    kept, low, ends = _fields(body, sizes, values)
    kept[:] = values.take(positions)
    low[:] = positions  # the cast keeps the low bits
    ends[:] = numpy.searchsorted(positions, numpy.arange(1, len(ends) + 1) * _BLOCK)
    return out[: HEADER + sum(sizes)]


def apply(encoded: Any, current: Any, itemsize: int) -> tuple[int, bool]:
    """Updates `current`. Returns the encoding's length, and whether the result is the sender's message."""
    values, body = _elements(current, itemsize), encoded[HEADER:]
    count, fingerprint = encoded[:HEADER].view(numpy.uint64).tolist()
    if count == _WHOLE:
        current[:] = body[: len(current)]
        return HEADER + len(current), True
    sizes = _sizes(count, values)
    kept, low, ends = _fields(body, sizes, values)
    per_block = numpy.diff(ends.astype(numpy.int64), prepend=0)
    values[numpy.repeat(numpy.arange(len(ends)) * _BLOCK, per_block) + low] = kept
    return HEADER + sum(sizes), ops.fingerprint(values) == fingerprint


def _elements(data: Any, itemsize: int) -> Any:
    return data.view(f"u{min(itemsize, 8)}")


def _sizes(count: int, values: Any) -> tuple[int, int, int]:
    return count * values.itemsize, count * 2, -(-len(values) // _BLOCK) * 4


def _fields(body: Any, sizes: tuple[int, int, int], values: Any) -> tuple[Any, Any, Any]:
    kept, low, ends, _ = numpy.split(body, numpy.cumsum(sizes))
    return kept.view(values.dtype), low.view(numpy.uint16), ends.view(numpy.uint32)
