"""The tensors that `from_pretrained` has to choose from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from neuronpar import storage
from neuronpar.checkpoint.replicas import require_agreement
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, overflow_warning
from neuronpar.formats import safetensors, torchzip
from neuronpar.formats.state_dicts import state_dict, views_of
from neuronpar.layouts.contents import Contents
from neuronpar.live.fill import Filling, HostBuffer
from neuronpar.live.tensor import Part
from neuronpar.plan import Limits, Source, View


class Pretrained(NamedTuple):
    source: Source
    dtypes: Mapping[str, DType]
    shards: Contents | None = None  # if the checkpoint is not in Hugging Face's form

    def fill(self, parts: Sequence[Part], names: Mapping[str, str]) -> list[str]:
        """Fills the pieces that `names` has a stored name for, and returns warnings."""
        targets = [
            (part, [piece._replace(name=names[piece.name]) for piece in part.pieces if piece.name in names])
            for part in parts
        ]
        filling = Filling(self.source, targets, HostBuffer(), Limits(), check_replicas=bool(self.shards))
        outcome = filling.run()
        if self.shards:
            require_agreement(self.shards, outcome.differences)
        return overflow_warning(outcome.overflowed)


def of_files(paths: Sequence[str], index: Mapping[str, str]) -> Pretrained:
    """`index` gives the file of each tensor, which decides if two files have it."""
    views: dict[str, View] = {}
    for path, found in zip(paths, storage.map_io(_read, paths), strict=True):
        for name, view in found.items():
            if name not in views or path.endswith(index.get(name, "")):
                views[name] = view
    return Pretrained(Source.of(views), {name: view.dtype for name, view in views.items()})


def _read(path: str) -> Mapping[str, View]:
    if path.endswith(".safetensors"):
        return safetensors.read(path)
    saved = state_dict(torchzip.read(path), path)
    views = views_of(saved)
    if len(views) < len(saved):
        raise CheckpointError(f"{path} holds more than plain tensors")
    return views
