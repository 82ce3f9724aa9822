"""What a comparison reports besides the tensors that differ. Whatever is about one side names it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import product

from neuronpar import storage
from neuronpar.errors import listing, plain
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.optimizer import trainer_files
from neuronpar.layouts.training import ESSENTIAL, Training
from neuronpar.models.config import DTYPE_KEYS
from neuronpar.storage import side_files

_BLOCK = 4 << 20
_NOT_COMPARED = "an optimizer's state is compared only with --optimizer"
_NOT_SETTINGS = ("transformers_version", "_name_or_path", "use_cache", *DTYPE_KEYS)


def left_out(a: Contents, b: Contents) -> dict[str, str]:
    return {
        name: ("" if name in other.left_out else f"when reading {one.root}: ")
        + (_NOT_COMPARED if why == OPTIMIZER else why)
        for one, other in ((a, b), (b, a))
        for name, why in one.left_out.items()
    }


def notes(a: Contents, b: Contents) -> list[str]:
    return [*_of(a, a.notes, b.notes), *_of(b, b.notes, a.notes), *_other_settings(a, b)]


def warnings(a: Contents, b: Contents) -> list[str]:
    found = [*_of(a, a.warnings, b.warnings), *_of(b, b.warnings, a.warnings), *_other_heads(a, b)]
    if a.training and b.training:
        found += _other_run(a.training, b.training)
    if set(map(os.path.realpath, a.files)) == set(map(os.path.realpath, b.files)):
        found.append(
            f"{a.root} and {b.root} lead to the same files, so the weights were compared with themselves"
        )
    return found


def _of(side: Contents, own: Sequence[str], others: Sequence[str]) -> Iterator[str]:
    leads = tuple(side.root + mark for mark in ":/ ")
    return (text if text in others or text.startswith(leads) else f"{side.root}: {text}" for text in own)


def _other_settings(a: Contents, b: Contents) -> list[str]:
    """Equal weights make another model under another config."""
    ours, theirs = a.model.config, b.model.config
    keys = [key for key in ours if key not in _NOT_SETTINGS and theirs.get(key, ours[key]) != ours[key]]
    values = (f"{key} ({ours[key]} against {theirs[key]})" for key in keys)
    return (
        [f"the two configs differ in {listing(values)}; only the tensors decide the outcome"] if keys else []
    )


def _other_run(a: Training, b: Training) -> list[str]:
    """Equal states go on along other curves under other settings. The rate and the position follow the step."""
    pairs: dict[str, tuple[object, object]] = {}
    theirs = {name: group.settings for group in b.groups for name in group.names}
    for settings, names in a.groups:
        for name, key in product(filter(theirs.__contains__, names), (*ESSENTIAL, "initial_lr")):
            ours, other = settings.get(key), theirs[name].get(key)
            if None not in (ours, other) and ours != other and (key != "lr" or a.step == b.step):
                pairs.setdefault(key, (ours, f"{other}, for {plain(name)}"))
    if a.step == b.step:
        pairs |= {"iteration": (a.iteration, b.iteration), "samples seen": (a.samples, b.samples)}
        pairs["scheduler's step"] = trainer_files.scheduled_step(a), trainer_files.scheduled_step(b)
    if a.schedule and b.schedule:
        pairs |= {
            f"schedule's {key}": (one, getattr(b.schedule, key)) for key, one in a.schedule._asdict().items()
        }
    values = [f"{key} ({x} against {y})" for key, (x, y) in pairs.items() if x != y and None not in (x, y)]
    warning = f"the two runs differ in {', '.join(values)}; only the tensors and the step decide the outcome"
    return [warning] if values else []


def _other_heads(a: Contents, b: Contents) -> list[str]:
    """Some heads are files of their own, which travel with the model as its tokenizer does."""
    warnings = []
    for name in side_files.HEADS:
        paths = [path for one in (a, b) if isinstance(path := one.side_files.get(name), str)]
        if len(paths) == 1:
            warnings.append(f"{paths[0]} holds weights too, and the other checkpoint has no such file")
        elif paths and not _same_bytes(*paths):
            warnings.append(f"{' and '.join(paths)} hold weights too, and differ; verify these two files")
    return warnings


def _same_bytes(a: str, b: str) -> bool:
    first, second = storage.open_store(a), storage.open_store(b)
    ranges = ((at, min(_BLOCK, first.size - at)) for at in range(0, first.size, _BLOCK))
    return first.size == second.size and all(
        storage.read_range(first, *one) == storage.read_range(second, *one) for one in ranges
    )
