"""torch_xla's serialization: a torch file of references, and a folder with a torch file for each tensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

from neuronpar import storage
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError
from neuronpar.formats import pickles, torchzip
from neuronpar.formats.pickles import Global, Record
from neuronpar.formats.torchzip import Deferred, as_view
from neuronpar.plan.piece import Shape
from neuronpar.plan.stores import Entry, Frame, View

__all__ = ["Deferred", "as_view", "damaged_infos", "damaged_tensors", "frames", "read"]

_REFERENCE = Global("torch_xla.utils.serialization", "TensorReference")
_TENSORS, _INFO = ".tensors", ".info.pt"


def _tensor_file(path: str, tid: int) -> str:
    return f"{path}{_TENSORS}/tensor_{tid}.pt"


def _referred_to(path: str, state: object) -> str:
    tid = state.get("tid") if isinstance(state, dict) else None
    if type(tid) is not int or not 0 <= tid < 1 << 63:
        raise CheckpointError(f"{path} holds a TensorReference with no valid tensor id")
    return _tensor_file(path, tid)


def read(path: str) -> Any:
    """As `torchzip.read`, with a `Deferred` for each reference. Tensors held inline are `View`s.

    A tensor's file is opened by `.view()`, so those that nobody asks for need not even exist.
    """

    def resolve(state: object) -> View:
        file = _referred_to(path, state)
        view = as_view(torchzip.read(file))
        if view is None:
            raise CheckpointError(f"{file} should hold one tensor, and holds something else")
        return view

    return torchzip.read(path, {_REFERENCE: lambda _: Deferred(_REFERENCE, resolve)})


def damaged_tensors(path: str) -> list[str]:
    """The tensors' files that are missing or cut short."""
    references: list[Record] = []

    def refer(_: object) -> Record:
        references.append(Record(_REFERENCE))
        return references[-1]

    torchzip.read(path, {_REFERENCE: refer})
    return _damaged([_referred_to(path, one.state) for one in references])


def damaged_infos(folder: str) -> list[str]:
    """Likewise for the files that list each saved value's tensors. Early releases of NxD wrote none."""
    names = storage.listdir(folder)
    if not any(name.endswith(_INFO) for name in names):
        return []
    stems = (name.removesuffix(_TENSORS) for name in names if name.endswith(_TENSORS))
    return _damaged([storage.join(folder, stem + _INFO) for stem in stems])


def _damaged(paths: Sequence[str]) -> list[str]:
    faulty = storage.map_io(lambda path: not storage.exists(path) or torchzip.is_cut_short(path), paths)
    return list(compress(paths, faulty))


def frames(
    value: object, file_name: str, experts: Collection[str] = (), only_experts: bool = False
) -> dict[str, Frame]:
    """The files of `value`, whose tensors are `Entry`s, by path: `file_name` and those that extend it.

    One `Entry` object that appears twice gets one tensor file, which the loaders read for each name.
    The entries named in `experts` are marked as expert-parallel. With `only_experts` the others are listed
    but get no file, since neuronx-distributed reads them from the first expert rank's folder.
    """
    files: dict[str, Frame] = {}
    ids: dict[int, int] = {}
    kinds: list[tuple[DType, Shape, bool]] = []

    def refer(entry: object) -> Record | None:
        if isinstance(entry, torchzip.Scalar):
            files[_tensor_file(file_name, len(kinds))] = torchzip.frame(entry)
            kinds.append((entry.dtype, (), False))
            return Record(_REFERENCE, (), {"tid": len(kinds) - 1})
        if not isinstance(entry, Entry):
            return None
        tid = ids.setdefault(id(entry), len(kinds))
        if tid == len(kinds):
            kinds.append((entry.dtype, entry.shape, entry.name in experts))
            if entry.name in experts or not only_experts:
                files[_tensor_file(file_name, tid)] = torchzip.tensor_frame(entry)
        return Record(_REFERENCE, (), {"tid": tid})

    references = pickles.dumps(value, refer)
    files[file_name + _INFO] = _info(tuple(kinds))
    files[file_name] = torchzip.pack(references)
    return files


@lru_cache(maxsize=16)  # the ranks of a pipeline stage have the same
def _info(kinds: tuple[tuple[DType, Shape, bool], ...]) -> Frame:
    return torchzip.frame(
        {
            tid: {"dtype": dtype, "shape": pickles.size(shape), "expert_model_parallel": expert}
            for tid, (dtype, shape, expert) in enumerate(kinds)
        }
    )
