"""What `torch.save` wrote before 1.6: five pickles, then each storage after the count of its elements.

The pickles are a magic number, a version, facts about the machine, the saved object, and the storages' keys.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar import storage
from neuronpar.formats import limits, pickles
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import Global
from neuronpar.formats.ziparchive import Storages
from neuronpar.plan.stores import File, Reader

MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_VERSION = 1001
_FIRST_READ = 1 << 18


def read(
    store: File | Reader, start: int, size: int, item_sizes: Mapping[Global, int]
) -> tuple[bytes, Storages]:
    """The saved object's pickle, and where each storage is, under the name that a zip archive would give it."""
    most, length = min(size, limits.PICKLE_BYTES), _FIRST_READ
    while True:  # nothing says where the pickles end
        try:
            pickle, at, storages = _pickles(storage.read_range(store, start, min(length, most)), item_sizes)
            break
        except Malformed:
            if length >= most:
                raise
            length *= 8
    places = {}
    for key, (count, item_size) in storages.items():
        places[b"data/" + key.encode(errors="replace")] = start + at + 8, count * item_size, 0
        at += 8 + count * item_size
    if at > size:
        raise Malformed(f"it is truncated, with {size} bytes where {at} are needed; fetch or save it again")
    # The format has no checksum, so these counts are all that shows a storage to be where it should.
    counts = storage.read_ranges(store, [(offset - 8, 8) for offset, _, _ in places.values()])
    if [int.from_bytes(count, "little") for count in counts] != [count for count, _ in storages.values()]:
        raise Malformed("its storages do not have the sizes that its pickle gives")
    return pickle, places


def _pickles(data: bytes, item_sizes: Mapping[Global, int]) -> tuple[bytes, int, dict[str, tuple[int, int]]]:
    """The object's pickle, where the storages begin, and the count and item size of each, in the file's order."""
    found: dict[str, tuple[int, int]] = {}

    def note(args: tuple[Any, ...]) -> pickles.Record:
        reference = args[0]
        if type(reference) is tuple and len(reference) >= 5 and reference[0] == "storage":
            _, kind, key, _, count = reference[:5]
            if type(kind) is not Global or kind not in item_sizes or type(key) is not str:
                raise Malformed("it has a storage of an unknown type; load it with torch and save it again")
            found[key] = limits.counts((count,), "storage size")[0], item_sizes[kind]
        return pickles.Record(pickles.PERSISTENT, args)

    values, ends = [], [0]
    for _ in range(5):
        value, length = pickles.first(data[ends[-1] :], {pickles.PERSISTENT: note})
        values.append(value)
        ends.append(ends[-1] + length)
    _, version, _, _, keys = values
    if version != _VERSION:
        raise Malformed(f"its version is not {_VERSION}")
    if type(keys) is not list or any(type(key) is not str for key in keys) or sorted(keys) != sorted(found):
        raise Malformed("its list of storages is not that of its tensors")
    return data[ends[3] : ends[4]], ends[5], {key: found[key] for key in keys}
