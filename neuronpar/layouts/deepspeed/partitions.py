"""Where ZeRO puts each parameter in the ranks' flat vectors. Masters and moments are cut alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from neuronpar.errors import CheckpointError, plain
from neuronpar.plan import Shape, View
from neuronpar.plan.chunked import Chunk, Stored, assembled, unflattened


class Fragment(NamedTuple):
    """A range of a parameter's elements, which a rank's vector has from the index `at` on."""

    rank: int
    at: int
    elements: range


class Group(NamedTuple):
    """Parameters that share one vector on each rank. With its padding, that has `length` elements."""

    shapes: Mapping[str, Shape]
    fragments: Mapping[str, Sequence[Fragment]]
    length: int

    def tensors(self, vectors: Sequence[View], omitted: Sequence[int] = ()) -> Iterator[tuple[str, Stored]]:
        """From each rank's vector. `omitted` is how much of the final padding each has left out."""
        for rank, vector in enumerate(vectors):
            expected = self.length - (omitted[rank] if omitted else 0)
            if vector.shape != (expected,):
                raise self._misfit(vector, expected, len(vectors))
        for name, shape in self.shapes.items():
            chunks: list[Chunk] = []
            for rank, at, elements in self.fragments[name]:
                if at + len(elements) > vectors[rank].shape[0]:
                    raise self._misfit(vectors[rank], at + len(elements), len(vectors))
                chunks += unflattened(shape, elements, vectors[rank], at)
            yield name, assembled(shape, chunks or [((), vectors[0])])

    def _misfit(self, vector: View, expected: int, ranks: int) -> CheckpointError:
        return CheckpointError(
            f"{vector.store.name} has a partition of {prod(vector.shape):,} elements, but the group that starts with "
            f"{plain(next(iter(self.shapes), 'nothing'))} gives this one of {ranks} ranks {expected:,}. Are the files "
            "from different runs?"
        )


def cut_together(shapes: Mapping[str, Shape], paddings: Sequence[int], ranks: int) -> Group:
    """Stages 1 and 2 join the parameters, each followed by its padding, and cut the whole evenly."""
    length = 2 * -(-(sum(map(prod, shapes.values())) + sum(paddings)) // (2 * ranks))
    fragments: dict[str, list[Fragment]] = {}
    start = 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        stop = start + prod(shape)
        fragments[name] = []
        for rank in range(start // length, -(-stop // length)) if stop > start else ():
            low, high = max(start, rank * length), min(stop, (rank + 1) * length)
            fragments[name].append(Fragment(rank, low - rank * length, range(low - start, high - start)))
        start = stop + padding
    return Group(shapes, fragments, length)


def cut_each(shapes: Mapping[str, Shape], ranks: int) -> Group:
    """Stage 3 pads and cuts each parameter, and a rank joins its pieces."""
    fragments, at = {}, 0
    for name, shape in shapes.items():
        elements = range(prod(shape))
        size = -(-len(elements) // ranks)
        pieces = (Fragment(rank, at, elements[rank * size : (rank + 1) * size]) for rank in range(ranks))
        fragments[name] = [piece for piece in pieces if piece.elements]
        at += size
    return Group(shapes, fragments, at)
