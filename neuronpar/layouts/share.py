"""The part of a model that one rank will read, so that a reader opens nothing else."""

from __future__ import annotations

from collections.abc import Iterable

from neuronpar.models import Model
from neuronpar.plan import Piece, Tensor, whole
from neuronpar.plan.boxes import Box, meet, split


class Share:
    """Boxes of a table's tensors. A stored tensor is needed if it has any of their elements, as replicas do."""

    def __init__(self, model: Model, pieces: Iterable[Piece], extras: bool = False) -> None:
        self.model, self.extras = model, extras  # whether it has all the tensors outside the table too
        self._pieces: dict[str, list[Piece]] = {}
        self.places: set[tuple[int | None, int | None]] = set()  # the layer and the expert of each
        self.layers: set[int | None] = set()
        for piece in pieces:
            self._add(piece)
        if model.tied and model.embedding.name in self._pieces:  # all ranks must find the same tie
            self.add_whole([model.embedding.name])

    def add_whole(self, names: Iterable[str]) -> None:
        for name in names:
            self._add(whole(name, self.model.params[name].shape).pieces[0])

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def meets(self, pieces: Iterable[Piece]) -> bool:
        return any(meet(piece, own) for piece in pieces for own in self._pieces.get(piece.name, ()))

    def within(self, tensor: Tensor) -> list[Box]:
        """Boxes of a stored tensor that cover what it has of the share."""
        boxes = []
        for piece in tensor.pieces:
            for own in self._pieces.get(piece.name, ()):
                if part := split(piece, own.offset, own.extent)[0]:
                    extent = [1] * len(tensor.shape)
                    for axis, step, count in zip(part.axes, part.steps, part.extent, strict=True):
                        extent[axis] += (count - 1) * step
                    boxes.append((part.at, tuple(extent)))
        return boxes

    def _add(self, piece: Piece) -> None:
        param = self.model.params[piece.name]
        if any(start >= size for start, size in zip(piece.offset, param.shape, strict=True)):
            # Only padding. Its type is still the tensor's, which some stored part must tell.
            piece = piece._replace(offset=(0,) * len(param.shape), extent=(1,) * len(param.shape))
        self._pieces.setdefault(piece.name, []).append(piece)
        self.places.add((param.layer, param.expert))
        self.layers.add(param.layer)
