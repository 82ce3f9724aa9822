"""The zip container, as far as `torch.save` uses it: stored members, data descriptors and ZIP64."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Iterable, Sequence

from neuronpar import _core, storage
from neuronpar.errors import CheckpointError
from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed
from neuronpar.plan.stores import Entry, File, Frame, Reader, Slot

# An archive's start and size in a store, and its key unless it is the whole.
Span = tuple[int, int, str | None]
Storages = dict[bytes, tuple[int, int, int]]  # by member: its offset in the store, its size and its CRC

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
_HAS_DESCRIPTOR, _UTF8 = 0x8, 0x800
_DATE = 0x21  # 1980-01-01
_ALIGNMENT = 64


def read(store: File | Reader, spans: list[Span]) -> list[tuple[bytes, Storages | str]]:
    """The pickle and the storages of each archive, or the arguments of `fault`. See csrc/core/archive.h."""
    storage.require_ranges(store, [span[:2] for span in spans])
    try:
        return _core.read_archives(lambda ranges: b"".join(storage.read_ranges(store, ranges)), spans)
    except MemoryError as error:
        raise CheckpointError(f"{store.name} is not a readable torch file: {limits.reason(error)}") from None


def fault(member: bytes, problem: str) -> Malformed:
    return Malformed(problem.format(repr(member[:100].decode(errors="replace"))))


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
