"""csrc/core/archive.c in plain Python, for an archive that is all in memory."""

import struct
import zlib

from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed

LOCAL, CENTRAL = struct.Struct("<4s5H3I2H"), struct.Struct("<4s6H3I5H2I")
END, END64, LOCATOR = struct.Struct("<4s4H2IH"), struct.Struct("<4sQ2H2I4Q"), struct.Struct("<4sIQI")
WIDE = 0xFFFFFFFF


def require(condition, problem, name=b""):
    if not condition:
        raise Malformed(problem.format(repr(name[:100].decode(errors="replace"))))


def directory_of(data):
    end = data.rfind(b"PK\5\6", max(0, len(data) - END.size - 0xFFFF), max(0, len(data) - END.size + 4))
    require(
        end >= 0,
        f"it is truncated: its {len(data)} bytes end before the zip directory; fetch or save it again",
    )
    past = f"its zip records point past its {len(data)} bytes"
    length, offset = END.unpack_from(data, end)[5:7]
    if end >= LOCATOR.size and data.startswith(b"PK\6\7", end - LOCATOR.size):
        record = LOCATOR.unpack_from(data, end - LOCATOR.size)[2]
        require(record + END64.size <= len(data), past)
        magic, *_, length, offset = END64.unpack_from(data, record)
        require(magic == b"PK\6\6" and offset + length <= record, "its ZIP64 end record is damaged")
    most = limits.HEADER_BYTES
    require(length <= most, f"its zip directory claims {length} bytes, and the limit is {most}")
    require(offset + length <= end, past)
    return offset, data[offset : offset + length]


def widened(extra, values):
    while len(extra) >= 4:
        tag, length = struct.unpack_from("<2H", extra)
        field, extra = extra[4 : 4 + length], extra[4 + length :]
        if tag == 1:
            for index in [index for index, value in enumerate(values) if value == WIDE]:
                require(len(field) >= 8, "a ZIP64 field of its directory is too short")
                values[index], field = min(int.from_bytes(field[:8], "little"), 1 << 61), field[8:]
            break
    return values


def members_of(directory):
    found = []
    while directory:
        require(len(directory) >= CENTRAL.size and directory[:4] == b"PK\1\2", "its zip directory is damaged")
        _, _, _, flags, method, _, _, crc, stored, size, named, extra, comment, *_, offset = (
            CENTRAL.unpack_from(directory)
        )
        rest = directory[CENTRAL.size :]
        require(named + extra + comment <= len(rest), "its zip directory is damaged")
        top, _, name = rest[:named].partition(b"/")
        found.append(
            (top, name, *widened(rest[named : named + extra], [size, stored, offset]), crc, method, flags)
        )
        directory = rest[named + extra + comment :]
    members = {}
    for top, name, *fields in sorted(found):
        if top == found[0][0]:
            require(name not in members, "it has two members named {}", name)
            members[name] = top + b"/" + name, *fields
    return members


def read(data):
    require(data[:4] == b"PK\3\4", "it does not start as a zip archive does")
    limit, directory = directory_of(data)
    members = members_of(directory)

    def check_entry(name):
        path, size, stored, offset, _, method, flags = members[name]
        how = "compressed" if method else "encrypted"
        advice = "which torch.save never does; load it with torch and save it again"
        require(not method and not flags & 1, f"its member {{}} is {how}, {advice}", name)
        fits = offset + LOCAL.size + len(path) <= limit
        require(stored == size and fits, "the directory entry of its member {} is damaged", name)

    def place(name):
        path, size, _, offset, crc, _, _ = members[name]
        magic, *_, named, extra = LOCAL.unpack_from(data, offset)
        offset += LOCAL.size
        agrees = (magic, named, data[offset : offset + len(path)]) == (b"PK\3\4", len(path), path)
        require(agrees, "the header of its member {} is damaged", name)
        offset += named + extra
        require(offset + size <= limit, f"its member {{}} claims {size} bytes, which run past the end", name)
        return offset, size, crc

    def content(name, most):
        require(name in members, "it has no member {}", name)
        check_entry(name)
        offset, size, crc = place(name)
        require(size <= most, f"its member {{}} has {size} bytes, and the limit is {most}", name)
        found = data[offset : offset + size]
        require(crc in (0, zlib.crc32(found)), "its member {} is damaged: the CRC-32 does not match", name)
        return found

    little = b"byteorder" not in members or content(b"byteorder", 16) == b"little"
    require(little, "it is big-endian; save it again with torch on a little-endian machine")
    pickle = content(b"data.pkl", limits.PICKLE_BYTES)
    names = [name for name in members if name.startswith(b"data/") and name != b"data/"]
    for name in names:
        check_entry(name)
    return pickle, {name: place(name) for name in names}
