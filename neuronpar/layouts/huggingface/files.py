"""The weight files of a Hugging Face folder: which to read, and how to divide tensors over new ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, if_usable, listing, plain
from neuronpar.formats import jsonfile, safetensors, torchzip
from neuronpar.formats.state_dicts import read_weights
from neuronpar.layouts.huggingface.folder import INDEX, choose
from neuronpar.plan import Entry, Frame, Shape, View

# Metadata on how one file was written. The rest is the model's, as a diffusers adapter's alpha is.
_OF_THE_FILE = ("format", "DCP_SHARDING_INFO", "DCP_VERSION")


class WeightFiles(NamedTuple):
    format: Literal["safetensors", "pytorch"]
    start: str  # the file that a loader starts from
    views: dict[str, View]
    absent: dict[str, str]  # names that the index gives a file which lacks them
    left_out: dict[str, str]
    warnings: list[str]
    metadata: dict[str, str]

    @property
    def from_lightning(self) -> bool:
        return f"pytorch-lightning_version in {self.start}" in self.left_out


def is_stray(path: str) -> bool:
    """Whether a file has no tensor in common with the model of its folder, whatever their names begin with."""
    folder = storage.parent(path)
    chosen = choose(storage.listdir(folder)) if storage.is_file(path) else []
    if chosen and storage.basename(path) not in chosen:
        with if_usable():
            own, theirs = (
                {tuple(name.split(".")[-3:]) for name in read(one).views} for one in (path, folder)
            )
            return own.isdisjoint(theirs)
    return False


def read(
    path: str, select: Callable[[Mapping[str, Shape]], Collection[str]] = lambda names: names
) -> WeightFiles:
    """The tensors of a folder, an index or one file. Of those that an index names, only what `select` keeps."""
    if storage.is_dir(path):
        folder, present = path, storage.listdir(path)
        names = choose(present)
    else:
        folder, present, names = storage.parent(path), [], [storage.basename(path)]
    weights = WeightFiles(
        "safetensors" if ".safetensors" in names[0] else "pytorch", names[0], {}, {}, {}, [], {}
    )
    if names[0] + INDEX in present:
        weights.warnings.append(
            f"{folder} has both {names[0]} and {names[0]}{INDEX}. As in transformers, the single file is read "
            "and the index is ignored"
        )
    placed = _read_index(storage.join(folder, names[0])) if names[0].endswith(INDEX) else {}
    chosen = select(dict.fromkeys(placed, ())) if placed else ()
    if placed:
        names = sorted({placed[name] for name in chosen})
        _require_all(folder, names, set(placed.values()))
    homes: dict[str, str] = {}
    paths = [storage.inside(folder, name) for name in names]
    read = storage.map_io(lambda path: read_weights(path, weights.format), paths, paths[-1])
    for file, (views, others, metadata) in zip(names, read, strict=True):
        _take_metadata(weights, file, metadata)
        weights.left_out.update((f"{name} in {file}", reason) for name, reason in others.items())
        for name, view in views.items():
            if name in placed and name not in chosen:
                continue
            if placed.get(name, file) != file:
                weights.left_out[f"{name} in {file}"] = f"the index names the copy in {placed[name]}"
            elif homes.setdefault(name, file) != file:
                raise CheckpointError(
                    f"{plain(name)} is in both {homes[name]} and {file}, and no index in {folder} says which "
                    "to take; remove the stale file"
                )
            else:
                weights.views[name] = view
    weights.absent.update((name, placed[name]) for name in chosen if name not in weights.views)
    if not weights.views:
        advice = (
            f" in a state dict, only {listing(weights.left_out)}. If one of those is a whole pickled module, load "
            "it with torch and save its state_dict()"
        )
        raise CheckpointError(f"{path} holds no tensors{advice if weights.left_out else ''}")
    return weights


def _take_metadata(weights: WeightFiles, file: str, metadata: Mapping[str, str]) -> None:
    for key, text in metadata.items():
        if "hash" in key and key.startswith(("modelspec.", "sshs_")):
            weights.left_out[f"{key} in {file}"] = "a hash of the old file"
        elif key not in _OF_THE_FILE and weights.metadata.setdefault(key, text) != text:
            weights.left_out[f"{key} in {file}"] = "an earlier file's metadata has another value"


def _read_index(path: str) -> dict[str, str]:
    placed = jsonfile.read(path).get("weight_map")
    if (
        not placed
        or not isinstance(placed, dict)
        or not all(isinstance(file, str) for file in placed.values())
    ):
        raise CheckpointError(f"{path}: its weight_map must map each tensor's name to a file's")
    return placed


def _require_all(folder: str, names: Sequence[str], indexed: Collection[str]) -> None:
    there = storage.map_io(lambda name: storage.is_file(storage.inside(folder, name)), names)
    if missing := [name for name, found in zip(names, there, strict=True) if not found]:
        others = sorted(
            n for n in storage.listdir(folder) if n.endswith((".safetensors", ".bin")) and n not in indexed
        )
        advice = "Finish the download or copy"
        if others:
            advice = f"The folder has {listing(others, 64)}, which the index does not name, so the index may be stale"
        raise CheckpointError(
            f"the index in {folder} names files that are missing: {listing(missing, 200)}. {advice}"
        )


def frames(
    entries: Sequence[Entry], single: str, limit: int, metadata: Mapping[str, str] = {}
) -> tuple[dict[str, Frame], str]:
    """The files, and which of them a loader starts from. A tensor above `limit` bytes gets its own file."""
    parts: list[list[Entry]] = [[]]
    size = total = 0
    for entry in entries:
        nbytes = entry.nbytes
        if parts[-1] and size + nbytes > limit:
            parts.append([])
            size = 0
        parts[-1].append(entry)
        size += nbytes
        total += nbytes
    if len(parts) == 1:
        return {single: _frame(single, parts[0], metadata)}, single
    stem, _, ending = single.rpartition(".")
    named = {f"{stem}-{i:05}-of-{len(parts):05}.{ending}": part for i, part in enumerate(parts, 1)}
    placed = {entry.name: name for name, part in named.items() for entry in part}
    index: dict[str, Any] = {"metadata": {"total_size": total}, "weight_map": dict(sorted(placed.items()))}
    files = {name: _frame(name, part, metadata) for name, part in named.items()}
    return {**files, single + INDEX: Frame(jsonfile.dumps(index))}, single + INDEX


def _frame(name: str, entries: list[Entry], metadata: Mapping[str, str]) -> Frame:
    stem, _, ending = name.rpartition(".")
    if ending == "safetensors":
        return safetensors.frame(entries, metadata)
    return torchzip.frame({entry.name: entry for entry in entries}, stem)
