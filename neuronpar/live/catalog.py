"""How the ranks of a sync learn who holds what, with no rank reading more than concerns its own share.

A sender's parts are described in bundles, which replicas have alike. Every rank first tells the digests of its
bundles, and then each bundle is told once, as a text that only the receivers who need it go on to parse.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from neuronpar.errors import SyncError, listing
from neuronpar.live.pull import Offer
from neuronpar.models import Model
from neuronpar.plan import Shape
from neuronpar.ranks import wire

Text = tuple[
    list[str], str
]  # the logical tensors that something is about, and itself in the form of the wire


class Card(NamedTuple):
    """What a rank tells every other."""

    bundles: list[str]
    counts: list[int]  # of the parts in each
    sent: str | None  # the digest of its source's shapes
    wanted: str | None  # and of its target's
    streams: bool  # whether it takes whole tensors, whatever they are
    spare: set[str]  # second names of tensors, and ignored ones, which need not be on both sides
    delta: bool


class Holding:
    """One rank's side of the catalog. `order` lists its sources as the other ranks count them."""

    def __init__(
        self, offers: Sequence[Offer], model: Model | None, wanted: Mapping[str, Shape] | None
    ) -> None:
        grouped: dict[object, list[int]] = {}
        for index, offer in enumerate(offers):
            param = model.params.get(offer.pieces[0].name) if model else None
            alike = (param.layer, param.role.scope, param.axis is None) if param else index
            grouped.setdefault(alike, []).append(index)
        self.order = [index for bundle in grouped.values() for index in bundle]
        self._texts: dict[str, Text] = {}
        self._known: dict[str, Mapping[str, Shape]] = {}
        self._counts = list(map(len, grouped.values()))
        self._bundles = [self._bundled([offers[index] for index in bundle]) for bundle in grouped.values()]
        self._sent, self._wanted = self._listed(model.shapes if model else None), self._listed(wanted)

    def card(self, streams: bool, spare: set[str], delta: bool) -> Card:
        return Card(self._bundles, self._counts, self._sent, self._wanted, streams, spare, delta)

    def texts(self, cards: Sequence[Card], rank: int) -> dict[str, Text]:
        """Those that this rank is the first to have. Shapes that every rank has are not told at all."""
        own = set(self._texts)
        for card in cards[:rank]:
            own.difference_update(card.bundles, (card.sent, card.wanted))
        common = {one for one in self._known if all(one in (card.sent, card.wanted) for card in cards)}
        return {digest: self._texts[digest] for digest in own - common}

    def shapes(self, digest: str, texts: Mapping[str, Text]) -> Mapping[str, Shape]:
        if digest not in self._known:
            self._known[digest] = wire.decode(texts[digest][1].encode())
        return self._known[digest]

    def _bundled(self, offers: list[Offer]) -> str:
        return self._kept(
            list(dict.fromkeys(piece.name for offer in offers for piece in offer.pieces)), offers
        )

    def _listed(self, shapes: Mapping[str, Shape] | None) -> str | None:
        if shapes is None:
            return None
        self._known[digest := self._kept([], dict(sorted(shapes.items())))] = shapes
        return digest

    def _kept(self, names: list[str], value: object) -> str:
        data = wire.encode(value)
        self._texts[digest := hashlib.sha256(data).hexdigest()[:24]] = names, data.decode()
        return digest


class Catalog:
    """What all the ranks have told. Raises, alike on all, unless senders and receivers have the same tensors."""

    def __init__(self, holding: Holding, cards: Sequence[Card], told: Iterable[Mapping[str, Text]]) -> None:
        self._cards = cards
        self._texts = {digest: text for texts in told for digest, text in texts.items()}
        if len({card.delta for card in cards}) > 1:
            raise SyncError("delta is set on some ranks and not on others")
        self._receivers = [rank for rank, card in enumerate(cards) if card.wanted or card.streams]
        if not self._receivers or not any(card.bundles for card in cards):
            raise SyncError(f"no rank has a {'source' if self._receivers else 'target'}")

        def distinct(digests: list[str | None]) -> dict[int, Mapping[str, Shape]]:
            """By the first rank that has them."""
            return {
                digests.index(one): holding.shapes(one, self._texts) for one in dict.fromkeys(digests) if one
            }

        sent, wanted = distinct([card.sent for card in cards]), distinct([card.wanted for card in cards])
        self.sent = {name for shapes in sent.values() for name in shapes}
        asked = {name for shapes in wanted.values() for name in shapes}
        self.spare = {name for card in cards for name in card.spare} - asked
        self.shapes = _merged([*sent.items(), *wanted.items()])
        odd = (self.sent ^ asked) - self.spare if wanted else ()
        if problems := [
            f"{n} is only in the {'source' if n in self.sent else 'target'}" for n in sorted(odd)
        ]:
            raise _unlike(problems)

    def offers(self, rank: int, names: Collection[str]) -> dict[int, dict[int, Offer]]:
        """By sender and by its count of them, one copy of the parts that have any of the tensors.

        A rank's own copy comes first. Past that, receivers take turns over the replicas.
        """
        holders: dict[str, list[tuple[int, int]]] = {}
        for sender, card in enumerate(self._cards):
            first = 0
            for digest, count in zip(card.bundles, card.counts, strict=True):
                holders.setdefault(digest, []).append((sender, first))
                first += count
        found: dict[int, dict[int, Offer]] = {rank: {}}
        turn = self._receivers.index(rank)
        for digest, places in holders.items():
            about, text = self._texts[digest]
            if any(name in names for name in about):
                sender, first = next((one for one in places if one[0] == rank), places[turn % len(places)])
                found.setdefault(sender, {}).update(enumerate(wire.decode(text.encode()), first))
        return found


def _merged(sides: Sequence[tuple[int, Mapping[str, Shape]]]) -> dict[str, Shape]:
    known: dict[str, Shape] = {}
    problems = []
    for rank, shapes in sides:
        for name, shape in shapes.items():
            if known.setdefault(name, shape) != shape:
                first = next(other for other, its in sides if name in its)
                problems.append(
                    f"{name} is {list(known[name])} on rank {first} and {list(shape)} on rank {rank}"
                )
    if problems:
        raise _unlike(problems)
    return known


def _unlike(problems: Sequence[str]) -> SyncError:
    return SyncError(f"the source and the target are not the same model: {listing(problems, 50)}")
