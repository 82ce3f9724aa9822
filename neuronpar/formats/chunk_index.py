"""What the `.metadata` of torch.distributed.checkpoint says. csrc/core/metadata.h describes its tables.

All of the file is checked at once, but a key's chunks and places become Python objects only when they are used.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from neuronpar import _core
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, plain
from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import Global, reader
from neuronpar.plan.boxes import Box
from neuronpar.plan.piece import Shape

OBJECT = (-1,)  # in the place of a chunk's offsets
# An item's file, as the number of a `text`; its start and size; and whether it is transformed. Any may be missing.
Place = tuple[int, ...]


class GlobalTensor(NamedTuple):
    dtype: DType | Global  # a Global if it is a type that we lack; its chunks then cannot be opened
    shape: Shape
    chunks: Sequence[Box]  # offsets and sizes


class _Text(NamedTuple):
    """npar_text"""

    text: str
    tensor: bytes
    chunks: int
    places: bytes
    path: bytes


_UNKNOWN = _Text("", b"", 0, b"", b"")


class _Boxes(Sequence[Box]):
    def __init__(self, key: _Text) -> None:
        self._key = key

    def __len__(self) -> int:
        return self._key.chunks

    def __getitem__(self, index: Any) -> Any:
        return self._listed[index]

    def __iter__(self) -> Iterator[Box]:
        return iter(self._listed)

    @cached_property
    def _listed(self) -> list[Box]:
        rows = _core.read_rows(self._key.tensor)
        return list(zip(rows[2::2], rows[3::2], strict=True))


class ChunkIndex:
    def __init__(self, data: bytes, name: str) -> None:
        self.tensors: dict[str, GlobalTensor] = {}
        self.objects: list[str] = []
        try:
            self._parse(data, name)
        except (Malformed, MemoryError) as error:
            raise CheckpointError(f"{name} is not a valid checkpoint index: {limits.reason(error)}") from None

    def _parse(self, data: bytes, name: str) -> None:
        (problem, is_pickle, culprit), texts, keys, last_file = _core.read_metadata(data)
        if not is_pickle:
            raise reader.refusal(data, name, problem)
        self._texts = list(map(_Text._make, texts))
        if problem:
            raise Malformed(problem if culprit < 0 else f"tensor {plain(self.text(culprit))}: {problem}")
        self.last_file = None if last_file < 0 else self.text(last_file)
        self._keys = {key.text: key for key in map(self._texts.__getitem__, memoryview(keys).cast("q"))}
        alike: dict[bytes, GlobalTensor] = {}  # every layer is cut in the same way
        for key in self._keys.values():
            if key.tensor:
                self.tensors[key.text] = alike.get(key.tensor) or alike.setdefault(
                    key.tensor, self._tensor(key)
                )
            else:
                self.objects.append(key.text)

    def text(self, index: int) -> str:
        return self._texts[index].text

    def _tensor(self, key: _Text) -> GlobalTensor:
        type_name, shape = _core.read_rows(key.tensor, 2)
        dtype = reader.find(*map(self.text, type_name))
        try:
            limits.byte_count(shape, dtype.size if isinstance(dtype, DType) else 1)
        except Malformed as error:
            raise Malformed(f"tensor {plain(key.text)}: {error}") from None
        return GlobalTensor(dtype, shape, _Boxes(key))

    def path(self, key: str) -> tuple[str, ...] | None:
        """The way to an item through the dicts that were saved, if that was recorded. Its key joins it with dots."""
        for row in _core.read_rows(self._keys.get(key, _UNKNOWN).path):
            steps = tuple(str(step // 2) if step % 2 else self.text(step // 2) for step in row)
            if ".".join(steps) == key:
                return steps
        return None

    def places(self, key: str) -> dict[Shape, Place]:
        """Those of a tensor's chunks by their offsets, or that of an object under `OBJECT`."""
        rows = _core.read_rows(self._keys.get(key, _UNKNOWN).places)
        return dict(zip(rows[::2], rows[1::2], strict=True))
