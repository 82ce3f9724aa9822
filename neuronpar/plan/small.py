"""Tensors that are small enough to be looked at as Python's numbers."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from math import prod

from neuronpar.dtypes import FLOAT64, DType
from neuronpar.plan.source import Source
from neuronpar.plan.stores import Memory, View, held_whole, row_major


def read(views: Sequence[View]) -> list[list[float]]:
    """The elements of each, in row-major order."""
    results = [array("d", bytes(8 * prod(view.shape))) for view in views]
    _copy(views, [_over(data, view, FLOAT64) for data, view in zip(results, views, strict=True)])
    return [data.tolist() for data in results]


def made(like: View, dtype: DType, values: Iterable[float]) -> View:
    """A tensor in memory of that one's shape, with the values rounded to `dtype`."""
    exact = array("d", values)
    result = _over(array("B", bytes(len(exact) * dtype.size)), like, dtype)
    _copy([_over(exact, like, FLOAT64)], [result])
    return result


def _over(data: array[float] | array[int], like: View, dtype: DType) -> View:
    memory = Memory(like.store.name, data.buffer_info()[0], data)
    return View(memory, 0, dtype, like.shape, row_major(like.shape, dtype.size))


def _copy(sources: Sequence[View], targets: Sequence[View]) -> None:
    source = Source.of({str(i): view for i, view in enumerate(sources)})
    source.fill([held_whole(str(i), view) for i, view in enumerate(targets)])
