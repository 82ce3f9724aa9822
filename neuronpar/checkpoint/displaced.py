"""What new files displace in a folder: those of the same names, and the parts of the checkpoint that is there."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from neuronpar import storage
from neuronpar.checkpoint import manifest, run_record
from neuronpar.errors import OutputError, listing
from neuronpar.layouts import LAYOUTS, OnDisk
from neuronpar.models.config import ADAPTER_CONFIG, CONFIG
from neuronpar.storage import side_files

_TOKENIZERS_OWN = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_STATE = re.compile(r"((.*/)?(optim|optimizer_\d+|optimizer\.(pt|bin)))(/|$)")


class Displaced(NamedTuple):
    """Names relative to the folder. A subfolder stands for its files if nothing in it stays."""

    old: list[str]  # in the order to move them away
    new: list[str]  # in the order to move them in
    staying: list[str]  # the other files in subfolders that gain or lose any, and the other top-level names


def earlier_checkpoint(root: str, names: Collection[str], adapter: bool, new: OnDisk) -> list[str]:
    """The files in `root` that must not lie beside a checkpoint of these `names`.

    An adapter and a model do not displace each other. Side files go only with a tokenizer to replace them,
    and only from a folder that is a model's or a tokenizer's: elsewhere, a vocab.txt may be anything. An
    optimizer goes if a new one comes, or if neuronpar wrote it with the weights that go.
    """
    rivals = [layout for layout in LAYOUTS.values() if new.coexists or not layout.coexists]
    parts = [name for layout in rivals for name in layout.parts(root, adapter)]
    present = storage.listdir(root)
    if not adapter:
        parts += [name for name in present if name in (manifest.MANIFEST, manifest.EXTRAS)]
    if run_record.RECORD in names or storage.exists(storage.join(root, run_record.RECORD)):
        iteration = run_record.iteration_in(root)
        parts += [name for layout in LAYOUTS.values() for name in layout.training_parts(root, iteration)]
        parts += run_record.parts(root)
    is_models = bool(parts) or any(name in present for name in (CONFIG, ADAPTER_CONFIG, *_TOKENIZERS_OWN))
    return parts + (side_files.loaded_in(root) if is_models and side_files.has_vocabulary(names) else [])


def displaced(root: str, names: Sequence[str], parts: Iterable[str], ignored: Collection[str]) -> Displaced:
    """`names` are the new files, markers last, and `parts` the old ones to go. `ignored` count as absent."""
    going = {*names, *parts}
    touched = {name.partition("/")[0] for name in going}
    present = [name for name in _entries(root, touched) if not within(name, ignored)]
    staying = [name for name in present if name not in going and not _is_link_to_folder(root, name, touched)]
    kept = {folder for name in staying for folder in _prefixes(name)}
    if clashes := sorted({*staying}.intersection(p for n in names for p in _prefixes(n)) | kept & {*names}):
        raise OutputError(
            f"{listing(clashes)} in {root} is in the way, and is no part of a checkpoint; move it"
        )

    def unit(name: str) -> str:
        """Where a rename is a copy, only a file is moved or not moved as a whole."""
        return name if storage.is_remote(root) else next(p for p in _prefixes(name) if p not in kept)

    new = list(dict.fromkeys(map(unit, reversed(names))))[::-1]
    old = {unit(name) for name in {*present}.difference(staying)}
    if not storage.is_remote(root):  # folders with no file in them
        old.update(n for n in new if not within(n, ignored) and os.path.lexists(storage.join(root, n)))
    order = {name: -index for index, name in enumerate(new)}
    return Displaced(sorted(old, key=lambda name: (order.get(name, 1), name)), new, staying)


def within(name: str, units: Collection[str]) -> bool:
    return any(prefix in units for prefix in _prefixes(name))


def _prefixes(name: str) -> Iterator[str]:
    """The folders that lead to a name, and then itself."""
    end = 0
    while (end := name.find("/", end + 1)) > 0:
        yield name[:end]
    yield name


def _entries(root: str, touched: Collection[str]) -> Iterator[str]:
    for name in storage.listdir(root):
        path = storage.join(root, name)
        if name in touched and storage.is_dir(path) and not os.path.islink(path):
            yield from (f"{name}/{inner}" for inner in storage.walk(path))
        else:
            yield name


def _is_link_to_folder(root: str, name: str, touched: Collection[str]) -> bool:
    """Such a link is replaced, and what it leads to is left alone."""
    return name in touched and os.path.islink(storage.join(root, name))


def remarks(root: str, found: Displaced, adapter: bool, beside: bool) -> tuple[list[str], list[str]]:
    """Notes on what goes, and warnings of what stays and would be loaded with the new weights."""
    notes = [f"replacing {listing(sorted(found.old), 12)} in {root}"] if found.old else []
    warnings: list[str] = []
    if beside:
        return notes, []
    if state := sorted({name[: match.end(1)] for name in found.staying if (match := _STATE.match(name))}):
        message = (
            f"{root} keeps the optimizer state of other weights, in {listing(state)}; do not resume from it"
        )
        # A training loop may be about to replace its own file. A folder has masters, which would undo the weights.
        (notes if all("." in name for name in state) else warnings).append(message)
    rivals = (
        ("model.safetensors*", "pytorch_model.bin*") if adapter else ("adapter_model.*", *side_files.HEADS)
    )
    if others := [name for name in found.staying if side_files.matches(name, rivals)]:
        warnings.append(
            f"{root} keeps {listing(others)}, which loaders would take with or before the new weights"
        )
    if CONFIG in found.staying and found.old and not adapter:
        warnings.append(
            f"the new weights have no {CONFIG}, and the old one stays in {root}; remove it unless it describes them"
        )
    if others := [name for name in found.staying if side_files.is_loaded(name)]:
        notes.append(f"{root} keeps {listing(others)} from before")
    return notes, warnings
