"""Finding the model among all that a trainer has saved in one distributed checkpoint."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from neuronpar import storage
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, ReadFailure, listing, plain
from neuronpar.formats import distcp
from neuronpar.formats.state_dicts import WRAPPERS
from neuronpar.layouts.dcp import folder
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.selection import Selection
from neuronpar.models.quantization import is_fp8
from neuronpar.plan.boxes import Box, overlap
from neuronpar.plan.chunked import Stored, assembled, covered, is_complete
from neuronpar.plan.stores import Unopened, Unreadable, View, row_major

Path = tuple[str, ...]

_OPTIMIZER = re.compile(r"(\w+_)?(opt|optim|optimi[sz]ers?)(_\w+)?")
_MOMENT = re.compile(r"exp_avg(_sq)?|momentum_buffer")
_MODEL = (*WRAPPERS, "model_state")


class Weights(NamedTuple):
    tensors: dict[str, Stored]  # by the model's names
    left_out: dict[str, str]
    files: Sequence[str]  # those that the tensors do not lead to


def weights(index: distcp.Index, selection: Selection, described: bool) -> Weights:
    """For a caller that only has them `described`, the index is believed about all but one chunk of each file."""
    paths = _paths(index)
    top = _top(index, paths)
    names, left_out = {}, {}
    for key, path in paths.items():
        if _is_optimizers(path):
            left_out[_shown(path, top)] = OPTIMIZER
        elif _is_beside(path, top):
            left_out[_shown(path, top)] = f"no part of the model, whose weights are {_under(top)}"
        elif key in index.tensors:
            names[key] = ".".join(path[len(top) :])
        else:
            left_out[key] = "not a tensor"
    chosen = selection.select({name: index.tensors[key].shape for key, name in names.items()})
    names = {key: name for key, name in names.items() if name in chosen}
    unopened = {key: view for key in names if described and (view := _unopened(index, key))}
    rest = [key for key in names if key not in unopened]
    if not selection.share:
        require_files(index, rest)
    files = sampled_files(index, unopened)
    wanted = {key: boxes for key in rest if (boxes := selection.boxes(names[key]))}
    found = tensors(index, rest, wanted) | unopened
    return Weights({name: found[key] for key, name in names.items()}, left_out, files)


def others(index: distcp.Index) -> dict[str, list[str]]:
    """The keys that are neither the model's nor its optimizer's, by the names under which they are left out."""
    paths = _paths(index)
    top, found = _top(index, paths), dict[str, list[str]]()
    for key, path in paths.items():
        if _is_beside(path, top) and not _is_optimizers(path):
            found.setdefault(_shown(path, top), []).append(key)
    return found


def _top(index: distcp.Index, paths: Mapping[str, Path]) -> Path:
    return _model_among(
        {key: paths[key] for key in index.tensors if not _is_optimizers(paths[key])}, index.folder
    )


def _is_beside(path: Path, top: Path) -> bool:
    return path[: len(top)] != top or not (top or len(path) == 1)


def _unopened(index: distcp.Index, key: str) -> View | None:
    """None unless the tensor is cut into chunks that make it whole. Whether FP8 can be read depends on those."""
    dtype, shape, _ = index.tensors[key]
    if not isinstance(dtype, DType) or is_fp8(dtype):
        return None
    if len(boxes := index.boxes(key)) < 2 or not covered(shape, *boxes):
        return None
    return View(
        Unopened(index.folder, prod(shape) * dtype.size), 0, dtype, shape, row_major(shape, dtype.size)
    )


def optimizers_keys(index: distcp.Index) -> list[str]:
    return [key for key, path in _paths(index).items() if _is_optimizers(path)]


def _paths(index: distcp.Index) -> dict[str, Path]:
    return {key: index.path(key) or _guessed(key, index.folder) for key in (*index.tensors, *index.objects)}


def index_in(where: str) -> distcp.Index:
    present = storage.listdir(where)
    if folder.INDEX in present:
        return distcp.read(where)
    if any(name.endswith(folder.INDEX) for name in present):
        raise CheckpointError(
            f"{where} has an index for each rank, as dcp.save writes with use_collectives=False, which is not "
            "supported; save it with collectives"
        )
    raise CheckpointError(
        f"{where} has no {folder.INDEX}, so its save did not finish, or a copy passed over that hidden file"
    )


def _guessed(key: str, where: str) -> Path:
    """Without recorded paths, a name's first part may be the saver's or the model's own."""
    first, _, rest = key.partition(".")
    savers = _OPTIMIZER.fullmatch(first) or (first == "model" and folder.is_accelerates(where))
    return (first, rest) if rest and savers else (key,)


