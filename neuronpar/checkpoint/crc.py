"""The CRCs of zip members that a job has read only a part of. The engine checks the others as it reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from neuronpar.layouts.contents import Contents
from neuronpar.plan import Held, Limits, Piece, check_members, uncovered
from neuronpar.plan.boxes import meet
from neuronpar.plan.engine import Member


def unchecked(held: Iterable[Held], read: Sequence[Contents]) -> dict[Member, Held]:
    """The members with any of `held` that no job has read whole from any of `read`."""
    checked = set().union(*(contents.source.checked for contents in read))
    members = {(one.view.store.name, one.view.checksum): one for one in held if one.view.checksum}
    return {member: one for member, one in members.items() if member not in checked}


def check_rest(read: Contents, names: Collection[str], limits: Limits) -> None:
    """After a job has read these tensors, checks their members that also hold something else, such as padding."""
    held = (one for one in read.held if any(piece.name in names for piece in one.pieces))
    check_members(unchecked(held, [read]), limits)


def check_loaded(
    opened: Contents,
    read: Sequence[Contents],
    pieces: Sequence[Piece],
    limits: Limits,
    asked: bool,
    ignored: Collection[str] = (),
) -> None:
    """Checks all that `pieces` were loaded from, if they are the whole model or the caller has asked for it."""
    held = [one for one in (*opened.held, *opened.head_copies) if one.view.checksum]
    if not held:
        return
    loaded: dict[str, list[Piece]] = {}
    for piece in pieces:
        loaded.setdefault(piece.name, []).append(piece)
    model = read[0].model
    needed = {name: model.shapes[name] for name in (*model.params, *loaded) if name not in ignored}
    if needed.keys() <= loaded.keys() and not uncovered(needed, [p for p in pieces if p.name in needed]):
        held = [one for one in held if any(piece.name not in ignored for piece in one.pieces)]
    elif asked:
        scales = {name + one.suffix for name in loaded for one in opened.model.companions.get(name, ())}
        held = [
            one
            for one in held
            if any(p.name in scales or any(meet(p, q) for q in loaded.get(p.name, ())) for p in one.pieces)
        ]
    else:
        return
    check_members(unchecked(held, read), limits)
