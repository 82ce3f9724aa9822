"""Tensors that share memory. Tied ones are filled once, and any other overlap would corrupt a weight."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy

from neuronpar.live.tensor import Part


def identity(part: Part) -> Hashable:
    """Equal for parts that are the same elements in the same order."""
    if part.addressable:
        return part.address, part.dtype, part.shape, part.view.strides
    tensor = part.tensor
    if part.in_memory is not part:
        return id(tensor)
    try:
        storage = tensor.untyped_storage()._cdata
    except RuntimeError:  # some devices do not show their storage
        return id(tensor)
    return "storage", storage, tensor.storage_offset(), part.dtype, part.shape, tensor.stride()


def transposed(part: Part) -> Hashable:
    """The identity that a torch matrix's transpose has. PEFT ties an embedding's factors to the head's in that way."""
    return identity(Part(part.name, part.tensor.t(), ()))


def repeats_elements(part: Part) -> bool:
    """Whether different indices may reach the same memory, as in a broadcast view."""
    strides, reach = (part.view.strides, part.dtype.size) if part.addressable else (part.tensor.stride(), 1)
    for stride, size in sorted(zip(map(abs, strides), part.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def overlaps(parts: Iterable[Part]) -> Iterator[tuple[Part, Part]]:
    """The pairs of parts with a byte in common. On other devices, only equal views are noticed."""
    seen: dict[Hashable, Part] = {}
    spans = []
    for part in parts:
        if (own := part.in_memory).addressable:
            moves = [(size - 1) * stride for size, stride in zip(own.shape, own.view.strides, strict=True)]
            low, high = (sum(bound(move, 0) for move in moves) for bound in (min, max))
            spans.append((own.address + low, own.address + high + part.dtype.size, part))
        elif (first := seen.setdefault(identity(own), part)) is not part:
            yield first, part
    reaching: list[tuple[int, Part]] = []
    for low, high, part in sorted(spans, key=lambda span: span[0]):
        reaching = [(end, other) for end, other in reaching if end > low]
        yield from ((other, part) for _, other in reaching if numpy.shares_memory(_raw(other), _raw(part)))
        reaching.append((high, part))


def _raw(part: Part) -> Any:
    return part.in_memory.array(0, part.shape, part.in_memory.view.strides, part.dtype.size)
