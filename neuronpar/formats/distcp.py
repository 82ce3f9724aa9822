"""torch.distributed.checkpoint: `.metadata`, and files of torch archives that each hold a chunk or object."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import repeat
from operator import add, gt, itemgetter
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, plain
from neuronpar.formats import limits, pickles, torchzip
from neuronpar.formats.chunk_index import OBJECT, ChunkIndex, GlobalTensor, Place
from neuronpar.formats.pickles import Global, Raw, Record
from neuronpar.formats.pickles.writer import integer
from neuronpar.plan.boxes import Box
from neuronpar.plan.piece import Shape
from neuronpar.plan.stores import Entry, File, Frame, Reader, Slot, View

METADATA = ".metadata"
Chunks = list[tuple[Shape, View]]  # each with its offsets
_Span = tuple[int, int, str, int]  # an item's start and size in its file, its key, and its number under that
_AT_A_TIME = 64  # items of one file whose ends are read together

_MODULE = "torch.distributed.checkpoint.metadata"
_ROOT = Global(_MODULE, "Metadata")
_TENSOR = Global(_MODULE, "TensorStorageMetadata")
_BYTES = Global(_MODULE, "BytesStorageMetadata")
_CHUNK = Global(_MODULE, "ChunkStorageMetadata")
_PROPERTIES = Global(_MODULE, "TensorProperties")
_INDEX = Global(_MODULE, "MetadataIndex")
_PLACE = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_STRIDED = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Record(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))


class Chunk(NamedTuple):
    """A box of the global tensor `key`, to be written. The entry's shape has as many axes as `shape`."""

    key: str
    shape: Shape
    offsets: Shape
    entry: Entry


def read(folder: str) -> Index:
    """Reads `.metadata` and nothing else."""
    return Index(folder, storage.read_bytes(storage.join(folder, METADATA), limits.PICKLE_BYTES))


