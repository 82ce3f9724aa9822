"""Other ranks' tensors as stores, which the engine reads like remote files."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

import numpy

from neuronpar import dtypes
from neuronpar.errors import SyncError
from neuronpar.live.tensor import Elements, Part
from neuronpar.plan import Held, Piece, Shape, View, row_major
from neuronpar.ranks.team import Team

_REQUEST, _REPLY = 1, 2  # tags
_NO_MORE = -1


class Offer(NamedTuple):
    """A part as other ranks know it."""

    name: str
    dtype: str
    shape: Shape
    pieces: Sequence[Piece]

    @classmethod
    def of(cls, part: Part) -> Offer:
        return cls(part.name, part.dtype.name, part.shape, part.pieces)


class Peer:
    """Another rank, which is `serving`."""

    def __init__(self, team: Team, rank: int) -> None:
        self._team, self.rank = team, rank
        self._turn = threading.Lock()

    def held(self, index: int, offer: Offer) -> Held:
        dtype, name = dtypes.parse(offer.dtype), f"{offer.name} of rank {self.rank}"
        store = _PeerTensor(self, index, name, prod(offer.shape) * dtype.size)
        return Held(
            name, View(store, 0, dtype, offer.shape, row_major(offer.shape, dtype.size)), offer.pieces
        )

    def read(self, index: int, offset: int, buffer: memoryview) -> None:
        with self._turn:
            arrived = self._team.receive(numpy.frombuffer(buffer, numpy.uint8), self.rank, _REPLY)
            self._ask(index, offset, len(buffer))
            arrived()

    def dismiss(self) -> None:
        self._ask(_NO_MORE, 0, 0)

    def _ask(self, *request: int) -> None:
        self._team.send(numpy.array(request, numpy.int64), self.rank, _REQUEST)()


class _PeerTensor:
    request_size = Elements.request_size

    def __init__(self, peer: Peer, index: int, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.peer, self._index = peer, index

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), self.request_size):
            self.peer.read(self._index, offset + start, buffer[start : start + self.request_size])


def rank_of(held: Held) -> int | None:
    """The other rank that has its bytes, if any."""
    return store.peer.rank if isinstance(store := held.view.store, _PeerTensor) else None


@contextmanager
def serving(team: Team, parts: Sequence[Part], clients: Collection[int]) -> Iterator[None]:
    """Answers reads of `parts`, on a thread for each client, until all of them have dismissed this rank."""
    failures: list[Exception] = []

    def serve(client: int) -> None:
        try:
            _answer(team, parts, client)
        except Exception as error:
            failures.append(error)
            team.abort()

    threads = [threading.Thread(target=serve, args=(client,), daemon=True) for client in clients]
    try:
        for thread in threads:
            thread.start()
        try:
            yield
        except SyncError:
            if not failures:
                raise
    except BaseException as error:
        if not isinstance(error, Exception) or not all(thread.ident for thread in threads):
            team.abort()
        raise
    finally:
        for thread in threads:
            if thread.ident:
                thread.join()
    if failures:
        raise failures[0]


def _answer(team: Team, parts: Sequence[Part], client: int) -> None:
    request = numpy.empty(3, numpy.int64)
    while True:
        team.receive(request, client, _REQUEST)()
        index, offset, size = request.tolist()
        if index == _NO_MORE:
            return
        reply = parts[index].raw(offset, size)
        if reply is None:
            reply = numpy.empty(size, numpy.uint8)
            Elements(parts[index]).read_into(offset, reply.data)
        team.send(reply, client, _REPLY)()
