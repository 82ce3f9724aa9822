"""One rank's plan for a sync: what it sends, what it receives, and what it gives itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from neuronpar import dtypes
from neuronpar.live import routes
from neuronpar.live.catalog import Catalog, Holding
from neuronpar.live.fill import Filling, HostBuffer
from neuronpar.live.pull import Offer
from neuronpar.live.push import Courier, Leg, Traffic
from neuronpar.live.routes import Message
from neuronpar.live.stream import Stream
from neuronpar.live.tensor import Part, source_of
from neuronpar.plan import Limits, Move, Piece
from neuronpar.plan.boxes import split
from neuronpar.ranks.team import Team


class Delivery:
    """Every rank of the team builds it and runs it. Targets that are `in_place` have their values already."""

    def __init__(
        self,
        team: Team,
        catalog: Catalog,
        holding: Holding,
        sources: Sequence[Part],
        targets: Sequence[Part] | Stream,
        *,
        in_place: set[Part],
        bucket: int,
        delta: bool,
        limits: Limits,
    ) -> None:
        self._catalog, self._limits, self._buffer = catalog, limits, HostBuffer()
        self._sources, self._in_place = [sources[index] for index in holding.order], in_place
        self._stream = targets if isinstance(targets, Stream) else None
        incoming = team.run(lambda: self._choose(team.rank, targets, bucket))
        outgoing = team.exchange(incoming)
        legs = [
            *(
                self._leg(team.rank, peer, *one, True)
                for peer in outgoing
                for one in enumerate(outgoing[peer])
            ),
            *(
                self._leg(peer, team.rank, *one, False)
                for peer in incoming
                for one in enumerate(incoming[peer])
            ),
        ]
        self._courier = Courier(team, legs, delta)

    def run(self) -> Traffic:
        traffic = Traffic()
        if self._stream:
            self._stream.deliver(self._arrivals(self._stream, traffic))
        else:
            traffic.overflowed += self._local[0].run().overflowed
            self._courier.run(traffic)
        return traffic

    def _arrivals(self, stream: Stream, traffic: Traffic) -> Iterator[int]:
        count = len(self._local)
        for batch, local in enumerate(self._local):
            stream.allocate(batch)
            traffic.overflowed += local.run().overflowed
            self._courier.run_between(batch / count, (batch + 1) / count, traffic)
            yield batch

    def _choose(self, rank: int, targets: Sequence[Part] | Stream, bucket: int) -> dict[int, list[Message]]:
        catalog = self._catalog
        if isinstance(targets, Stream):
            offers = catalog.offers(rank, catalog.sent - catalog.spare)
            targets.lay_out(catalog.shapes, (one for own in offers.values() for one in own.values()), bucket)
            self._targets, batches = targets.parts, targets.batches
        else:
            self._targets, batches = list(targets), [range(len(targets))]
            names = {piece.name for part in targets for piece in part.pieces}
            offers = catalog.offers(rank, names) if names else {}
        wanted = list(map(Offer.of, self._targets))
        own, messages = routes.route(catalog.shapes, rank, offers, wanted, bucket, batches)
        self._local = [self._plan_locally(moves, batch) for moves, batch in zip(own, batches, strict=True)]
        return messages

    def _plan_locally(self, own: Sequence[Move], batch: range) -> Filling:
        """What this rank gives itself, and the zeros of its padding."""
        shapes, targets = self._catalog.shapes, self._targets
        pieces: Mapping[int, list[Piece]] = {index: [] for index in batch}
        for move in own:
            pieces[move.target].append(move.target_piece)
        for index in batch:
            for piece in targets[index].pieces:
                pieces[index].extend(split(piece, (0,) * len(piece.offset), shapes[piece.name])[1])
        wanted = [
            (targets[i], some) for i, some in pieces.items() if some and targets[i] not in self._in_place
        ]
        needed = {piece.name: shapes[piece.name] for _, some in wanted for piece in some}
        givers = [self._sources[index] for index in sorted({move.source for move in own})]
        return Filling(source_of(needed, givers), wanted, self._buffer, self._limits)

    def _leg(self, sender: int, receiver: int, number: int, message: Message, sending: bool) -> Leg:
        pieces = [
            (self._sources[move.source], move.source_piece)
            if sending
            else (self._targets[move.target], move.target_piece)
            for move in message.moves
        ]
        packer = routes.Packer(dtypes.parse(message.dtype), pieces, self._buffer, self._limits)
        return Leg(sender, receiver, number, message.place, packer)
