"""The zip container, as far as `torch.save` uses it: stored members, data descriptors and ZIP64."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from neuronpar import storage
from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed
from neuronpar.plan.stores import Checksum, Entry, File, Frame, Reader, Slot

MAGIC = b"PK\x03\x04"
_CENTRAL_MAGIC = b"PK\x01\x02"
_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_END_MAGIC = b"PK\x05\x06"
_END64_MAGIC = b"PK\x06\x06"
_LOCATOR_MAGIC = b"PK\x06\x07"

# magic, version needed, flags, method, time, date, CRC, stored size, size, lengths of name and extra
_LOCAL = struct.Struct("<4s5H3I2H")
# magic, versions, flags, method, time, date, CRC, stored size, size, lengths of name, extra and
# comment, disk, attributes, offset of the local header
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CENTRAL_CRC = 16
# magic, disks, members on this disk and in all, size and offset of the directory, length of the comment
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")

_WIDE = 0xFFFFFFFF  # in a 32-bit field: see the ZIP64 field
_ENCRYPTED, _HAS_DESCRIPTOR, _UTF8 = 0x1, 0x8, 0x800
_DATE = 0x21  # 1980-01-01
_ALIGNMENT = 64
_PEEK = 1024  # covers either end of an archive of one tensor


def ends(start: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The two ranges of a store that an `Archive` wants first."""
    peek = min(size, _PEEK)
    return (start, peek), (start + size - peek, peek)


class Outline(NamedTuple):
    """All that was looked at in an archive to find one member, but for CRCs that were not checked.

    An archive of the same size that agrees in these bytes has that member in the same place.
    """

    prefix: bytes  # up to the member's data
    size: int  # of the member
    cut: struct.Struct  # cuts the tail into the parts of the directory between those CRCs
    parts: tuple[bytes, ...]
    crc_at: int  # where in the tail the member's own CRC is

    def locate(self, start: int, head: bytes, tail: bytes) -> Checksum | None:
        if not head.startswith(self.prefix) or self.cut.unpack(tail) != self.parts:
            return None
        crc = int.from_bytes(tail[self.crc_at : self.crc_at + 4], "little")
        return Checksum(start + len(self.prefix), self.size, crc)


