"""Reads from a store where every request is slow, however few bytes it asks for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from neuronpar.errors import CheckpointError
from neuronpar.plan.stores import Reader
from neuronpar.storage.overlap import map_io

REQUEST_SIZE = 8 << 20
_GAP = 16 << 10  # unwanted bytes that cost less than a request of their own
_SMALL = 256 << 10
_MOST_AHEAD = 1 << 20

# Bytes fetched ahead, as (reader, offset, data). fsspec's caches are per file, so their sum has no bound.
_ahead: deque[tuple[RangedReader, int, bytearray]] = deque(maxlen=16)


class RangedReader:
    """A remote object. `fetch(start, end)` makes one request, whose answer may be short."""

    request_size = REQUEST_SIZE

    def __init__(
        self,
        name: str,
        size: int,
        fetch: Callable[[int, int], bytes],
        changed: Callable[[], bool] | None = None,
    ) -> None:
        self.name = name
        self.size = size
        self.changed = changed
        self._fetch = fetch
        self._run = (0, 0)  # the start and end of the latest run of small reads, each after the last

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """A run of small reads is met by fetching as far ahead as the run is long, so waste stays small."""
        buffer = buffer.cast("B")
        end = offset + len(buffer)
        if len(buffer) >= _SMALL or not buffer:
            self._fill(offset, buffer)
            return
        start, reached = self._run
        if offset != reached:
            start = offset
        self._run = start, end
        for reader, at, data in _ahead.copy():
            if reader is self and at <= offset and end <= at + len(data):
                buffer[:] = memoryview(data)[offset - at : end - at]
                return
        extra = min(offset - start, _MOST_AHEAD, self.size - end)
        if extra < 2 * len(buffer):
            self._fill(offset, buffer)
            return
        data = bytearray(len(buffer) + extra)
        self._fill(offset, memoryview(data))
        _ahead.append((self, offset, data))
        buffer[:] = memoryview(data)[: len(buffer)]

    def _fill(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            data = self._fetch(offset, offset + len(buffer))
            if len(data) > len(buffer):
                raise CheckpointError(
                    f"cannot read {self.name}: the server ignores the range of bytes asked for"
                )
            if not data:
                raise CheckpointError(
                    f"{self.name} shrank while it was read: it had {self.size} bytes, "
                    f"and now has none at byte {offset}"
                )
            buffer[: len(data)] = data
            offset, buffer = offset + len(data), buffer[len(data) :]


def read_ranges(reader: Reader, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Merges neighbouring ranges into requests, and makes those at the same time."""
    # fsspec 2024.2's merge_offset_ranges loses bytes of nested ranges, and cat_ranges checks no ETag.
    requests: list[tuple[int, list[int]]] = []  # the start, and the ranges that it serves
    end = 0
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        offset, size = ranges[index]
        if not requests or offset > end + _GAP or offset + size > requests[-1][0] + REQUEST_SIZE:
            requests.append((offset, []))
            end = offset
        requests[-1][1].append(index)
        end = max(end, offset + size)
    results = [b""] * len(ranges)

    def serve(request: tuple[int, list[int]]) -> None:
        start, indices = request
        data = memoryview(bytearray(max(sum(ranges[index]) for index in indices) - start))
        reader.read_into(start, data)
        for index in indices:
            offset, size = ranges[index]
            results[index] = bytes(data[offset - start : offset - start + size])

    map_io(serve, requests)
    return results
