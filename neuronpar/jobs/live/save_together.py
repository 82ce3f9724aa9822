"""Saving within a process group.

Each file has one writer, so storage needs no shared writes. The writer of a file that no rank holds all of
reads the rest from the other ranks' memory, a tile at a time.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from neuronpar.errors import SyncError
from neuronpar.jobs import writing
from neuronpar.jobs.blueprint import Blueprint
from neuronpar.jobs.connected import Connected
from neuronpar.jobs.destination import Destination
from neuronpar.jobs.live import prints, saving
from neuronpar.jobs.live.peers import Offer, Peer, serving
from neuronpar.jobs.live.saving import Inventory, Save, Saved
from neuronpar.plan import Source


class _Announcement(NamedTuple):
    settings: dict[str, str]
    inventory: Inventory
    offers: Sequence[Offer]


class _Plan(NamedTuple):
    blueprint: Blueprint
    destination: Destination
    division: saving.Division
    grid: prints.Grid
    source: Source
    peers: list[Peer]


def save_together(save: Save, team: Connected) -> Saved:
    everyone = team.collect(
        lambda: _Announcement(
            {**save.settings, "dst": os.path.normpath(save.dst)},
            save.inventory(),
            list(map(Offer.of, save.parts)),
        )
    )
    plan = team.run(lambda: _plan(save, team, everyone))
    taken = team.collect(lambda: save.prints(plan.grid))
    saving.require_agreement(save.model, {f"rank {rank}": own for rank, own in enumerate(taken)})
    blueprint, destination = plan.blueprint, plan.destination

    with ExitStack() as cleanup:

        def begin() -> None:
            cleanup.enter_context(destination.locked(wait=True))
            destination.check(())
            cleanup.push(lambda failed, *_: destination.discard() if failed else None)
            destination.prepare(keep=False)
            writing.require_space(destination.root, blueprint.nbytes())

        team.lead(begin)
        team.run(destination.attach)
        written, warnings = team.run(lambda: _write(save, team, plan))
        team.lead(lambda: writing.publish(blueprint, destination))
    return Saved(
        path=destination.root,
        complete=True,
        bytes=written,
        notes=list(blueprint.notes),
        warnings=[*(() if team.rank else blueprint.warnings), *warnings],
    )


def _plan(save: Save, team: Connected, everyone: Sequence[_Announcement]) -> _Plan:
    for rank, other in enumerate(everyone):
        if differing := saving.disagreement(everyone[0].settings, other.settings):
            raise SyncError(f"rank {rank} and rank 0 are not saving the same thing: {differing}")
    blueprint, shapes = save.draw(Inventory.merged(other.inventory for other in everyone))
    held = {tuple(part.pieces): part.held() for part in save.parts}
    # Own pieces come first, and then the nearest rank's, which spreads the reads over replicas.
    ranks = [(team.rank + step) % team.size for step in range(1, team.size)]
    peers = [Peer(team, rank) for rank in ranks]
    for rank, peer in zip(ranks, peers, strict=True):
        for index, offer in enumerate(everyone[rank].offers):
            if tuple(offer.pieces) not in held:
                held[tuple(offer.pieces)] = peer.held(index, offer)
    source = Source(shapes, held.values())
    if missing := source.missing():
        raise save.incomplete(missing)
    holdings = [
        prints.boxes_of((piece for offer in other.offers for piece in offer.pieces), shapes)
        for other in everyone
    ]
    grid = prints.Grid(box for boxes in holdings for box in boxes)
    division = saving.divide(blueprint, holdings, shapes)
    return _Plan(blueprint, save.destination(blueprint), division, grid, source, peers)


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