class Index(ChunkIndex):
    """What a checkpoint holds. Items are opened only when they are asked for."""

    def __init__(self, folder: str, metadata: bytes) -> None:
        self.folder = folder
        self._name = storage.join(folder, METADATA)
        self._stores: dict[str, File | Reader] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._sound: dict[GlobalTensor, Sequence[Box]] = {}
        super().__init__(metadata, self._name)

    def files(self, keys: Collection[str]) -> list[str]:
        """The names of the files that hold any of these items."""
        return sorted(
            map(self.text, {place[0] for key in keys for place in self.places(key).values() if place})
        )

    def short_files(self) -> list[str]:
        """The paths of those that are missing, or end before an item of theirs does."""
        ends = defaultdict[int, int](int)
        for key in (*self.tensors, *self.objects):
            for place in self.places(key).values():
                if place:
                    ends[place[0]] = max(ends[place[0]], sum(place[1:3]))
        paths = {storage.inside(self.folder, self.text(file)): end for file, end in ends.items()}
        return [p for p, end in paths.items() if not storage.is_file(p) or storage.open_store(p).size < end]

    @cached_property
    def sample(self) -> str | None:
        """One of the files, for `storage.map_io`."""
        return None if self.last_file is None else storage.inside(self.folder, self.last_file)

    def chunks(self, key: str) -> Chunks:
        """The offsets and bytes of each chunk of a tensor, but for empty chunks of a tensor that is not."""
        return self.chunks_of([key])[0]

    def chunks_of(
        self, keys: Sequence[str], wanted: Mapping[str, Callable[[Box], bool]] = {}
    ) -> list[Chunks]:
        """`chunks` for several tensors, with one pass over each file. Some may have a test for those `wanted`."""
        return self._opened({key: self.boxes(key, wanted.get(key)) for key in keys}, keys)

    def last_chunks(self, keys: Iterable[str]) -> dict[str, tuple[str, Box]]:
        """For each file that has any of these tensors' chunks, the last. A file that is cut short lacks it."""
        starts, last = defaultdict[int, int](int), {}
        for key in keys:
            boxes = self.boxes(key)
            for box, (file, start, _, _) in zip(boxes, self._stated(key, boxes), strict=True):
                if start >= starts[file]:
                    starts[file], last[file] = start, (key, box)
        return {self.text(file): chunk for file, chunk in last.items()}

    def check(self, chunks: Iterable[tuple[str, Box]]) -> None:
        """Opens these, and so refuses a file that does not hold what is said of it."""
        chosen: dict[str, list[Box]] = {}
        for key, box in chunks:
            chosen.setdefault(key, []).append(box)
        self._opened(chosen, chosen)

    def object(self, key: str) -> Any:
        """The value of an object, as it was given to torch. Megatron wraps each of its own in a list."""
        return self._items({key: [(OBJECT, ())]})[key][0]

    def boxes(self, key: str, wanted: Callable[[Box], bool] | None = None) -> Sequence[Box]:
        """Those of `chunks`, with no file opened."""
        dtype, shape, boxes = tensor = self.tensors[key]
        if not wanted and tensor in self._sound:
            return self._sound[tensor]
        if not isinstance(dtype, DType):
            raise CheckpointError(f"{self._where(key)} has the type {dtype}, which is not supported")
        if wanted:
            boxes = list(filter(wanted, boxes))
        if all(shape):
            boxes = [box for box in boxes if all(box[1])]
        for offsets, sizes in boxes:
            if not len(offsets) == len(sizes) == len(shape) or any(map(gt, map(add, offsets, sizes), shape)):
                raise CheckpointError(
                    f"{self._where(key)} of shape {list(shape)} can have no chunk {list(sizes)} at {list(offsets)}"
                )
        if not wanted:
            self._sound[tensor] = boxes
        return boxes

    def _where(self, key: str) -> str:
        return f"{self._name}: tensor {plain(key)}"

    def _opened(self, boxes: Mapping[str, Sequence[Box]], keys: Iterable[str]) -> list[Chunks]:
        items = self._items(boxes)
        return [self._matched(key, boxes[key], items[key]) for key in keys]

    def _matched(self, key: str, boxes: Sequence[Box], items: Sequence[Any]) -> Chunks:
        dtype, results = self.tensors[key].dtype, []
        for (offsets, sizes), item in zip(boxes, items, strict=True):
            view = item if type(item) is View else torchzip.as_view(item)
            if view is None or view.dtype is not dtype or view.shape != sizes:
                found = "no tensor" if view is None else f"{view.dtype} {list(view.shape)}"
                raise CheckpointError(
                    f"{self._where(key)} should have {dtype} {list(sizes)} at {list(offsets)}, but "
                    f"{self.text(self.places(key)[offsets][0])} holds {found}; the files may come from different saves"
                )
            results.append((offsets, view))
        return results

    def _stated(self, key: str, boxes: Sequence[Box]) -> list[Place]:
        """Their places, each of which is whole."""
        known = self.places(key) if boxes else {}
        places = list(map(known.get, map(itemgetter(0), boxes), repeat(())))
        if min(map(len, places), default=4) < 4:
            offsets = next(
                offsets for (offsets, _), place in zip(boxes, places, strict=True) if len(place) < 4
            )
            at = "" if offsets == OBJECT else f" at {list(offsets)}"
            raise CheckpointError(f"{self._name} does not say where {plain(key)}{at} is stored")
        if any(map(itemgetter(3), places)):
            raise CheckpointError(
                f"{self._name}: {plain(key)} is compressed or otherwise transformed, which is not supported; "
                "save the checkpoint without stream extensions"
            )
        return places

    def _items(self, chunks: Mapping[str, Sequence[Box]]) -> dict[str, list[Any]]:
        items: dict[str, list[Any]] = {key: [None] * len(own) for key, own in chunks.items()}
        by_file: defaultdict[int, list[_Span]] = defaultdict(list)
        for key, own in chunks.items():
            for position, (file, start, size, _) in enumerate(self._stated(key, own)):
                by_file[file].append((start, size, key, position))

        def read_run(run: tuple[int, int]) -> None:
            file, spans = self.text(run[0]), by_file[run[0]][run[1] : run[1] + _AT_A_TIME]
            with self._opening.setdefault(file, threading.Lock()):  # opening a remote file is a request
                if file not in self._stores:
                    self._stores[file] = storage.open_store(storage.inside(self.folder, file))
            found = torchzip.read_items(self._stores[file], [span[:3] for span in spans])
            for (_, _, key, position), item in zip(spans, found, strict=True):
                items[key][position] = item

        runs = [
            (file, first) for file, spans in by_file.items() for first in range(0, len(spans), _AT_A_TIME)
        ]
        storage.map_io(read_run, runs, self.sample)
        return items


def frames(
    files: Mapping[str, Sequence[Chunk]],
    objects: Mapping[str, Any],
    apart: Mapping[str, tuple[str, Any]] = {},
    paths: Mapping[str, tuple[str | int, ...]] | None = None,
    aliases: Mapping[str, str] = {},
) -> dict[str, Frame]:
    """The files of a checkpoint, with `.metadata` last. Objects, stored as given, and scalars end the first file.

    `apart` has more files, each with the key and the value of one object. `paths` are as `Index.path` gives them.
    `aliases` gives tensors a second key for the same bytes.
    """
    metadata = _Metadata()
    lay_out = cache(_lay_out)  # the files of different ranks mostly differ in their tensor data alone
    results: dict[str, Frame] = {}
    for file, chunks in (files or {"__0_0.distcp": ()}).items():
        data, items, end = lay_out(tuple((chunk.entry.dtype, chunk.entry.shape) for chunk in chunks))
        slots = []
        for chunk, (position, crc_at, span) in zip(chunks, items, strict=True):
            slots.append(Slot(chunk.entry, position, crc_at))
            metadata.add_chunk(chunk, file, span)
            if chunk.key in aliases:
                metadata.add_chunk(chunk._replace(key=aliases[chunk.key]), file, span)
        if not results:
            spans: dict[object, tuple[int, int]] = {}  # equal objects share an item
            parts, previous = [data], object()
            for key, value in objects.items():
                if value is not previous:
                    known = value if isinstance(value, torchzip.Scalar) else pickles.dumps(value)
                previous = value
                if known not in spans:
                    parts.append(torchzip.frame(value).data)
                    spans[known] = end, len(parts[-1])
                    end += len(parts[-1])
                if isinstance(value, torchzip.Scalar):
                    metadata.add_chunk(
                        Chunk(key, (), (), Entry(key, value.dtype, (), ())), file, spans[known]
                    )
                else:
                    metadata.add_object(key, file, spans[known])
            data = b"".join(parts)
        results[file] = Frame(data, slots)
    for file, (key, value) in apart.items():
        results[file] = torchzip.frame(value)
        metadata.add_object(key, file, (0, results[file].size))
    results[METADATA] = Frame(metadata.dumps(paths))
    return results


