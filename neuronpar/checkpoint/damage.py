"""Damage in the files that are carried without being read: a tokenizer, a generation config, a trainer's own."""

from __future__ import annotations

from neuronpar import storage
from neuronpar.formats import jsonfile, torchzip
from neuronpar.layouts.contents import Contents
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


def in_trainers_files(run: Training, root: str) -> list[str]:
    """Those that are cut short, among the ones that were kept and their copies in `root`."""
    present = set(storage.listdir(root))
    kept = [(name, one) for files in run.files.values() for name, one in files.items()]
    paths = [one for _, one in kept if isinstance(one, str)]
    paths += [storage.join(root, name) for name, _ in kept if name in present]
    return list(filter(_is_cut_short, dict.fromkeys(paths)))


def _is_cut_short(path: str) -> bool:
    if path.endswith(".json"):
        return jsonfile.is_broken(path, _QUICK)
    return path.endswith((".pt", ".pth", ".bin")) and torchzip.is_cut_short(path)
