"""The norm of a delta net, which Megatron holds as its difference from one, as it does the model's other norms.

transformers does that with all but this one. Opened contents have transformers' values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from neuronpar.errors import listing
from neuronpar.layouts import Layout
from neuronpar.layouts.contents import Contents
from neuronpar.models import Model, Role
from neuronpar.models.companions import MASTER, STATES
from neuronpar.plan import Held, small


def is_changed(model: Model, name: str) -> bool:
    """Whether a logical tensor is such a norm, or its master."""
    param = model.params.get(name.removesuffix(STATES[MASTER].suffix))
    return bool(param and param.role is Role.DELTA_NORM and "unit_offset_norm" in model.family.traits)


def plain(contents: Contents) -> Contents:
    """From what a layout's reader gives. The stored bytes are kept at hand, for a layout that wants those."""
    if not contents.layout.less_one or not (own := _held(contents)):
        return contents
    added, _ = _moved(contents, own, 1)
    originals = {new.view.store: old.view for old, new in zip(own, added, strict=True)}
    return replace(_with(contents, added), less_one=originals)


def for_layout(contents: Contents, layout: Layout) -> Contents:
    """With the values that `layout` holds, and a report of what has changed."""
    if not (own := _held(contents)):
        return contents
    stored = [one._replace(view=contents.less_one.get(one.view.store, one.view)) for one in own]
    step = bool(contents.less_one) - layout.less_one
    if not step:
        return _with(contents, stored)
    held, errors = _moved(contents, stored, step)
    notes, warnings = report(errors, step)
    return _with(contents, held).said(notes=notes, warnings=warnings)


def report(errors: Mapping[str, float], step: int) -> tuple[list[str], list[str]]:
    """A note, or a warning if any tensor was rounded. `errors` has by how much each was at most."""
    done = (
        f"Megatron holds the norms of delta nets less one, so 1 is {'added to' if step > 0 else 'subtracted from'} "
        f"{listing(errors, 4)}"
    )
    if not (rounded := [name for name, error in errors.items() if error]):
        return [f"{done}. No bits were lost"], []
    return [], [
        f"{done}. Bits were lost: the results in {listing(rounded, 4)} were rounded, by up to "
        f"{max(errors.values()):.2g}, as they are by Megatron-Bridge. Converting with --dtype fp32 keeps more of them"
    ]


def _held(contents: Contents) -> list[Held]:
    model = contents.model
    if Role.DELTA_NORM not in model.roles:
        return []
    norms = (name for name, param in model.params.items() if param.role is Role.DELTA_NORM)
    names = {name + end for name in norms if is_changed(model, name) for end in ("", STATES[MASTER].suffix)}
    return [one for one in contents.held if one.pieces[0].name in names]


def _with(contents: Contents, held: Sequence[Held]) -> Contents:
    names = {one.pieces[0].name for one in held}
    others = (one for one in contents.held if one.pieces[0].name not in names)
    return replace(contents, held=[*others, *held], types=contents.dtypes)


def _moved(contents: Contents, held: Sequence[Held], step: int) -> tuple[list[Held], dict[str, float]]:
    exact = [[value + step for value in values] for values in small.read([one.view for one in held])]
    moved = [
        one._replace(view=small.made(one.view, contents.dtypes[one.pieces[0].name], values))
        for one, values in zip(held, exact, strict=True)
    ]
    errors: dict[str, float] = {}
    for one, wanted, got in zip(moved, exact, small.read([one.view for one in moved]), strict=True):
        error = max((abs(a - b) for a, b in zip(wanted, got, strict=True) if a != b), default=0.0)
        errors.update((piece.name, max(error, errors.get(piece.name, 0.0))) for piece in one.pieces)
    return moved, errors
