"""Safetensors: eight bytes of header length, a JSON header, then the tensors with no gaps."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from neuronpar import _core, dtypes, storage
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, LayoutError, plain
from neuronpar.formats import impostors, jsonfile, limits
from neuronpar.formats.limits import Malformed
from neuronpar.plan.piece import Shape
from neuronpar.plan.stores import Entry, File, Frame, Reader, Slot, Unreadable, View, row_major

_BY_TAG = {dtype.tag: dtype for dtype in dtypes.BY_NAME.values()}
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # of the types whose shapes count values of less than a byte
_METADATA = "__metadata__"
# What torch.distributed.checkpoint writes for a name that it was told to expect and never got, such as a tied head.
_PLACEHOLDER = {"dtype": "", "shape": [], "data_offsets": [0, 0]}
_FIRST_READ = 1 << 16  # holds most headers whole
_ALIGNMENT = 64


def read(path: str) -> dict[str, View]:
    """The tensors of a file, in the order of its header."""
    return read_with_metadata(path)[0]


def read_with_metadata(path: str) -> tuple[dict[str, View], dict[str, str]]:
    store = storage.open_store(path)
    head = storage.read_range(store, 0, min(store.size, _FIRST_READ))
    try:
        start = _data_start(head, store.size)
        text = head[8:start] if start <= len(head) else storage.read_range(store, 8, start - 8)
        header = _parse(text)
        stated = (
            header.forms[header.rows[2 * header.names.index(_METADATA)]]
            if _METADATA in header.names
            else None
        )
        entries = stated.items() if isinstance(stated, dict) else ()
        return _views(header, store, start), {key: text for key, text in entries if isinstance(text, str)}
    except (Malformed, MemoryError) as error:
        impostors.refuse(store.name, head)
        raise CheckpointError(
            f"{store.name} is not a valid safetensors file: {limits.reason(error)}"
        ) from None


def _truncated(size: int, needed: int) -> Malformed:
    return Malformed(f"it is truncated, with {size} bytes where {needed} are needed; fetch or save it again")


def _data_start(head: bytes, size: int) -> int:
    if size < 8:
        raise _truncated(size, 8)
    length = int.from_bytes(head[:8], "little")
    if length > limits.HEADER_BYTES:
        if head.startswith(b"PK\x03\x04"):
            raise Malformed("it is a zip archive; if torch.save wrote it, its name should end in .bin or .pt")
        raise Malformed(f"its header claims {length} bytes, and the limit is {limits.HEADER_BYTES}")
    if 8 + length > size:
        raise _truncated(size, 8 + length)
    return 8 + length


class _Header(NamedTuple):
    """As csrc/core/header.h describes it."""

    names: list[str]
    forms: list[Any]
    rows: Sequence[int]


def _parse(text: bytes) -> _Header:
    try:
        folded = _core.fold_header(text, limits.TENSORS + (b'"__metadata__"' in text))
    except OverflowError:
        raise Malformed(f"it lists more tensors than the limit of {limits.TENSORS}") from None
    if folded:
        with suppress(Malformed):
            names, forms = jsonfile.parse(
                b'{"names":[%b],"forms":[%b]}' % folded[:2], "utf-8", _unique
            ).values()
            if len(set(names)) == len(names):
                return _Header(names, forms, memoryview(folded[2]).cast("q"))
    try:
        jsonfile.parse(text, "utf-8", _unique)  # for its account of what is wrong, and where
        raise Malformed("it nests too deeply")  # the one fault that folding can add
    except Malformed as error:
        raise Malformed(f"its header is not usable JSON: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise Malformed(f"the key {plain(key)} appears twice")
            seen.add(key)
    return result


@lru_cache(maxsize=1024)
def _geometry(shape: Shape, itemsize: int) -> tuple[Shape, Shape, int]:
    """Shape, strides and size. Tensors of one shape share the tuples."""
    return shape, row_major(shape, itemsize), limits.byte_count(shape, itemsize)


def _describe(fields: object) -> tuple[DType | str, Shape, Shape, int, int]:
    """In place of a type whose rows are not whole bytes that torch can hold, its tag."""
    if not isinstance(fields, dict):
        raise Malformed("its entry is not an object")
    tag = fields.get("dtype")
    if not isinstance(tag, str) or (tag not in _BY_TAG and tag not in _BITS):
        found = tag[:40] if tag and isinstance(tag, str) else "missing"
        raise Malformed(f"its dtype is {found}; the supported ones are {', '.join(_BY_TAG)}")
    dtype, shape = _BY_TAG.get(tag), limits.counts(fields.get("shape"), "shape")
    if dtype is dtypes.FLOAT4_PAIR and shape and shape[-1] % 2 == 0:
        shape = (*shape[:-1], shape[-1] // 2)
    elif tag in _BITS:
        dtype, shape = None, (math.prod(shape) * _BITS[tag] // 8,)
    shape, strides, size = _geometry(shape, dtype.size if dtype else 1)
    span = limits.counts(fields.get("data_offsets"), "data_offsets")
    if len(span) != 2:
        raise Malformed("its data_offsets are not a pair")
    begin, end = span
    if end - begin != size:
        raise Malformed(f"{tag} of shape {list(shape)} takes {size} bytes, but its range has {end - begin}")
    return dtype or tag, shape, strides, begin, end


def _views(header: _Header, store: File | Reader, start: int) -> dict[str, View]:
    views = {}
    spans = []
    described: dict[int, tuple[DType | str, Shape, Shape, int, int]] = {}
    for name, form, moved in zip(header.names, header.rows[::2], header.rows[1::2], strict=True):
        if name == _METADATA or (not moved and header.forms[form] == _PLACEHOLDER):
            continue
        if form not in described:
            try:
                described[form] = _describe(header.forms[form])
            except Malformed as error:
                raise Malformed(f"tensor {plain(name)}: {error}") from None
        dtype, shape, strides, begin, end = described[form]
        if isinstance(dtype, str):
            views[name] = Unreadable(
                store.name, f"of the type {dtype}, in rows that torch cannot hold"
            ).view()
        else:
            views[name] = View(store, start + moved + begin, dtype, shape, strides)
        spans.append((moved + begin, moved + end, name))
    spans.sort()
    reached, previous = 0, ""
    for begin, end, name in spans:
        if begin < reached:
            raise Malformed(f"tensor {plain(name)} overlaps {plain(previous)} at byte {begin} of the data")
        if begin > reached:
            raise Malformed(f"a gap of {begin - reached} bytes lies before tensor {plain(name)}")
        reached, previous = end, name
    if start + reached > store.size:
        raise Malformed(
            f"its header promises {reached} bytes of data and it has {store.size - start}, so "
            f"{_truncated(store.size, start + reached)}"
        )
    if start + reached < store.size:
        raise Malformed(f"its header accounts for {start + reached} bytes, but it has {store.size}")
    return views


class Constant(NamedTuple):
    """A small tensor that comes from no source."""

    dtype: dtypes.DType
    shape: tuple[int, ...]
    data: bytes


def _is_text(name: str) -> bool:
    """A pickle's text may have a lone surrogate."""
    return name.encode(errors="replace").decode() == name


