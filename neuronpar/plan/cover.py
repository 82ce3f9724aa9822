"""Whether pieces make up whole tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache

from neuronpar.plan.boxes import Box, split
from neuronpar.plan.piece import Piece, Shape, whole


def uncovered(shapes: Mapping[str, Shape], pieces: Iterable[Piece]) -> list[str]:
    """The tensors in `shapes` with an element that is in none of the pieces."""
    boxes: dict[str, list[Box]] = {name: [] for name in shapes}
    for piece in pieces:
        if piece.name in boxes:
            boxes[piece.name].append(piece[1:3])
    cached = cache(covers)  # every layer and expert is cut alike
    return [name for name, shape in shapes.items() if not boxes[name] or not cached(shape, *boxes[name])]


def covers(shape: Shape, *boxes: Box) -> bool:
    if _is_grid(shape, set(boxes)):
        return True
    left = [] if 0 in shape else whole("", shape).pieces
    for offset, extent in sorted(set(boxes)):
        left = [rest for piece in left for rest in split(piece, offset, extent)[1]]
    return not left


def _is_grid(shape: Shape, boxes: set[Box]) -> bool:
    """Whether they are all the cells that some cuts of each axis make, as a trainer's shards are."""
    cells = 1
    for axis, length in enumerate(shape):
        runs = sorted({(offset[axis], offset[axis] + extent[axis]) for offset, extent in boxes})
        if [*(start for start, _ in runs), length] != [0, *(stop for _, stop in runs)]:
            return False
        cells *= len(runs)
    return cells == len(boxes)