def _lay_out(
    tensors: tuple[tuple[DType, Shape], ...],
) -> tuple[bytes, list[tuple[int, tuple[int, int], tuple[int, int]]], int]:
    """A file's frame; each item's slot position, CRC positions, and start and size in the file; its size."""
    parts, items = [], []
    position = start = 0
    for dtype, shape in tensors:
        data, ((_, at, (first, second)),) = torchzip.tensor_template(dtype, shape)
        size = len(data) + math.prod(shape) * dtype.size
        parts.append(data)
        items.append((position + at, (position + first, position + second), (start, size)))
        position += len(data)
        start += size
    return b"".join(parts), items, start


class _Metadata:
    """Builds `.metadata`. Records that come once for each chunk are filled in from templates."""

    def __init__(self) -> None:
        self._pickler = pickles.Pickler()
        self._share = cache(self._pickler.share)
        self._length = cache(integer)
        self._size = cache(lambda shape: self._pickler.share(pickles.size(shape)))
        self._tensors: dict[str, tuple[DType, Shape, dict[Shape, bytes]]] = {}
        self._objects: list[str] = []
        self._places = bytearray()
        self._chunk = self._template(_CHUNK, "offsets", "sizes")
        self._chunk_index = self._template(_INDEX, "fqn", "index", "offset")
        self._object_index = self._template(_INDEX, "fqn", "index")
        self._place = self._template(_PLACE, "relative_path", "offset", "length")

    def _template(self, kind: Global, *fields: str) -> bytes:
        """Opcodes that build an instance, with a %b for the value of each field."""
        fetch, *names = (self._share(value).replace(b"%", b"%%") for value in (kind, *fields))
        return fetch + b")\x81}(" + b"".join(name + b"%b" for name in names) + b"ub"

    def _add_place(self, index: bytes, file: str, span: tuple[int, int]) -> None:
        self._places += index + self._place % (self._share(file), integer(span[0]), self._length(span[1]))

    def add_chunk(self, chunk: Chunk, file: str, span: tuple[int, int]) -> None:
        key, shape, offsets, entry = chunk
        dtype, known, boxes = self._tensors.setdefault(key, (entry.dtype, shape, {}))
        if dtype != entry.dtype or known != shape or offsets in boxes:
            raise ValueError(f"chunks of {key} differ in dtype or global shape, or two start at {offsets}")
        if not len(shape) == len(offsets) == len(entry.shape):
            raise ValueError(f"a chunk {entry.shape} at {offsets} does not have the axes of {key}, {shape}")
        corner = self._size(offsets)
        boxes[offsets] = self._chunk % (corner, self._size(entry.shape))
        self._add_place(self._chunk_index % (self._share(key), b"N", corner), file, span)

    def add_object(self, key: str, file: str, span: tuple[int, int]) -> None:
        if key in self._tensors:
            raise ValueError(f"{key} names both a tensor and an object")
        self._objects.append(key)
        self._add_place(self._object_index % (self._share(key), b"N"), file, span)

    def dumps(self, paths: Mapping[str, tuple[str | int, ...]] | None) -> bytes:
        entries: dict[Raw, object] = {}
        for key, (dtype, shape, boxes) in self._tensors.items():
            fields = {
                "properties": Record(_PROPERTIES, (), (dtype, _STRIDED, False, _CONTIGUOUS, False)),
                "size": self._size(shape),
                "chunks": Raw(b"](%be" % b"".join(boxes.values())),
            }
            entries[self._share(key)] = Record(_TENSOR, (), fields)
        entries.update(dict.fromkeys(map(self._share, self._objects), Record(_BYTES)))
        places = Raw(b"}(%bu" % bytes(self._places))
        state = {"state_dict_metadata": entries, "planner_data": paths, "storage_data": places}
        return self._pickler.dumps(Record(_ROOT, (), state))
