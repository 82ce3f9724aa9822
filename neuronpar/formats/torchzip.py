"""What `torch.save` writes: a zip archive of one pickle and the storages that its tensors point into."""

from __future__ import annotations

import math
import os
import struct
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

from neuronpar import dtypes, storage
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, plain
from neuronpar.formats import impostors, limits, pickles, prezip, ziparchive
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import Global, Record
from neuronpar.plan.piece import Shape
from neuronpar.plan.stores import Checksum, Entry, File, Frame, Reader, Slot, Unreadable, View, row_major

_REBUILD_V1 = Global("torch._utils", "_rebuild_tensor")
_REBUILD_V2 = Global("torch._utils", "_rebuild_tensor_v2")
_REBUILD_V3 = Global("torch._utils", "_rebuild_tensor_v3")
WRAPPER = Global("torch._utils", "_rebuild_wrapper_subclass")
_TELLING = 1024  # the first bytes of a file, which tell what it is
_UNTYPED = Global("torch.storage", "UntypedStorage")
_STORAGES = {
    Global("torch", f"{kind}Storage"): dtypes.BY_NAME[name]
    for kind, name in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Bool": "bool",
        "ComplexFloat": "complex64",
    }.items()
}
_STORAGE_OF = {dtype: kind for kind, dtype in _STORAGES.items()}
_FOREIGN = {
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_qtensor": "quantized by torch",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_meta_tensor_no_storage": "on the meta device, with no data",
    "_rebuild_wrapper_subclass": "a wrapper such as DTensor",
    "_rebuild_device_tensor_from_numpy": "pickled as a NumPy array",
}
_NUMBERS = {
    "float64": "<d",
    "float32": "<f",
    "bfloat16": "<f",
    "int64": "<q",
    "int32": "<i",
    "uint8": "B",
    "bool": "?",
}
# The bytes of an element, also in the storages whose tensors we cannot read.
_ITEM_SIZES = {
    **{kind: dtype.size for kind, dtype in _STORAGES.items()},
    **{Global("torch", f"{kind}Storage"): 1 for kind in ("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4")},
    Global("torch", "QInt32Storage"): 4,
    Global("torch", "ComplexDoubleStorage"): 16,
    _UNTYPED: 1,
}


class Deferred(Record):
    """A tensor that is not opened, and cannot fail, until it is used.

    A subclass that only wraps other tensors has the `args` (its class, the wrapper's arguments, its state).
    """

    __slots__ = ("_resolve",)

    def __init__(self, kind: Global, resolve: Callable[[Any], View]) -> None:
        super().__init__(kind)
        self._resolve = resolve

    def view(self) -> View:
        return self._resolve(self.state)


def as_view(value: object) -> View | None:
    """The view of a value that `read` returned, or None if it is no tensor."""
    if isinstance(value, Deferred):
        return value.view()
    return value if isinstance(value, View) else None


def number(value: object) -> float | None:
    """A value that `read` returned, if it is a number or a tensor of one."""
    view = as_view(value)
    if view is None or view.shape not in ((), (1,)) or view.dtype.name not in _NUMBERS:
        return value if isinstance(value, (int, float)) else None
    data = storage.read_range(cast("File | Reader", view.store), view.offset, view.dtype.size)
    if view.checksum and view.checksum.size == len(data) and view.checksum.crc != zlib.crc32(data):
        raise CheckpointError(f"{view.store.name} is damaged: a number in it does not match its CRC-32")
    found: float = struct.unpack(
        _NUMBERS[view.dtype.name], bytes(2) + data if view.dtype.name == "bfloat16" else data
    )[0]
    return found


class Scalar(NamedTuple):
    """A tensor with no axes, to be written. Each has bytes of its own, as torch counts steps in place."""

    value: float
    dtype: DType = dtypes.FLOAT32


def read(path: str, builders: Mapping[Global, pickles.Builder] | None = None) -> Any:
    """The saved object. Its tensors are `View`s, or `Deferred`s, whose views are `Unreadable`."""
    store = storage.open_store(path)
    return next(read_items(store, [(0, store.size, None)], builders))


def is_cut_short(path: str) -> bool:
    """Whether it begins as torch's archives do and is none. Its pickle is not read."""
    store = storage.open_store(path)
    ((_, storages),) = ziparchive.read(store, [(0, store.size, None)])
    head = storage.read_range(store, 0, min(store.size, len(ziparchive.MAGIC)))
    return isinstance(storages, str) and ziparchive.MAGIC.startswith(head)


