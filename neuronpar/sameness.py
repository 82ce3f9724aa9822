"""Finding the entries that are one view of one storage, be it in memory or in a file."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

T = TypeVar("T")


def same_view(values: Sequence[T], leaders: list[int], view: Callable[[T], Hashable]) -> list[int]:
    """For each value, the position of the last with an equal `view`.

    `leaders` comes from the C id map, and gives the last value at the same address. Few share even that,
    so `view` is seldom called.
    """
    last_of: dict[Hashable, int] = {}
    for at in [at for at, leader in enumerate(leaders) if leader != at][::-1]:
        last = leaders[at]
        if values[at] is not values[last] and (own := view(values[at])) != view(values[last]):
            leaders[at] = last_of.setdefault((last, own), at)
    return leaders
