"""Which pieces travel between which ranks, and how they get in and out of a message."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from operator import add, mul
from typing import Any, NamedTuple

from neuronpar import dtypes
from neuronpar.dtypes import DType
from neuronpar.errors import SyncError, listing, plain
from neuronpar.live.fill import Filling, HostBuffer, convertible
from neuronpar.live.pull import Offer
from neuronpar.live.tensor import Part, real_pieces
from neuronpar.ops.tensors import mark_written
from neuronpar.plan import Held, Limits, Memory, Move, Piece, Shape, Source, View, held_whole, row_major
from neuronpar.plan.boxes import chunks, moves, narrow
from neuronpar.plan.source import Transfer

_ALONE_FROM = 256 << 10  # bytes of a piece that is worth a message of its own, which may need no packing


class Message(NamedTuple):
    """Its bytes are the moves' boxes, each row-major. A move counts the sender's and the receiver's parts."""

    dtype: str
    moves: Sequence[Move]
    place: float = 0.0  # from 0 to 1, in the order in which all ranks take their messages


def route(
    shapes: Mapping[str, Shape],
    rank: int,
    offers: Mapping[int, Mapping[int, Offer]],
    targets: Sequence[Offer],
    bucket: int,
    batches: Sequence[range],
) -> tuple[list[list[Move]], dict[int, list[Message]]]:
    """What a rank gives itself for each batch of its targets, and the messages that it wants of each other sender."""
    batch_of = [number for number, batch in enumerate(batches) for _ in batch]
    own: list[list[Move]] = [[] for _ in batches]
    wanted: dict[tuple[int, int], list[Move]] = {}
    for sender, move in _choose_sources(shapes, offers, targets):
        batch = batch_of[move.target]
        (own[batch] if sender == rank else wanted.setdefault((sender, batch), [])).append(move)
    messages: dict[int, list[Message]] = {}
    for (sender, batch), some in wanted.items():
        made = _into_messages(some, offers[sender], targets, bucket)
        # Pairs of ranks advance evenly through a batch.
        placed = (one._replace(place=(batch + i / len(made)) / len(batches)) for i, one in enumerate(made))
        messages.setdefault(sender, []).extend(placed)
    return own, messages


def _choose_sources(
    shapes: Mapping[str, Shape], offers: Mapping[int, Mapping[int, Offer]], targets: Sequence[Offer]
) -> Iterator[tuple[int, Move]]:
    """What each sender supplies. Of replicas, the earliest in `offers` is taken."""
    places = [(rank, index) for rank, own in offers.items() for index in own]
    lacking = [sum(prod(piece.extent) for piece in real_pieces(one.pieces, shapes)) for one in targets]
    for move in moves(shapes, [offers[rank][index] for rank, index in places], targets):
        rank, index = places[move.source]
        given, target = offers[rank][index].dtype, targets[move.target]
        if given != target.dtype and not convertible(dtypes.parse(given), dtypes.parse(target.dtype)):
            raise SyncError(
                f"{plain(target.name)} is {target.dtype}, and rank {rank}'s {given} cannot be cast to that"
            )
        lacking[move.target] -= prod(move.target_piece.extent)
        yield rank, move._replace(source=index)
    if names := [target.name for target, count in zip(targets, lacking, strict=True) if count]:
        raise SyncError(
            f"the senders do not hold all of {listing(names)}; does every rank of their layout take part, "
            "each with its own Rank?"
        )