def read_items(
    store: File | Reader,
    spans: list[ziparchive.Span],
    builders: Mapping[Global, pickles.Builder] | None = None,
) -> Iterator[Any]:
    """`read` for archives inside a store."""
    checks = os.environ.get("NEURONPAR_IGNORE_CRC") != "1"
    for (start, size, key), (pickle, storages) in zip(spans, ziparchive.read(store, spans), strict=True):
        try:
            if isinstance(storages, str):
                head = storage.read_range(store, start, min(size, _TELLING))
                if prezip.MAGIC not in head[:32]:
                    if not head.startswith(ziparchive.MAGIC):
                        impostors.refuse(_name(store, start, key), head)
                    raise ziparchive.fault(pickle, storages)
                pickle, storages = prezip.read(store, start, size, _ITEM_SIZES)
            if len(pickle) < 512 and (lone := _lone_tensor(pickle)):
                yield _bind(store, storages, checks, lone)
                continue
        except (Malformed, MemoryError) as error:
            raise CheckpointError(
                f"{_name(store, start, key)} is not a readable torch file: {limits.reason(error)}"
            ) from None
        name = _name(store, start, key)
        own = _builders(name, partial(_bind, store, storages, checks))
        yield pickles.loads(pickle, name, {**own, **(builders or {})})


def _name(store: File | Reader, start: int, key: str | None) -> str:
    return store.name if key is None else f"{store.name} (at byte {start}, {plain(key)})"


class _Pickled(NamedTuple):
    """A tensor as the pickle describes it. All numbers but the shape count bytes."""

    member: bytes
    storage_size: int
    offset: int
    dtype: DType
    shape: Shape
    strides: Shape


# Checkpoints with an archive for each tensor repeat a few pickles thousands of times.
@lru_cache(maxsize=1024)
def _lone_tensor(pickle: bytes) -> _Pickled | None:
    try:
        value = pickles.loads(pickle, "", _builders("", lambda tensor: tensor))
    except CheckpointError:
        return None
    return value if isinstance(value, _Pickled) else None


def _bind(store: File | Reader, storages: ziparchive.Storages, checks: bool, tensor: _Pickled) -> View:
    name, needed, offset, dtype, shape, strides = tensor
    start, size, crc = storages.get(name, (0, -1, 0))
    if size != needed:
        found = "there is none" if size < 0 else f"it has {size}"
        raise Malformed(f"a tensor needs {needed} bytes in the member {name!r}, and {found}")
    checksum = Checksum(start, size, crc) if checks and crc else None  # torch writes 0 if told to skip CRCs
    return View(store, start + offset, dtype, shape, strides, checksum)


