"""Writes protocol 2, with only the opcodes that torch's `weights_only` unpickler accepts."""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from neuronpar.dtypes import DType
from neuronpar.formats.pickles.values import ENCODE, ORDERED_DICT, PERSISTENT, Global, Record

Convert = Callable[[Any], object]

_TUPLES = (b")", b"\x85", b"\x86", b"\x87")  # EMPTY_TUPLE, TUPLE1, TUPLE2, TUPLE3


class Raw(bytes):
    """Opcodes that push one value, made of what a `Pickler` returned."""


def dumps(value: object, convert: Convert | None = None) -> bytes:
    """Pickles plain values, `Global`s, `Record`s and `DType`s. Equal input gives equal bytes.

    A record with arguments is written as a call, and one without as a bare instance. `convert` maps
    values of any other type to these.
    """
    return Pickler(convert).dumps(value)


def integer(value: int) -> bytes:
    if 0 <= value < 1 << 8:
        return b"K%c" % value  # BININT1
    if 0 <= value < 1 << 16:
        return b"M" + value.to_bytes(2, "little")  # BININT2
    if -(1 << 31) <= value < 1 << 31:
        return b"J" + value.to_bytes(4, "little", signed=True)  # BININT
    size = value.bit_length() // 8 + 1
    return b"\x8a%c" % size + value.to_bytes(size, "little", signed=True)  # LONG1


class Pickler:
    """Writes one pickle. Each text and global is spelled once, and later fetched from the memo."""

    def __init__(self, convert: Convert | None = None) -> None:
        self._convert = convert
        self._fetches: dict[str | Global, bytes] = {}
        self._memo_size = 0
        self._prelude = bytearray()

    def dumps(self, value: object) -> bytes:
        body = self.encode(value)
        return b"".join((b"\x80\x02", self._prelude, body, b"."))

    def share(self, value: object) -> Raw:
        """Builds a value ahead of the main one, and returns opcodes that fetch it from anywhere.

        That takes POP, so it is not for pickles that `torch.load` reads.
        """
        opcodes = self.encode(value)
        store, fetch = self._allocate()
        self._prelude += opcodes + store + b"0"
        return Raw(fetch)

    def _allocate(self) -> tuple[bytes, bytes]:
        index = self._memo_size
        self._memo_size += 1
        if index < 256:
            return b"q%c" % index, b"h%c" % index  # BINPUT, BINGET
        wide = index.to_bytes(4, "little")
        return b"r" + wide, b"j" + wide  # LONG_BINPUT, LONG_BINGET

    def encode(self, value: Any) -> bytes:
        """Opcodes that push `value`. They must come after those of all earlier calls."""
        kind = type(value)
        if kind is str or kind is Global:
            return self._fetches.get(value) or self._define(value)
        if kind is int:
            return integer(value)
        if kind is tuple:
            items = b"".join(map(self.encode, value))
            return items + _TUPLES[len(value)] if len(value) < len(_TUPLES) else b"(%bt" % items
        if kind is Record:
            return self._record(value)
        if kind is Raw:
            return value  # type: ignore[no-any-return]
        if kind is dict or kind is OrderedDict:
            empty = b"}" if kind is dict else self.encode(ORDERED_DICT) + b")R"
            items = b"".join([self.encode(key) + self.encode(item) for key, item in value.items()])
            return b"%b(%bu" % (empty, items) if value else empty
        if kind is list:
            return b"](%be" % b"".join(map(self.encode, value)) if value else b"]"
        if kind is bool:
            return b"\x88" if value else b"\x89"
        if value is None:
            return b"N"
        if kind is float:
            return b"G" + struct.pack(">d", value)
        return self.encode(self._respell(value))

    def _respell(self, value: Any) -> object:
        kind = type(value)
        if kind is DType:
            return Global("torch", value.name)
        if kind is bytes:
            return Record(ENCODE, (value.decode("latin1"), "latin1"))
        if kind is set or kind is frozenset:
            return Record(Global("__builtin__", kind.__name__), (sorted(value, key=repr),))
        converted = self._convert(value) if self._convert else None
        if converted is None:
            raise TypeError(f"cannot pickle a {kind.__name__}; use plain values, Global and Record")
        return converted

    def _define(self, value: str | Global) -> bytes:
        if isinstance(value, Global):
            opcodes = f"c{value.module}\n{value.name}\n".encode()
        else:
            raw = value.encode("utf-8", "surrogatepass")
            opcodes = b"X" + len(raw).to_bytes(4, "little") + raw
        store, self._fetches[value] = self._allocate()
        return opcodes + store

    def _record(self, record: Record) -> bytes:
        if record.items:
            raise TypeError(f"cannot pickle a {record.kind} that holds items")
        if record.kind == PERSISTENT:
            return self.encode(record.args[0]) + b"Q"  # BINPERSID
        opcodes = self.encode(record.kind) + self.encode(tuple(record.args))
        opcodes += b"R" if record.args else b"\x81"  # REDUCE, NEWOBJ
        return opcodes if record.state is None else opcodes + self.encode(record.state) + b"b"  # BUILD