def frame(
    entries: Sequence[Entry], metadata: Mapping[str, str] = {}, constants: Mapping[str, Constant] = {}
) -> Frame:
    """A file of these tensors. After the constants, wider types go first, so that each is aligned with no gaps."""
    ordered = sorted(entries, key=lambda entry: -entry.dtype.size)
    header: dict[str, object] = {_METADATA: {**metadata, "format": "pt"}}
    end = 0
    for name, (dtype, shape, data) in constants.items():
        begin, end = end, end + len(data)
        header[name] = {"dtype": dtype.tag, "shape": shape, "data_offsets": (begin, end)}
    for entry in ordered:
        if entry.name == _METADATA or not _is_text(entry.name):
            raise LayoutError(
                f"safetensors does not allow the name {plain(entry.name)}; write it with --format pytorch"
            )
        if entry.name in header:
            raise ValueError(f"a safetensors file cannot hold the name {plain(entry.name)} twice")
        begin, end = end, end + math.prod(entry.shape) * entry.dtype.size
        shape = entry.shape
        if entry.dtype is dtypes.FLOAT4_PAIR:
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        header[entry.name] = {"dtype": entry.dtype.tag, "shape": shape, "data_offsets": (begin, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > limits.HEADER_BYTES:
        raise LayoutError(
            f"{len(ordered)} tensors need a safetensors header of {len(text)} bytes, and the format "
            f"allows {limits.HEADER_BYTES}; lower the maximum file size"
        )
    data = len(text).to_bytes(8, "little") + text + b"".join(one.data for one in constants.values())
    return Frame(data, [Slot(entry, len(data)) for entry in ordered])
