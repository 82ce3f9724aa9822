"""Finds out which rank holds which box of each whole tensor, and brings boxes to the ranks that want them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from neuronpar import dtypes, ops
from neuronpar.compat import transfer
from neuronpar.dtypes import DType
from neuronpar.errors import LayoutError, SyncError, listing
from neuronpar.ops.tensors import empty
from neuronpar.plan import Held
from neuronpar.plan.piece import Shape
from neuronpar.ranks.gloo import Connected

_ALIGNMENT = 16  # torch views bytes as a wider type only at aligned offsets


class _Box(NamedTuple):
    name: str
    offset: Shape
    extent: Shape
    dtype: DType
    rank: int
    place: int  # in that rank's own list

    @property
    def room(self) -> int:
        return -(-prod(self.extent) * self.dtype.size // _ALIGNMENT) * _ALIGNMENT


class Shards:
    """Every rank builds one from its own (name, offset, data), and all reach the same verdict on them.

    Copies of a box are compared by fingerprint, so only one has to travel.
    """

    def __init__(
        self,
        team: Connected,
        shapes: Mapping[str, Shape],
        own: Sequence[tuple[str, Shape, Tensor]],
        compare: bool,
    ) -> None:
        self.shapes, self._team, self._rank = shapes, team, team.rank
        self._data = [data for _, _, data in own]
        boxes = [
            _Box(name, offset, tuple(data.shape), dtypes.parse(data.dtype), self._rank, place)
            for place, (name, offset, data) in enumerate(own)
        ]
        copies: dict[tuple[str, Shape, Shape], list[_Box]] = {}
        for theirs in team.gather(boxes):
            for box in theirs:
                copies.setdefault(box[:3], []).append(box)
        self._boxes: dict[str, list[_Box]] = {name: [] for name in shapes}
        for first, *_ in copies.values():
            self._boxes[first.name].append(first)
        self._require_whole()
        if compare:
            self._require_equal([same for same in copies.values() if len(same) > 1])

    def dtype(self, name: str) -> DType:
        return self._boxes[name][0].dtype

    def _require_whole(self) -> None:
        if missing := [name for name, boxes in self._boxes.items() if not boxes]:
            raise LayoutError(f"no rank has copied anything to {listing(missing)}; did sync_params cover it?")
        for name, boxes in self._boxes.items():
            count, needed = sum(prod(box.extent) for box in boxes), prod(self.shapes[name])
            if count != needed:
                ranks = sorted({box.rank for box in boxes})
                raise LayoutError(f"{name} has {needed} elements, but ranks {ranks} supply {count}")
            if len(types := {box.dtype for box in boxes}) > 1:
                raise LayoutError(f"ranks hold {name} in different types: {listing(sorted(types))}")

    def _require_equal(self, groups: list[list[_Box]]) -> None:
        own = [box.place for same in groups for box in same if box.rank == self._rank]
        prints = self._team.collect(
            lambda: {place: ops.fingerprint(self._data[place].cpu()) for place in own}
        )
        for first, *others in groups:
            for box in others:
                if (box.dtype, prints[box.rank][box.place]) != (first.dtype, prints[first.rank][first.place]):
                    raise SyncError(
                        f"{box.name} has copies on ranks {first.rank} and {box.rank} that should be equal, "
                        "being replicated or tied, and they differ"
                    )

    def send_to(self, wanted: Sequence[Sequence[str]]) -> list[Held]:
        """Gives rank `i` all of the tensors `wanted[i]`, in at most one message for each pair of ranks."""
        routes: dict[tuple[int, int], list[_Box]] = {}
        for receiver, names in enumerate(wanted):
            for name in names:
                for box in self._boxes[name]:
                    if self._rank in (box.rank, receiver):
                        routes.setdefault((box.rank, receiver), []).append(box)
        arrived = [(box, self._data[box.place]) for box in routes.pop((self._rank, self._rank), [])]
        waits = []
        for (sender, receiver), boxes in routes.items():
            buffer, places = self._message(boxes)
            if sender == self._rank:
                for box, place in zip(boxes, places, strict=True):
                    transfer.assign(place, self._data[box.place])
                waits.append(self._team.send(buffer.numpy(), receiver))
            else:
                arrived += zip(boxes, places, strict=True)
                waits.append(self._team.receive(buffer.numpy(), sender))
        for wait in waits:
            wait()
        return [transfer.held(box.name, box.offset, data.cpu()) for box, data in arrived]

    def _message(self, boxes: list[_Box]) -> tuple[Tensor, list[Tensor]]:
        """A buffer, and each box's place in it."""
        rooms = [box.room for box in boxes]
        buffer = empty((sum(rooms),), dtypes.UINT8, "torch")
        return buffer, [
            room.view(getattr(torch, box.dtype.name))[: prod(box.extent)].view(box.extent)
            for box, room in zip(boxes, buffer.split(rooms), strict=True)
        ]
