"""Saving within a process group.

Each file has one writer, so storage needs no shared writes. The writer of a file that no rank holds all of
reads the rest from the other ranks' memory, a tile at a time.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from neuronpar.checkpoint import write
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.destination import Destination
from neuronpar.errors import SyncError
from neuronpar.layouts import Rank
from neuronpar.layouts.base import NO_DRIFT
from neuronpar.live import fingerprints, saving
from neuronpar.live.pull import Offer, Peer, serving
from neuronpar.live.saving import Inventory, Save, Saved
from neuronpar.plan import Held, Shape, Source
from neuronpar.ranks.gloo import Connected


class _Announcement(NamedTuple):
    settings: dict[str, str]
    inventory: Inventory
    offers: Sequence[Offer]
    rank: Rank


class _Plan(NamedTuple):
    blueprint: Blueprint
    destination: Destination
    division: saving.Division
    source: Source
    peers: list[Peer]


def save_together(save: Save, team: Connected) -> Saved:
    everyone = team.collect(
        lambda: _Announcement(
            {**save.settings, "dst": os.path.normpath(save.dst)},
            save.inventory(),
            list(map(Offer.of, save.parts)),
            save.rank,
        )
    )
    blueprint, shapes = team.run(lambda: _draw(save, everyone))
    holdings = [
        fingerprints.boxes_of((piece for offer in other.offers for piece in offer.pieces), shapes)
        for other in everyone
    ]
    plan = team.run(lambda: _plan(save, team, everyone, blueprint, shapes, holdings))
    taken = team.collect(lambda: save.prints(fingerprints.Grid(box for boxes in holdings for box in boxes)))
    drifted = saving.differing(save, {f"rank {rank}": own for rank, own in enumerate(taken)})
    if drifted and save.replicas is None:  # drift explains no difference between data-parallel replicas
        for place in {other.rank for other in everyone}:
            alike = {f"rank {i}": own for i, own in enumerate(taken) if everyone[i].rank == place}
            saving.differing(replace(save, tolerated=NO_DRIFT), alike)
    if drifted:
        order = sorted(range(team.size), key=lambda i: attrgetter("pp", "ep", "tp")(everyone[i].rank))
        firsts = dict(
            zip(order, saving.first_holders([holdings[i] for i in order], set(drifted)), strict=True)
        )
        holdings = [firsts[rank] for rank in range(team.size)]
        plan = team.run(lambda: _plan(save, team, everyone, blueprint, shapes, holdings))
    destination = plan.destination

    with ExitStack() as cleanup:

        def begin() -> None:
            cleanup.enter_context(destination.locked(wait=True))
            destination.check(())
            cleanup.push(lambda failed, *_: destination.discard() if failed else None)
            destination.prepare(keep=False)
            write.require_space(destination.root, blueprint.nbytes())

        team.lead(begin)
        team.run(destination.attach)
        written, warnings = team.run(lambda: _write(save, team, plan))
        team.lead(lambda: write.publish(blueprint, destination))
    return Saved(
        path=destination.root,
        complete=True,
        bytes=written,
        notes=list(blueprint.notes),
        warnings=[
            *(() if team.rank else [*blueprint.warnings, *saving.drift_warning(save, drifted)]),
            *warnings,
        ],
    )


def _draw(save: Save, everyone: Sequence[_Announcement]) -> tuple[Blueprint, dict[str, Shape]]:
    for rank, other in enumerate(everyone):
        if differing := saving.disagreement(everyone[0].settings, other.settings):
            raise SyncError(f"rank {rank} and rank 0 are not saving the same thing: {differing}")
    return save.draw(Inventory.merged(other.inventory for other in everyone))


def _plan(
    save: Save,
    team: Connected,
    everyone: Sequence[_Announcement],
    blueprint: Blueprint,
    shapes: dict[str, Shape],
    holdings: Sequence[Sequence[fingerprints.Cell]],
) -> _Plan:
    # Own pieces come first, and then the nearest rank's, which spreads the reads over replicas.
    ranks = [(team.rank + step) % team.size for step in range(team.size)]
    peers = {rank: Peer(team, rank) for rank in ranks[1:]}
    held: dict[object, Held] = {}
    for rank in ranks:
        boxes = set(holdings[rank])
        for index, offer in enumerate(everyone[rank].offers):
            pieces = tuple(
                piece for piece in offer.pieces if boxes.issuperset(fingerprints.boxes_of([piece], shapes))
            )
            if pieces and pieces not in held:
                one = peers[rank].held(index, offer) if rank in peers else save.parts[index].held()
                held[pieces] = one._replace(pieces=pieces)
    source = Source(shapes, held.values())
    if missing := source.missing():
        raise save.incomplete(missing)
    division = saving.divide(blueprint, holdings, shapes)
    return _Plan(blueprint, save.destination(blueprint), division, source, list(peers.values()))


def _write(save: Save, team: Connected, plan: _Plan) -> tuple[int, list[str]]:
    writers = plan.division.writers
    clients = {writers[name] for name in plan.division.shared}
    with serving(team, save.parts, clients - {team.rank}):
        try:
            own = (name for name, writer in writers.items() if writer == team.rank)
            return save.write(plan.source, {plan.destination.path(n): plan.blueprint.files[n] for n in own})
        finally:
            for peer in plan.peers if team.rank in clients else ():
                peer.dismiss()