def _is_optimizers(path: Path) -> bool:
    return any(map(_OPTIMIZER.fullmatch, path[:-1])) or bool(path[1:] and _MOMENT.fullmatch(path[-1]))


def _model_among(paths: Mapping[str, Path], where: str) -> Path:
    """The way to the dict of weights. A dotted name is a weight's."""
    dotted = dict.fromkeys(path[:-1] for path in paths.values() if "." in path[-1])
    if () in dotted:
        return ()
    named = dict.fromkeys(top for path in paths.values() if (top := _named_as_model(path)))
    tops = list(named or dotted or dict.fromkeys(path[:-1] for path in paths.values()))
    if not tops:
        raise CheckpointError(
            f"{where} holds no weights, only an optimizer's or a trainer's state. The Trainer keeps the weights in "
            f"{folder.TRAINER}; give the folder that has that"
        )
    if tops[1:]:
        raise CheckpointError(
            f"{where} holds tensors under {listing('.'.join(top) or 'its top level' for top in tops)}, and nothing "
            "says which are the model's. Save the model by itself, or as the only one under the key 'model'"
        )
    return tops[0]


def _named_as_model(path: Path) -> Path:
    return next((path[: i + 1] for i, step in enumerate(path[:-1]) if step in _MODEL), ())


def _shown(path: Path, top: Path) -> str:
    """Up to where it parts from the way to the weights."""
    shared = next((i for i, (a, b) in enumerate(zip(path, top, strict=False)) if a != b), len(top))
    return ".".join(path[: shared + 1]) + (".*" if path[shared + 1 :] else "")


def _under(top: Path) -> str:
    return f"under '{plain('.'.join(top))}'" if top else "at the top level"


def require_files(index: distcp.Index, keys: Collection[str]) -> None:
    _require_present(index, index.files(keys))


def sampled_files(index: distcp.Index, unopened: Collection[str]) -> list[str]:
    """The files of tensors that nothing else will open, once the last chunk in each has shown it to be whole."""
    last = index.last_chunks(unopened)
    _require_present(index, sorted(last))
    index.check(last.values())
    return [storage.inside(index.folder, file) for file in last]


def _require_present(index: distcp.Index, files: Sequence[str]) -> None:
    present = set(storage.listdir(index.folder)) if files else ()
    if missing := [file for file in files if file.partition("/")[0] not in present]:
        raise CheckpointError(
            f"{index.folder} lacks {listing(missing)}. Each rank writes a file of its own; if they were on several "
            "machines, copy all into one folder"
        )


def damaged(root: str) -> list[str]:
    """The Trainer goes by the indexes in the subfolders and `dcp.load` by that at the top, so all count."""
    found = []
    for where in (root, storage.join(root, folder.TRAINER), storage.join(root, folder.OPTIMIZER)):
        if storage.is_dir(where) and any(
            n.endswith((folder.INDEX, folder.ENDING)) for n in storage.listdir(where)
        ):
            try:
                found += distcp.read(where).short_files()
            except ReadFailure:
                raise
            except CheckpointError:
                found.append(storage.join(where, folder.INDEX))
    return list(dict.fromkeys(found))


def tensors(
    index: distcp.Index, keys: Collection[str], wanted: Mapping[str, Sequence[Box]] = {}
) -> dict[str, Stored]:
    """One that is in `wanted` may have only the chunks that meet those boxes."""
    found: dict[str, Stored] = {
        key: Unreadable(index.folder, f"of the type {dtype}").view()
        for key in keys
        if not isinstance(dtype := index.tensors[key].dtype, DType)
    }
    readable = [key for key in keys if key not in found]
    tests = {key: partial(_meets, boxes) for key, boxes in wanted.items()}
    for key, chunks in zip(readable, index.chunks_of(readable, tests), strict=True):
        if key in wanted and chunks:
            found[key] = assembled(index.tensors[key].shape, chunks)
        else:
            found[key] = _whole(index, key, index.chunks(key) if key in wanted else chunks)
    return found


def _meets(boxes: Sequence[Box], box: Box) -> bool:
    return any(overlap(box, one) for one in boxes)


def _whole(index: distcp.Index, key: str, chunks: distcp.Chunks) -> Stored:
    _, shape, boxes = index.tensors[key]
    if not chunks or not is_complete(stored := assembled(shape, chunks)):
        raise CheckpointError(
            f"the {len(boxes)} chunks of {plain(key)} in {index.folder} do not cover its shape, {list(shape)}. The "
            f"{folder.INDEX} file is damaged, or some ranks did not take part in the save"
        )
    return stored