def _builders(name: str, bind: Callable[[_Pickled], object]) -> dict[Global, pickles.Builder]:
    def unreadable(kind: Global, what: str, _: object = None) -> Deferred:
        return Deferred(kind, lambda _: Unreadable(name, what).view())

    def tensor(kind: Global, args: tuple[Any, ...]) -> object:
        described = _describe(kind, args)
        return unreadable(kind, described) if isinstance(described, str) else bind(described)

    def subclass(args: tuple[Any, ...]) -> object:
        kind, own, inner, state = args
        if type(kind) is not Global or type(inner) is not tuple:
            raise Malformed("a tensor subclass is damaged")
        built = bare[kind](inner) if kind in bare else unreadable(kind, f"built by {kind}")
        if kind == WRAPPER and isinstance(built, Deferred):
            built.args = own, inner, state
        return built

    bare: dict[Global, pickles.Builder] = {
        kind: partial(tensor, kind) for kind in (_REBUILD_V1, _REBUILD_V2, _REBUILD_V3)
    }
    for function, what in _FOREIGN.items():
        kind = Global("torch._utils", function)
        bare[kind] = partial(unreadable, kind, what)
    return {
        **bare,
        Global("torch._utils", "_rebuild_parameter"): lambda args: args[0],
        Global("torch._utils", "_rebuild_parameter_with_state"): lambda args: args[0],
        Global("torch._tensor", "_rebuild_from_type_v2"): subclass,
        Global("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): lambda args: args[0],
    }


def _describe(kind: Global, args: tuple[Any, ...]) -> _Pickled | str:
    """Checks the arguments of a tensor. Returns what it is instead, if we cannot read it."""
    try:
        reference, offset, shape, strides = args[:4]
        tag, storage_kind, key, _, count, *part_of = reference.args[0]
        dtype = args[6] if kind == _REBUILD_V3 else None
    except (AttributeError, IndexError, TypeError, ValueError):
        raise Malformed("a tensor has no storage, or too few arguments") from None
    if tag != "storage" or type(storage_kind) is not Global or type(key) is not str or len(key) > 256:
        raise Malformed("a tensor's reference to its storage is damaged")
    if any(part_of):
        return "a view of a storage, as torch saved them before 0.4"
    storage_type = dtypes.UINT8 if storage_kind == _UNTYPED else _STORAGES.get(storage_kind)
    if storage_type is None or type(dtype) is Global:
        return f"of the type {dtype if type(dtype) is Global else storage_kind}"
    if dtype is None:
        dtype = storage_type
    elif type(dtype) is not DType:
        raise Malformed("a tensor's dtype is damaged")
    flags = args[7:] if kind == _REBUILD_V3 else args[6:]
    if flags and flags[0]:
        return "a negated or conjugated view"
    try:
        offset, count = limits.counts((offset, count), "storage offset and size")
        shape, strides = limits.counts(shape, "shape"), limits.counts(strides, "strides")
        empty = not limits.byte_count(shape, dtype.size)
        if len(shape) != len(strides):
            raise Malformed(f"its shape {list(shape)} and strides {list(strides)} differ in length")
    except Malformed as error:
        raise Malformed(f"the tensor in storage {key}: {error}") from None
    member, size = b"data/" + key.encode(errors="replace"), count * storage_type.size
    dense = row_major(shape, dtype.size)
    if empty:
        return _Pickled(member, size, 0, dtype, shape, dense)
    # torch leaves any stride on an axis of one element.
    strides = tuple(s * dtype.size if n > 1 else d for n, s, d in zip(shape, strides, dense, strict=True))
    reach = (offset + 1) * dtype.size + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    if reach > size:
        raise Malformed(
            f"a tensor of shape {list(shape)} reaches byte {reach} of storage {key}, which has {size}"
        )
    return _Pickled(member, size, offset * dtype.size, dtype, shape, strides)


def frame(value: object, archive_name: str = "archive") -> Frame:
    """The file that `torch.save(value)` stands for, where `Entry`s and `Scalar`s are the tensors.

    One `Entry` object that appears twice is stored once, as tied weights are.
    """
    entries: list[Entry | bytes] = []
    records: dict[int, Record] = {}

    def convert(entry: object) -> Record | None:
        if isinstance(entry, Scalar):
            entries.append(struct.pack(_NUMBERS[entry.dtype.name], entry.value))
            return _rebuild(Entry("", entry.dtype, (), ()), str(len(entries) - 1))
        if not isinstance(entry, Entry):
            return None
        if id(entry) not in records:
            records[id(entry)] = _rebuild(entry, str(len(entries)))
            entries.append(entry)
        return records[id(entry)]

    return pack(pickles.dumps(value, convert), entries, archive_name)


def pack(pickle: bytes, entries: Sequence[Entry | bytes] = (), archive_name: str = "archive") -> Frame:
    """The archive of a pickle whose storages, numbered from 0, are `entries`."""
    members: list[tuple[str, bytes | Entry]] = [("data.pkl", pickle), ("byteorder", b"little")]
    members += [(f"data/{key}", entry) for key, entry in enumerate(entries)]
    members.append(("version", b"3\n"))
    return ziparchive.frame((f"{archive_name}/{name}", content) for name, content in members)


def tensor_frame(entry: Entry) -> Frame:
    """`frame(entry)`, with its bytes shared among all tensors of one type and shape."""
    data, (slot,) = tensor_template(entry.dtype, entry.shape)
    return Frame(data, (Slot(entry, slot.position, slot.crc_at),))


@lru_cache(maxsize=1024)
def tensor_template(dtype: DType, shape: Shape) -> Frame:
    """The archive of one bare tensor, with a stand-in for its entry."""
    return frame(Entry("", dtype, shape, ()))


def _rebuild(entry: Entry, key: str) -> Record:
    dtype, shape = entry.dtype, tuple(entry.shape)
    typed = _STORAGE_OF.get(dtype)
    count = math.prod(shape) * (1 if typed else dtype.size)
    reference = Record(pickles.PERSISTENT, (("storage", typed or _UNTYPED, key, "cpu", count),))
    strides = row_major(tuple(extent or 1 for extent in shape), 1)
    args: tuple[Any, ...] = (reference, 0, shape, strides, False, OrderedDict())
    return Record(_REBUILD_V2, args) if typed else Record(_REBUILD_V3, (*args, dtype))
