"""The folders and file names of every generation of Neuron checkpoint."""

from __future__ import annotations

import re
from typing import NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts.base import Rank
from neuronpar.layouts.disk import Place

SHARDS = "shards"
OLD_SHARDS = "tensor_parallel_shards"
ADAPTER_SHARDS = "adapter_shards"
DEFAULT_ADAPTER = "adapter_default"
MODEL, OPTIM = "model", "optim"
TRN_CONFIG = "trn_config.json"
STARTED, DONE = "checkpoint", "done"
USER_CONTENT = "user_content.pt"

_RANK = re.compile(
    r"(?:dp_rank_(\d{1,5})_)?(?:ep_rank_(\d{1,5})_)?tp_rank_(\d{1,5})_pp_rank_(\d{1,5})(?:\.pt)?"
)
# A checkpoint's own files, within any of its folders.
PART = (
    rf"({ADAPTER_SHARDS}/)?(({MODEL}/)?{_RANK.pattern}(\.info\.pt|\.tensors/tensor_\d+\.pt|/checkpoint\.pt)?"
    rf"|mp_metadata_pp_rank_\d+\.(json|pt)|{STARTED}|{DONE})|adapter_config\.json"
)
OPTIM_PART = rf"({OPTIM}/)?{_RANK.pattern}(\.info\.pt|\.tensors/tensor_\d+\.pt)?"


class RankFile(NamedTuple):
    rank: Rank
    replica: int
    name: str
    path: str


def file_name(rank: Rank, with_ep: bool, replica: int = 0) -> str:
    ep = f"ep_rank_{rank.ep:02}_" if with_ep else ""
    return f"dp_rank_{replica:02}_{ep}tp_rank_{rank.tp:02}_pp_rank_{rank.pp:02}.pt"


def metadata_name(stage: int) -> str:
    """Without the extension, which is .json or, in older releases, .pt."""
    return f"mp_metadata_pp_rank_{stage}"


def locate(path: str) -> Place | None:
    """Finds the folder of rank files from it, from one of them, or from up to two levels above."""
    if _RANK.fullmatch(storage.basename(path)):
        path = storage.parent(path)
    for parts in ((SHARDS, MODEL), (OLD_SHARDS,), (MODEL,), ()):
        files = storage.join(path, *parts)
        names = storage.listdir(files) if storage.is_dir(files) else []
        marked = parts == (SHARDS, MODEL) and storage.is_file(storage.join(storage.parent(files), STARTED))
        if any(map(_RANK.match, names)) or marked:
            root = storage.parent(files) if storage.basename(files) == MODEL else files
            if storage.basename(root) == ADAPTER_SHARDS:
                return None
            # NxD's trainer calls this level a tag; only optimum-neuron's tags have the config above them.
            above = storage.basename(root) in (SHARDS, OLD_SHARDS) and not storage.exists(
                storage.join(root, "config.json")
            )
            return Place(storage.parent(root) if above else root, files)
    return None


def adapters(path: str) -> list[Place]:
    """Each adapter at or just below `path`, the default one first."""
    if _RANK.fullmatch(storage.basename(path)):
        path = storage.parent(path)
    for inner in (MODEL, ADAPTER_SHARDS):
        path = storage.parent(path) if storage.basename(path) == inner else path
    names = storage.listdir(path) if storage.is_dir(path) else []
    roots = {"default": path}
    if ADAPTER_SHARDS not in names:
        below = sorted((name for name in names if name.startswith("adapter_")), key=DEFAULT_ADAPTER.__ne__)
        roots = {name.removeprefix("adapter_"): storage.join(path, name) for name in below}
    places = (Place(root, storage.join(root, ADAPTER_SHARDS, MODEL), name) for name, root in roots.items())
    return [place for place in places if storage.is_dir(place.weights)]


def rank_files(folder: str) -> list[RankFile]:
    """The rank files, by stage, replica, expert rank and tensor rank."""
    found = []
    for name in storage.listdir(folder):
        if match := _RANK.fullmatch(name):
            dp, ep, tp, pp = (int(number or 0) for number in match.groups())
            path = storage.join(folder, name)
            if not name.endswith(".pt") and storage.is_dir(path):
                path = storage.join(path, "checkpoint.pt")
            found.append(RankFile(Rank(tp, pp, ep), dp, name, path))
    if not found:
        raise CheckpointError(f"{folder} has no rank files, such as {file_name(Rank(), False)}")
    return sorted(found, key=lambda file: (file.rank.pp, file.replica, file.rank.ep, file.rank.tp))


def require_grid(folder: str, files: list[RankFile], tp: int, pp: int, ep: int) -> None:
    """Every rank of a tp x pp x ep grid has a file, and no other rank has."""
    present = {file.rank for file in files}
    sizes = f"tp={tp}, pp={pp}, ep={ep}" if ep > 1 else f"tp={tp}, pp={pp}"
    if surplus := [f.name for f in files if f.rank.tp >= tp or f.rank.pp >= pp]:
        raise CheckpointError(
            f"{folder} is a checkpoint of {sizes}, yet it also has {listing(surplus)}, perhaps from another "
            "run; remove what does not belong"
        )
    if absent := tp * pp * ep - len(present):
        grid = (Rank(t, p, e) for p in range(pp) for e in range(ep) for t in range(tp))
        missing = (file_name(rank, ep > 1) for rank in grid if rank not in present)
        names = [name for _, name in zip(range(8), missing, strict=False)]
        raise CheckpointError(
            f"{folder} is a checkpoint of {sizes}, but {absent} of its {tp * pp * ep} rank files "
            f"{'is' if absent == 1 else 'are'} missing: {', '.join(names)}{', ...' if absent > 8 else ''}. "
            "Copy the files of every rank into it"
        )
