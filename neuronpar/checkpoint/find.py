"""From the path that a user gives to the checkpoint that it means."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from neuronpar import storage
from neuronpar.checkpoint import destination, runs
from neuronpar.errors import CheckpointError, NoState, listing
from neuronpar.layouts import LAYOUTS, HuggingFace, OnDisk
from neuronpar.layouts.disk import Place
from neuronpar.layouts.huggingface.folder import optimizer_in
from neuronpar.models.config import CONFIG
from neuronpar.storage import hub, side_files

PathLike = str | os.PathLike[str]


class Found(NamedTuple):
    layout: type[OnDisk]
    place: Place
    notes: list[str]  # on any choice that had to be made

    def __fspath__(self) -> str:
        """So it can be given as a source, and is then not chosen a second time."""
        return self.place.weights

    def passed_over(self, for_hf: bool) -> str:
        """The note for when other weights beside these are read."""
        kind = "adapter weights" if self.place.adapter else "weights"
        remark = f"; {self.place.remark}" if self.place.remark and for_hf else ""
        return f"there are also {self.layout.name} {kind} in {self.place.weights}, not read{remark}"


class NoWeights(CheckpointError):
    """A folder holds no checkpoint at all."""


def find(source: PathLike, sharded: bool = False) -> Found:
    """With `sharded`, Hugging Face's files are passed over."""
    if isinstance(source, Found):
        return source
    path = hub.resolve(source)
    if path.endswith(".json") and not path.endswith(".index.json") and not storage.is_dir(path):
        raise CheckpointError(
            f"{path} is a config, not a checkpoint; give the folder of the weights. "
            "A config is enough only for `inspect --world-size`"
        )
    destination.require_finished(path)
    every = _claims(path)
    wanted = [one for one in every if not (sharded and one.layout is HuggingFace)]
    known = sorted((one for one in wanted if not one.place.bare), key=lambda one: bool(one.place.adapter))
    names = storage.listdir(path) if storage.is_dir(path) else []
    steps = runs.steps(path, names)
    inner = [] if known or steps else _inner(path, names, sharded)
    if known and known[0].layout.coexists and not sharded and runs.EXPORT in runs.inner(path, names):
        # Hugging Face weights go first here too, though they are in a folder of their own.
        with suppress(NoWeights):
            known.insert(0, find(storage.join(path, runs.EXPORT)))
            known[0].notes.insert(0, f"reading {runs.EXPORT}/ in {path}")
    if known or (wanted and not steps and not inner):
        first, *others = known or wanted
        destination.require_finished(first.place.root)
        for other in others:
            if other.place.adapter and other.layout is first.layout and other.layout.by_name:
                continue  # which is merged, or else listed as left out
            first.notes.append(other.passed_over(for_hf=first.layout is HuggingFace))
        claimed = [storage.basename(one.place.weights) for one in known]
        if steps := [name for name in steps if name not in claimed]:
            own = first.place.weights if first.layout.coexists else f"{path} itself"
            first.notes.append(f"reading the weights in {own}, not {listing(steps)}")
        return first
    if steps:
        *earlier, latest = steps
        try:
            found = find(storage.join(path, latest), sharded)
        except CheckpointError as error:
            raise (NoWeights if sharded and isinstance(error, NoWeights) else CheckpointError)(
                f"{error}. Earlier checkpoints there: {listing(earlier[::-1]) or 'none'}"
            ) from None
        notes = [f"reading {latest}, the latest checkpoint in {path}", *found.notes]
        if any(not one.place.bare for one in every):
            notes.append(f"there are also hf weights in {path} itself, not read; they may be later ones")
        return found._replace(notes=notes)
    if inner:
        (name, found), *rest = inner
        notes = [f"reading {name}/ in {path}", *found.notes]
        passed = [*(name for name, _ in rest), *(name for name in ("critic", "value") if name in names)]
        return found._replace(
            notes=notes + [f"there are also weights in {name}/, not read" for name in passed]
        )
    if every:
        raise NoWeights(f"{path} has no shards, and is in Hugging Face form already; `convert` rewrites it")
    if destination.WORK in names:
        raise destination.unfinished(path)
    if "model_index.json" in names:
        parts = [name for name in names if name[0] != "." and storage.is_dir(storage.join(path, name))]
        raise NoWeights(
            f"{path} is a diffusers pipeline; give the folder of one of its models: {listing(parts)}"
        )
    advice = f"; it has {listing(names)}. If one of those holds the weights, give its path" if names else ""
    if names and all(name == CONFIG or side_files.is_loaded(name) for name in names):
        advice = f"; it has only {listing(names)}, so its save or download did not finish"
    raise NoWeights(f"{path} has no weights of a kind that is read here ({', '.join(LAYOUTS)}){advice}")


def find_trained(source: PathLike) -> Found:
    """A trainer that has its optimizer in shards may also save a copy of the weights, which is passed over."""
    found = find(source)
    if found.layout is HuggingFace and not optimizer_in(found.place.root):
        with suppress(NoWeights):
            return find(source, sharded=True)
        root = found.place.root
        if steps := runs.steps(root, storage.listdir(root)):
            note = f"reading {steps[-1]}, since the weights in {root} itself have no optimizer"
            return find(storage.join(root, steps[-1]))._replace(notes=[note])
        if not isinstance(source, Found) and not storage.exists(os.fspath(source)):
            raise NoState(
                f"an optimizer is not downloaded from the Hub; download {os.fspath(source)}, and give its folder"
            )
    return found


def _claims(path: str) -> list[Found]:
    """Where one layout's files are a special case of another's, they are the first one's."""
    found: list[Found] = []
    for layout in LAYOUTS.values():
        taken = {one.place.weights.rstrip("/") for one in found if one.layout is not HuggingFace}
        places = (place for place in layout.locate(path) if not (layout.coexists and _is_in(place, taken)))
        found += [Found(layout, place, []) for place in places]
    return found


def _is_in(place: Place, folders: Collection[str]) -> bool:
    return storage.is_file(place.weights) and storage.parent(place.weights) in folders


def _inner(path: str, names: list[str], sharded: bool) -> list[tuple[str, Found]]:
    """The checkpoints in the folders that trainers put between a run or a step and its weights."""
    found = []
    for name in runs.inner(path, names):
        with suppress(NoWeights):
            found.append((name, find(storage.join(path, name), sharded)))
    return found