class Archive:
    """An archive at `start` in a store. Member names are those below its top folder."""

    def __init__(self, store: File | Reader, start: int, size: int, head: bytes, tail: bytes) -> None:
        self.store = store
        self._start = start
        self._size = size
        self._head = head
        self._tail = tail
        self._checked: list[bytes] = []
        self._limit, length = self._find_directory()
        self._members = self._parse_directory(self._read(self._limit, length))

    def __contains__(self, name: bytes) -> bool:
        return name in self._members

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size <= len(self._head):
            return self._head[offset : offset + size]
        if offset + size > self._size:
            raise Malformed(f"its zip records point past its {self._size} bytes")
        within = offset - self._size + len(self._tail)
        if within >= 0:
            return self._tail[within : within + size]
        return storage.read_range(self.store, self._start + offset, size)

    def _find_directory(self) -> tuple[int, int]:
        tail = self._tail
        at = tail.rfind(_END_MAGIC, 0, max(0, len(tail) - _END.size + 4))
        if at < 0:  # a comment can follow the end record
            span = min(self._size, _END.size + 0xFFFF)
            tail = self._read(self._size - span, span)
            at = tail.rfind(_END_MAGIC, 0, max(0, len(tail) - _END.size + 4))
        if at < 0:
            raise Malformed(
                f"it is truncated: its {self._size} bytes end before the zip directory; "
                "fetch or save it again"
            )
        length, offset = _END.unpack_from(tail, at)[5:7]
        end = self._size - len(tail) + at
        if end >= _LOCATOR.size:
            magic, _, record, _ = _LOCATOR.unpack(self._read(end - _LOCATOR.size, _LOCATOR.size))
            if magic == _LOCATOR_MAGIC:
                fields = _END64.unpack(self._read(record, _END64.size))
                if fields[0] != _END64_MAGIC or record < sum(fields[8:]):
                    raise Malformed("its ZIP64 end record is damaged")
                length, offset = fields[8:]
        if length > limits.HEADER_BYTES:
            raise Malformed(
                f"its zip directory claims {length} bytes, and the limit is {limits.HEADER_BYTES}"
            )
        if offset + length > end:
            raise Malformed(f"its zip records point past its {self._size} bytes")
        return offset, length

    def _parse_directory(self, directory: bytes) -> dict[bytes, tuple[int, ...]]:
        members: dict[bytes, tuple[int, ...]] = {}
        self._top = b""
        at = 0
        while at < len(directory):
            if at + _CENTRAL.size > len(directory) or not directory.startswith(_CENTRAL_MAGIC, at):
                raise Malformed("its zip directory is damaged")
            crc_at = at + _CENTRAL_CRC
            _, _, _, flags, method, _, _, crc, stored, size, named, extra, comment, _, _, _, offset = (
                _CENTRAL.unpack_from(directory, at)
            )
            at += _CENTRAL.size + named
            top, _, name = directory[at - named : at].partition(b"/")
            if extra:
                size, stored, offset = _widen(directory[at : at + extra], [size, stored, offset])
            at += extra + comment
            if not members:
                self._top = top
            elif top != self._top:
                continue
            if name in members:
                raise Malformed(f"it has two members named {_show(name)}")
            members[name] = (offset, size, crc, stored, method, flags, crc_at)
        if len(members) > limits.TENSORS:
            raise Malformed(f"it has {len(members)} members, and the limit is {limits.TENSORS}")
        return members

    def _header_range(self, name: bytes) -> tuple[int, int]:
        if name not in self._members:
            raise Malformed(f"it has no member {_show(name)}")
        offset, size, _, stored, method, flags, _ = self._members[name]
        if method or flags & _ENCRYPTED:
            raise Malformed(
                f"its member {_show(name)} is {'compressed' if method else 'encrypted'}, which torch.save "
                "never does; load it with torch and save it again"
            )
        length = _LOCAL.size + len(self._top) + 1 + len(name)
        if stored != size or offset + length > min(self._limit, self._size):
            raise Malformed(f"the directory entry of its member {_show(name)} is damaged")
        return offset, length

    def _data_range(self, name: bytes, header: bytes) -> Checksum:
        offset, size, crc = self._members[name][:3]
        fields = _LOCAL.unpack_from(header)
        if (
            fields[0] != MAGIC
            or fields[9] != len(header) - _LOCAL.size
            or header[_LOCAL.size :] != self._top + b"/" + name
        ):
            raise Malformed(f"the header of its member {_show(name)} is damaged")
        offset += len(header) + fields[10]
        if offset + size > self._limit:
            raise Malformed(f"its member {_show(name)} claims {size} bytes, which run past the end")
        return Checksum(self._start + offset, size, crc)

    def locate(self, name: bytes) -> Checksum:
        """Where in the store a member's bytes are, with their CRC."""
        return self._data_range(name, self._read(*self._header_range(name)))

    def locate_all(self, prefix: bytes) -> dict[bytes, Checksum]:
        """`locate` for the members in a folder, with one pass over the store."""
        names = [name for name in self._members if name.startswith(prefix) and name != prefix]
        if len(names) == 1:
            return {names[0]: self.locate(names[0])}
        ranges = [(self._start + offset, size) for offset, size in map(self._header_range, names)]
        headers = storage.read_ranges(self.store, ranges) if ranges else []
        return {name: self._data_range(name, header) for name, header in zip(names, headers, strict=True)}

    def read(self, name: bytes, limit: int) -> bytes:
        """A whole member, checked against its CRC."""
        offset, size, crc = self.locate(name)
        if size > limit:
            raise Malformed(f"its member {_show(name)} has {size} bytes, and the limit is {limit}")
        data = self._read(offset - self._start, size)
        if crc and zlib.crc32(data) != crc:  # torch writes 0 when it is told to skip CRCs
            raise Malformed(f"its member {_show(name)} is damaged: the CRC-32 does not match")
        self._checked.append(name)
        return data

    def outline(self, name: bytes) -> Outline | None:
        """None unless the member's header, the members read and the directory lie in head and tail."""
        start, size, _ = self.locate(name)
        prefix = self._head[: start - self._start]
        skip = self._limit - self._size + len(self._tail)
        reach = max(sum(self.locate(checked)[:2]) for checked in self._checked)
        if skip < 0 or reach > start or len(prefix) < start - self._start:
            return None
        layout, done = f"{skip}x", 0
        for other, member in self._members.items():
            if other not in self._checked:
                layout += f"{member[-1] - done}s4x"
                done = member[-1] + 4
        cut = struct.Struct(f"{layout}{len(self._tail) - skip - done}s")
        return Outline(prefix, size, cut, cut.unpack(self._tail), skip + self._members[name][-1])


