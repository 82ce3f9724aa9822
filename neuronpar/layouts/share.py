"""The part of a model that one rank will read, so that a reader opens nothing else."""

from __future__ import annotations

from collections.abc import Iterable
from operator import ge

from neuronpar.models import Model
from neuronpar.plan import Piece, Tensor, whole
from neuronpar.plan.boxes import Box, meet, split
from neuronpar.plan.compose import box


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

    def add_corner(self, name: str) -> None:
        """For a tensor of which a rank has no element, but must know the type and whether it was trained."""
        if param := self.model.params.get(name):
            self._add(box(name, (0,) * len(param.shape), (1,) * len(param.shape)).pieces[0])

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def meets(self, pieces: Iterable[Piece]) -> bool:
        return any(
            any(meet(piece, own) for own in self._pieces[piece.name])
            if piece.name in self._pieces
            else self.extras and piece.name not in self.model.params
            for piece in pieces
        )

    def in_stage(self, layers: Iterable[int | None], at_an_end: bool) -> bool:
        """Whether a pipeline stage may hold any of it. That is quicker to ask than what its ranks hold."""
        return not self.layers.isdisjoint(layers) or (at_an_end and (self.extras or None in self.layers))

    def parts_of(self, piece: Piece) -> list[Piece]:
        """Those of a piece of the table that are in the share."""
        parts = (split(piece, own.offset, own.extent)[0] for own in self._pieces.get(piece.name, ()))
        return list(filter(None, parts))

    def within(self, tensor: Tensor) -> list[Box]:
        """Boxes of a stored tensor that cover what it has of the share."""
        boxes = []
        for part in (part for piece in tensor.pieces for part in self.parts_of(piece)):
            extent = [1] * len(tensor.shape)
            for axis, step, count in zip(part.axes, part.steps, part.extent, strict=True):
                extent[axis] += (count - 1) * step
            boxes.append((part.at, tuple(extent)))
        return boxes

    def _add(self, piece: Piece) -> None:
        if (param := self.model.params.get(piece.name)) is None:
            self.extras = True
        elif any(map(ge, piece.offset, param.shape)):  # only padding
            self.add_corner(piece.name)
        else:
            self._pieces.setdefault(piece.name, []).append(piece)
            self.places.add((param.layer, param.expert))
            self.layers.add(param.layer)
