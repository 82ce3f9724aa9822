"""Saving a layout of several ranks with no process group: they come in any order, and meet only in the destination.

A rank writes the files that it holds all of. What it has of other files it leaves in the working folder,
with a receipt. Whoever finds every rank's receipt writes those files, and publishes the checkpoint.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from neuronpar import dtypes, storage
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.destination import Destination
from neuronpar.checkpoint.displaced import remarks
from neuronpar.checkpoint.identity import digest
from neuronpar.checkpoint.publish import publish, require_space
from neuronpar.errors import LayoutError, OutputError, listing, overflow_warning
from neuronpar.formats import jsonfile, safetensors
from neuronpar.layouts import Rank
from neuronpar.live import fingerprints, saving
from neuronpar.live.fingerprints import Cell, Print
from neuronpar.live.saving import Inventory, Save, Saved
from neuronpar.live.tensor import source_of
from neuronpar.models import quantization
from neuronpar.models.companions import STATES
from neuronpar.plan import Entry, Frame, Held, Shape, Source, Tensor

_SETTINGS = "ranks.json"
_VERSION = "1"  # of what ranks leave for one another
_NO_SAVE_ID = (
    "these ranks share no process group, so pass a save_id, such as the step. Without one, a restarted job could "
    "complete an abandoned save with weights from two steps"
)


def save_alone(save: Save) -> Saved:
    ranks = save.layout.ranks(save.model)
    own = _index(save, ranks)
    holdings = [
        fingerprints.boxes_of((piece for part in save.parts for piece in part.pieces), save.model.shapes)
        if index == own
        else fingerprints.boxes_of(
            (p for t in _with_state(save, save.layout.tensors(save.model, rank)) for p in t.pieces),
            save.model.shapes,
        )
        for index, rank in enumerate(ranks)
    ]
    inventory = save.inventory()
    # Only the last rank knows the whole optimizer, so all else waits for it, and it plans the files anew.
    blueprint, shapes, destination = _plan(replace(save, groups=()), _guessed(save, inventory))
    shapes = save.model.shapes if save.groups else shapes
    files, spilled = _portion(
        save, blueprint, shapes, saving.first_holders(holdings, save.tolerated.names), own
    )
    with destination.locked(wait=True):
        displaced = destination.check()
        _enter(save, destination, len(ranks))
        outputs = {destination.path(name): blueprint.files[name] for name in files}
        if spilled:
            outputs[_path(destination, own, "safetensors")] = _spill_frame(spilled, inventory)
        for path in (_path(destination, own, "json"), *outputs):  # of an earlier attempt
            storage.remove(path)
    require_space(destination.root, sum(frame.size for frame in outputs.values()))
    written, warnings = _write(save, source_of(shapes, save.parts), outputs)
    receipt = {
        "inventory": inventory if save.groups else inventory[:2],
        "files": {name: _digest(blueprint.files[name]) for name in files},
        "spilled": spilled,
        "prints": save.prints(fingerprints.Grid(box for boxes in holdings for box in boxes)),
    }
    with destination.locked(wait=True):
        if differing := _disagreement(save, destination):
            raise OutputError(
                f"another save has taken the place of this one in {destination.root}: {differing}"
            )
        storage.write_bytes(_path(destination, own, "json"), jsonfile.dumps(receipt), save.target.fsync)
        waiting = [ranks[index] for index in _waiting(destination, len(ranks))]
        notes, stale = ([], []) if waiting else remarks(destination.root, displaced, False, False)
        saved = Saved(
            path=destination.root,
            complete=False,
            bytes=written,
            waiting_for=waiting,
            notes=notes,
            warnings=[*warnings, *stale, *([_NO_SAVE_ID] if save.save_id is None else [])],
        )
        if waiting:
            return saved
        try:
            return _finish(save, ranks, destination, saved)
        except BaseException:
            destination.discard()  # or the first rank of the next attempt would complete this one
            raise


def _with_state(save: Save, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [*tensors, *(STATES[kind].follow(tensor, {}) for kind in save.model.states for tensor in tensors)]


def _plan(save: Save, inventory: Inventory) -> tuple[Blueprint, dict[str, Shape], Destination]:
    contents = save.contents(inventory)
    blueprint = save.target.blueprint(contents)
    return blueprint, contents.model.shapes, save.target.destination(contents, blueprint)


def _write(save: Save, source: Source, files: Mapping[str, Frame]) -> tuple[int, list[str]]:
    """Writes frames to their paths. Returns the bytes written, and warnings."""
    outputs = [(storage.sink(path, frame.size), frame) for path, frame in files.items()]
    outcome = source.write(outputs, save.target.limits, flush=save.target.fsync)
    return outcome.bytes_written, overflow_warning(outcome.overflowed)


def _index(save: Save, ranks: Sequence[Rank]) -> int:
    for index, rank in enumerate(ranks):
        if save.rank in (rank, replace(rank, etp=None)) or rank == replace(save.rank, etp=None):
            return index
    raise LayoutError(
        f"with no process group, {save.layout} is saved by {listing(ranks)}, not by {save.rank}"
    )


def _guessed(save: Save, inventory: Inventory) -> Inventory:
    """With a type for the tensors of other stages and experts. The last rank learns the true ones."""
    sizes: Counter[str] = Counter()
    for part in save.parts:
        sizes[part.dtype.name] += prod(part.shape)
    params = save.model.params
    alike = {
        (params[name].role, params[name].bias): t for name, t in inventory.types.items() if name in params
    }
    usual = sizes.most_common(1)[0][0]
    guesses = {name: alike.get((param.role, param.bias), usual) for name, param in params.items()}
    return inventory._replace(types=guesses | inventory.types)


def _portion(
    save: Save,
    blueprint: Blueprint,
    shapes: Mapping[str, Shape],
    holdings: Sequence[Sequence[Cell]],
    own: int,
) -> tuple[list[str], list[Cell]]:
    """The files that this rank writes, and the boxes that it leaves for the last rank."""
    names = set(shapes)
    files: list[str] = []
    # Which tensors share a Hugging Face file, and which have scales, depends on types that were guessed.
    if not (save.groups or save.target.layout.by_name or quantization.block_scales(save.model.config)):
        modelled = [[box for box in boxes if box.name in save.model.params] for boxes in holdings]
        writers, shared = saving.divide(blueprint, modelled, shapes)
        files = [name for name, writer in writers.items() if writer == own and name not in shared]
        names = {p.name for name in shared for slot in blueprint.files[name].slots for p in slot.entry.pieces}
    earlier = {box for boxes in holdings[:own] for box in boxes}
    return files, [box for box in dict.fromkeys(holdings[own]) if box.name in names and box not in earlier]


def _waiting(destination: Destination, count: int) -> list[int]:
    present = set(storage.listdir(destination.work))
    return [
        index for index in range(count) if storage.basename(_path(destination, index, "json")) not in present
    ]


def _settings(save: Save) -> dict[str, str]:
    return save.settings | {"version": _VERSION}


def _disagreement(save: Save, destination: Destination) -> str:
    """How the save that is under way in the destination differs from this one."""
    path = storage.join(destination.work, _SETTINGS)
    return saving.disagreement(_settings(save), jsonfile.read(path)) if storage.exists(path) else "it is gone"


def _enter(save: Save, destination: Destination, count: int) -> None:
    """Joins the save that is under way in the destination, or starts one.

    One that every rank has been to was killed while it published. Joining it would publish its weights.
    """
    path = storage.join(destination.work, _SETTINGS)
    begun = _SETTINGS in storage.listdir(destination.work) and storage.open_store(path).size
    if begun and _waiting(destination, count) and not destination.is_publishing():
        differing = _disagreement(save, destination)
        if not differing:
            destination.attach(destination.is_in_place())
            return
        if not save.target.overwrite:
            raise OutputError(
                f"other ranks have begun a different save in {destination.root}: {differing}. If that one was "
                "abandoned, pass overwrite=True"
            )
    storage.remove(path)  # first, so that nobody joins what is half removed
    destination.prepare(keep=False)
    storage.write_bytes(path, jsonfile.dumps(_settings(save)), save.target.fsync)


def _finish(save: Save, ranks: Sequence[Rank], first: Destination, saved: Saved) -> Saved:
    storage.remove(storage.join(first.work, _SETTINGS))  # from here on, nobody joins
    receipts = [jsonfile.read(_path(first, index, "json")) for index in range(len(ranks))]
    drifted = saving.differing(
        save,
        {
            str(rank): [Print(_cell(cell), *rest) for cell, *rest in receipt["prints"]]
            for rank, receipt in zip(ranks, receipts, strict=True)
        },
    )
    inventory = Inventory.merged(Inventory(*receipt["inventory"]) for receipt in receipts)
    blueprint, shapes, destination = _plan(save, inventory)
    destination.prepare(keep=True)
    done = {name: stamp for receipt in receipts for name, stamp in receipt["files"].items()}
    if wrong := [
        n for n, stamp in done.items() if n not in blueprint.files or _digest(blueprint.files[n]) != stamp
    ]:
        raise LayoutError(
            f"{listing(wrong, 4)} were written for another config or other types than the other ranks have; "
            "give every rank the same config and dtype, or save within a process group"
        )
    held = []
    for index, receipt in enumerate(receipts):
        views = safetensors.read(_path(first, index, "safetensors")) if receipt["spilled"] else {}
        for key, box in enumerate(receipt["spilled"]):
            held.append(Held(f"{box[0]} of {ranks[index]}", views[str(key)], [_cell(box).piece()]))
    rest = {
        destination.path(n): frame for n, frame in blueprint.files.items() if frame.slots and n not in done
    }
    written, warnings = _write(save, Source(shapes, held), rest)
    publish(blueprint, destination)
    return replace(
        saved,
        complete=True,
        bytes=saved.bytes + written,
        notes=[*blueprint.notes, *saved.notes],
        warnings=[*blueprint.warnings, *saved.warnings, *warnings, *saving.drift_warning(save, drifted)],
    )


def _path(destination: Destination, index: int, ending: str) -> str:
    return storage.join(destination.work, f"rank{index}.{ending}")


def _spill_frame(boxes: Sequence[Cell], inventory: Inventory) -> Frame:
    entries = [
        Entry(str(key), dtypes.parse(inventory.types[box.name]), box.extent, [box.piece()])
        for key, box in enumerate(boxes)
    ]
    return safetensors.frame(entries)


def _cell(stored: Sequence[Any]) -> Cell:
    return Cell(stored[0], tuple(stored[1]), tuple(stored[2]))


def _digest(frame: Frame) -> str:
    return digest([frame.data])