def _show(name: bytes) -> str:
    return repr(name[:100].decode(errors="replace"))


def _widen(extra: bytes, values: list[int]) -> list[int]:
    """Replaces the values that did not fit in 32 bits with those of the ZIP64 extra field."""
    at = 0
    while at + 4 <= len(extra):
        tag, length = struct.unpack_from("<2H", extra, at)
        field = extra[at + 4 : at + 4 + length]
        at += 4 + length
        if tag != 1:
            continue
        for index, value in enumerate(values):
            if value == _WIDE:
                if len(field) < 8:
                    raise Malformed("a ZIP64 field of its directory is too short")
                values[index], field = int.from_bytes(field[:8], "little"), field[8:]
        break
    return values


def _zip64_field(values: Sequence[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def frame(members: Iterable[tuple[str, bytes | Entry]]) -> Frame:
    """An archive of these members. A tensor is aligned, and its CRC follows it in a data descriptor."""
    data, directory = bytearray(), bytearray()
    places: list[tuple[Entry, int, int]] = []
    count = tensor_bytes = 0
    for text, content in members:
        name = text.encode()
        offset = len(data) + tensor_bytes
        if isinstance(content, bytes):
            flags, size, crc = _UTF8, len(content), zlib.crc32(content)
        else:
            flags, size, crc = _UTF8 | _HAS_DESCRIPTOR, math.prod(content.shape) * content.dtype.size, 0
        wide = [value for value in (size, size, offset) if value >= _WIDE]
        narrow = min(size, _WIDE)
        common = (45 if wide else 20, flags, 0, 0, _DATE, crc)
        if isinstance(content, bytes):
            data += _LOCAL.pack(MAGIC, *common, size, size, len(name), 0) + name + content
        else:
            extra = _zip64_field((0, 0) if size >= _WIDE else ())
            unknown = _WIDE if extra else 0
            padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
            extra += b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            data += _LOCAL.pack(MAGIC, *common, unknown, unknown, len(name), len(extra)) + name + extra
            places.append((content, len(data), len(directory) + _CENTRAL_CRC))
            data += struct.pack("<4sI2Q" if size >= _WIDE else "<4s3I", _DESCRIPTOR_MAGIC, 0, size, size)
            tensor_bytes += size
        extra = _zip64_field(wide)
        directory += _CENTRAL.pack(
            _CENTRAL_MAGIC, 45, *common, narrow, narrow, len(name), len(extra), 0, 0, 0, 0, min(offset, _WIDE)
        )
        directory += name + extra
        count += 1
    slots = [Slot(entry, at, (at + 4, len(data) + central)) for entry, at, central in places]
    end = _end_records(count, len(directory), len(data) + tensor_bytes)
    return Frame(b"".join((data, directory, end)), slots)


def _end_records(count: int, length: int, offset: int) -> bytes:
    few = min(count, 0xFFFF)
    end = _END.pack(_END_MAGIC, 0, 0, few, few, length, min(offset, _WIDE), 0)
    if count < 0xFFFF and offset + length < _WIDE:
        return end
    end64 = _END64.pack(_END64_MAGIC, _END64.size - 12, 45, 45, 0, 0, count, count, length, offset)
    return end64 + _LOCATOR.pack(_LOCATOR_MAGIC, 0, offset + length, 1) + end
