"""Saving the tensors of ranks that are in touch, or of one rank that has them all.

Each file has one writer, so storage needs no shared writes. The writer of a file that no rank holds all of
reads the rest from the other ranks' memory, a tile at a time.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.write import write
from neuronpar.errors import SyncError
from neuronpar.layouts import Rank
from neuronpar.layouts.contents import NO_DRIFT, Contents
from neuronpar.live import fingerprints, saving
from neuronpar.live.fingerprints import Cell
from neuronpar.live.pull import Offer, Peer, rank_of, serving
from neuronpar.live.saving import Inventory, Save, Saved
from neuronpar.plan import Held, Shape, Source
from neuronpar.ranks.team import Team


class _Announcement(NamedTuple):
    settings: dict[str, str]
    inventory: Inventory
    offers: Sequence[Offer]
    rank: Rank


def save_together(save: Save, team: Team) -> Saved:
    settings = {**save.settings, "dst": os.path.normpath(save.target.path)}
    everyone = team.collect(
        lambda: _Announcement(settings, save.inventory(), list(map(Offer.of, save.parts)), save.rank)
    )
    announced = team.run(lambda: _announced(save, everyone))
    shapes = announced.model.shapes
    holdings = [
        fingerprints.boxes_of((piece for offer in other.offers for piece in offer.pieces), shapes)
        for other in everyone
    ]
    peers = {rank: Peer(team, rank) for rank in range(team.size) if rank != team.rank}
    held = team.run(lambda: _one_copy(save, team, everyone, peers, holdings, shapes))
    if drifted := _drifted(save, team, everyone, holdings):
        order = sorted(range(team.size), key=lambda i: attrgetter("pp", "ep", "tp")(everyone[i].rank))
        firsts = dict(
            zip(order, saving.first_holders([holdings[i] for i in order], set(drifted)), strict=True)
        )
        holdings = [firsts[rank] for rank in range(team.size)]
        held = team.run(lambda: _one_copy(save, team, everyone, peers, holdings, shapes))

    @contextmanager
    def deal(blueprint: Blueprint) -> Iterator[list[str]]:
        writers, shared = saving.divide(blueprint, holdings, shapes, save.writers)
        own = [name for name, writer in writers.items() if writer == team.rank]
        slots = (slot for name in shared.intersection(own) for slot in blueprint.files[name].slots)
        names = {piece.name for slot in slots for piece in slot.entry.pieces}
        needed = {rank_of(one) for one in held if any(piece.name in names for piece in one.pieces)} - {None}
        clients = team.exchange(dict.fromkeys(peers.keys() & needed))
        with serving(team, save.parts, clients):
            try:
                yield own
            finally:
                for rank in peers.keys() & needed:
                    peers[rank].dismiss()

    holders = saving.holders(holdings) if announced.training else {}
    written = write(replace(announced, held=held, holders=holders), save.target, team, deal)
    warnings = [] if team.rank else [*written.warnings, *saving.drift_warning(save, drifted)]
    return Saved(
        path=written.path, complete=True, bytes=written.own_bytes, notes=written.notes, warnings=warnings
    )


def _announced(save: Save, everyone: Sequence[_Announcement]) -> Contents:
    for rank, other in enumerate(everyone):
        if differing := saving.disagreement(everyone[0].settings, other.settings):
            raise SyncError(f"rank {rank} and rank 0 are not saving the same thing: {differing}")
    return save.contents(Inventory.merged(other.inventory for other in everyone))


def _drifted(
    save: Save, team: Team, everyone: Sequence[_Announcement], holdings: Sequence[Sequence[Cell]]
) -> list[str]:
    """The tensors whose copies differ, and may."""
    taken = team.collect(lambda: save.prints(fingerprints.Grid(box for boxes in holdings for box in boxes)))
    drifted = saving.differing(save, {f"rank {rank}": own for rank, own in enumerate(taken)})
    if drifted and save.replicas is None:  # drift explains no difference between data-parallel replicas
        for place in {other.rank for other in everyone}:
            alike = {f"rank {i}": own for i, own in enumerate(taken) if everyone[i].rank == place}
            saving.differing(replace(save, tolerated=NO_DRIFT), alike)
    return drifted


def _one_copy(
    save: Save,
    team: Team,
    everyone: Sequence[_Announcement],
    peers: Mapping[int, Peer],
    holdings: Sequence[Sequence[Cell]],
    shapes: Mapping[str, Shape],
) -> list[Held]:
    """Own pieces come first, and then the nearest rank's, which spreads the reads over replicas."""
    held: dict[object, Held] = {}
    for rank in ((team.rank + step) % team.size for step in range(team.size)):
        boxes = set(holdings[rank])
        for index, offer in enumerate(everyone[rank].offers):
            pieces = tuple(p for p in offer.pieces if boxes.issuperset(fingerprints.boxes_of([p], shapes)))
            if pieces and pieces not in held:
                one = peers[rank].held(index, offer) if rank in peers else save.parts[index].held()
                held[pieces] = one._replace(pieces=pieces)
    if missing := Source(shapes, held.values()).missing():
        raise save.incomplete(missing)
    return list(held.values())