def _into_messages(
    wanted: Iterable[Move], offers: Mapping[int, Offer], targets: Sequence[Offer], bucket: int
) -> list[Message]:
    """One sender's moves, in messages of at most `bucket` bytes."""
    messages = []
    filling: dict[DType, tuple[list[Move], int]] = {}
    for move in wanted:
        # Casting at the wider end gives the same result in fewer bytes.
        ends = (targets[move.target].dtype, offers[move.source].dtype)
        dtype = min(map(dtypes.parse, ends), key=lambda one: one.size)
        for cut in _cut(move, bucket // dtype.size):
            size = prod(cut.target_piece.extent) * dtype.size
            if size >= _ALONE_FROM:
                messages.append(Message(dtype.name, [cut]))
                continue
            batch, used = filling.get(dtype, ([], bucket))
            if used + size > bucket:
                batch, used = [], 0
                messages.append(Message(dtype.name, batch))
            batch.append(cut)
            filling[dtype] = batch, used + size
    return messages


def _cut(move: Move, most: int) -> Iterator[Move]:
    for start, extent in chunks(move.target_piece.extent, most):
        offset = tuple(map(add, move.target_piece.offset, start))
        yield move._replace(
            source_piece=narrow(move.source_piece, offset, extent),
            target_piece=narrow(move.target_piece, offset, extent),
        )


class Packer:
    """Copies between a message and the pieces of live parts that it is made of, at either end."""

    def __init__(
        self, dtype: DType, pieces: Sequence[tuple[Part, Piece]], buffer: HostBuffer, limits: Limits
    ) -> None:
        self.dtype = dtype
        self.size = sum(prod(piece.extent) for _, piece in pieces) * dtype.size
        self.pieces, self._buffer, self.limits = pieces, buffer, limits
        self._memory = Memory("a bucket", 0, None)
        # A message may hold one box twice, so the engine is given each as a tensor of its own.
        self._shapes = {str(i): piece.extent for i, (_, piece) in enumerate(pieces)}

    @property
    def needs_bucket(self) -> bool:
        return self._start is None

    def room(self, bucket: Any) -> Any:
        """Where the message is sent from or received: in `bucket`, or else in its tensor's own memory."""
        if self._start is None:
            return bucket[: self.size]
        return self.pieces[0][0].array(self._start, (self.size,), (1,), 1)

    def pack(self, bucket: Any, overflowed: list[str]) -> Any:
        """Puts the message in `room(bucket)`, and returns that."""
        if self.needs_bucket:
            self._run(self._packing, bucket, overflowed)
        return self.room(bucket)

    def unpack(self, bucket: Any, overflowed: list[str]) -> None:
        """Finishes what was put in `room(bucket)`."""
        if self.needs_bucket:
            self._run(self._unpacking, bucket, overflowed)
        else:
            mark_written(self.pieces[0][0].tensor)

    @cached_property
    def _start(self) -> int | None:
        """The message's offset in its one tensor, if it lies there as it is sent."""
        part, piece = self.pieces[0]
        if self.pieces[1:] or not part.addressable or part.dtype is not self.dtype:
            return None
        strides, dense = part.view.strides, row_major(piece.extent, self.dtype.size)
        for axis, step, count, needed in zip(piece.axes, piece.steps, piece.extent, dense, strict=True):
            if count > 1 and strides[axis] * step != needed:
                return None
        return int(sum(map(mul, piece.at, strides)))

    def _run(self, plan: Transfer | Filling, bucket: Any, overflowed: list[str]) -> None:
        self._memory.address = bucket.ctypes.data
        overflowed += [self.pieces[int(key)][1].name for key in plan.run().overflowed]

    @cached_property
    def _packing(self) -> Transfer:
        source = Source(self._shapes, [part.held_alone(piece) for part, (piece,) in self._live()])
        return source.prepare_fill(self._packed(), self.limits)

    @cached_property
    def _unpacking(self) -> Filling:
        return Filling(Source(self._shapes, self._packed()), self._live(), self._buffer, self.limits)

    def _live(self) -> list[tuple[Part, Sequence[Piece]]]:
        return [
            (part, [piece._replace(name=str(i), offset=(0,) * len(piece.offset))])
            for i, (part, piece) in enumerate(self.pieces)
        ]

    def _packed(self) -> list[Held]:
        held, start = [], 0
        for key, shape in self._shapes.items():
            view = View(self._memory, start, self.dtype, shape, row_major(shape, self.dtype.size))
            held.append(held_whole(key, view))
            start += prod(shape) * self.dtype.size
        return held
