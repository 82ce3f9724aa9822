"""Damage in the files that are carried without being read: a tokenizer, a generation config, a trainer's own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

from neuronpar import storage
from neuronpar.checkpoint import run_record
from neuronpar.formats import jsonfile, torchzip
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.dcp import folder as dcp_folder
from neuronpar.layouts.deepspeed.folder import LATEST, LATEST_UNIVERSAL, TAG, tag
from neuronpar.layouts.disk import OPTIMIZER, TRAINERS
from neuronpar.layouts.huggingface.folder import optimizer_in
from neuronpar.layouts.optimizer import trainer_files
from neuronpar.layouts.training import Training
from neuronpar.storage import side_files

_QUICK = 256 << 10  # bytes of JSON that a conversion has the time to parse


def in_side_files(contents: Contents, parsed: int = _QUICK) -> list[str]:
    """The JSON files that transformers would fail on. `parsed` is as in `jsonfile.is_broken`."""
    return [
        path
        for name, path in contents.side_files.items()
        if isinstance(path, str)
        and name.endswith(".json")
        and side_files.is_loaded(name)
        and jsonfile.is_broken(path, parsed)
    ]


def cut_short(paths: Iterable[str]) -> list[str]:
    paths = list(dict.fromkeys(paths))
    return list(compress(paths, storage.map_io(_is_cut_short, paths)))


def kept_files(run: Training, root: str) -> list[str]:
    """The trainers' files that go with a run, and their copies in `root`."""
    present = set(storage.listdir(root))
    kept = [(name, one) for files in run.files.values() for name, one in files.items()]
    copies = [storage.join(root, name) for name, _ in kept if name in present]
    return [*(one for _, one in kept if isinstance(one, str)), *copies]


def unread_files(contents: Contents) -> list[str]:
    """Those of the optimizer and the trainer, even if the state cannot be carried."""
    root, paths = contents.root, []
    for name in storage.listdir(root):
        if contents.left_out.get(name) in (OPTIMIZER, TRAINERS):
            path = storage.join(root, name)
            paths += (
                [storage.join(path, one) for one in storage.walk(path)] if storage.is_dir(path) else [path]
            )
    return paths


def lost_of_trainer(root: str) -> list[str]:
    """What the Trainer needs to resume. Without the schedule it loads no optimizer of torch's, and says nothing."""
    names = set(storage.listdir(root))
    signs = {
        trainer_files.STATE,
        trainer_files.ARGUMENTS,
        run_record.FOLDER,
        "rng_state.pth",
        "rng_state_0.pth",
    }
    if not names & signs:
        return []
    needed: Sequence[str] = ()
    pointers = sorted(names & {LATEST, LATEST_UNIVERSAL})
    has_steps = any(name.startswith(TAG) for name in names)
    if optimizer_in(root) or dcp_folder.OPTIMIZER in names:
        needed = trainer_files.REMADE
    elif pointers or has_steps:
        needed = [trainer_files.STATE]  # DeepSpeed may keep the schedule itself
    lost = [name for name in needed if name not in names]
    if has_steps and not any(tag(root, pointer) for pointer in pointers):
        lost += pointers or [LATEST]
    return [storage.join(root, name) for name in lost]


def _is_cut_short(path: str) -> bool:
    if path.endswith(".json"):
        return jsonfile.is_broken(path, _QUICK)
    return path.endswith((".pt", ".pth", ".bin")) and torchzip.is_cut_short(path)
