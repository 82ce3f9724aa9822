"""Pieces: which part of which logical tensor a stored tensor holds, and where."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

Shape = tuple[int, ...]


class Piece(NamedTuple):
    """A box of the logical tensor `name`, placed in a stored tensor.

    The box's first element lies at index `at` of the stored tensor. One step along logical axis `i` is
    `steps[i]` steps along stored axis `axes[i]`. Stored axes that `axes` leaves out, such as a layer or
    expert axis, stay at their `at`.

    A box may reach past the logical tensor's shape. That part is padding: zeros when written, and
    ignored when read.
    """

    name: str
    offset: Shape
    extent: Shape
    at: Shape
    axes: Shape
    steps: Shape


class Tensor(NamedTuple):
    """A stored tensor as a layout defines it, before it has bytes. Its pieces tile it exactly."""

    name: str
    shape: Shape
    pieces: Sequence[Piece]


def whole(name: str, shape: Shape, stored_name: str | None = None) -> Tensor:
    """A logical tensor stored as it is."""
    zeros, axes, ones = _plainly(len(shape))
    return Tensor(stored_name or name, shape, (Piece(name, zeros, shape, zeros, axes, ones),))


@cache
def _plainly(rank: int) -> tuple[Shape, Shape, Shape]:
    return (0,) * rank, tuple(range(rank)), (1,) * rank
