"""The proof of a mapping: each master rounds to its weight.

A wrong order or a shift moves whole runs of elements, so the two ends of every stored piece show it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import add, sub
from typing import Any

from neuronpar import dtypes
from neuronpar.layouts.share import Share
from neuronpar.models.companions import MASTER, STATES
from neuronpar.plan import Held, Limits, Memory, Piece, Source, View, row_major
from neuronpar.plan.boxes import split
from neuronpar.plan.compose import box
from neuronpar.plan.engine import Tolerance

_SAMPLE = 16  # elements
_AT_A_TIME = 1 << 14  # samples
# One unit in the last place of bfloat16, as rounding may be stochastic; and of float16's smallest numbers.
ROUNDING = Tolerance(2.0**-7, 2.0**-24)
_SUFFIX = STATES[MASTER].suffix


def strays(source: Source, limits: Limits, share: Share | None = None) -> list[str]:
    """The weights whose masters, in the same `source` and within any `share`, are something else."""
    import numpy

    samples = list(dict.fromkeys(sample for piece in _mastered(source, share) for sample in _ends(piece)))
    found: dict[str, None] = {}
    for start in range(0, len(samples), _AT_A_TIME):
        own = samples[start : start + _AT_A_TIME]
        weights, masters = (_values(source, own, suffix, limits) for suffix in ("", _SUFFIX))
        close = numpy.isclose(masters, weights, *ROUNDING, equal_nan=True).all(axis=1)
        found.update((piece.name, None) for piece, fits in zip(own, close, strict=True) if not fits)
    return list(found)


def _mastered(source: Source, share: Share | None) -> Iterator[Piece]:
    """The pieces of the weights that each stored master stands for, without padding."""
    for piece in (piece for one in source.held for piece in one.pieces):
        if piece.name.endswith(_SUFFIX) and piece.name in source.shapes:
            real, _ = split(piece, (0,) * len(piece.offset), source.shapes[piece.name])
            if real and 0 not in real.extent:
                real = real._replace(name=piece.name.removesuffix(_SUFFIX))
                yield from share.parts_of(real) if share and real.name in share.model.params else [real]


def _ends(piece: Piece) -> Iterator[Piece]:
    extent = (*(1 for _ in piece.extent[:-1]), *(min(n, _SAMPLE) for n in piece.extent[-1:]))
    last = map(sub, piece.extent, extent)
    for offset in (piece.offset, tuple(map(add, piece.offset, last))):
        yield box(piece.name, offset, extent).pieces[0]


def _values(source: Source, samples: Sequence[Piece], suffix: str, limits: Limits) -> Any:
    import numpy

    values = numpy.zeros((len(samples), _SAMPLE))
    memory, pitch = Memory("samples", values.ctypes.data, values), values.strides[0]
    targets = [
        Held(
            piece.name,
            View(memory, index * pitch, dtypes.FLOAT64, piece.extent, row_major(piece.extent, 8)),
            [piece._replace(name=piece.name + suffix)],
        )
        for index, piece in enumerate(samples)
    ]
    source.fill(targets, limits)
    return values
