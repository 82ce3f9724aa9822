"""Requests to a slow store, counted on one that lives in memory."""

import random

import pytest

from neuronpar import storage
from neuronpar.errors import CheckpointError
from neuronpar.storage.ranged import RangedReader

DATA = random.Random(0).randbytes(1 << 20)


class Store:
    def __init__(self, most=None, data=DATA):
        self.most, self.data = most, data
        self.requests = []
        self.reader = RangedReader("store://object", len(DATA), self.fetch)

    def fetch(self, start, end):
        self.requests.append(end - start)
        return self.data[start:end][: self.most]

    def read(self, offset, size):
        buffer = bytearray(size)
        self.reader.read_into(offset, memoryview(buffer))
        return buffer


def test_neighbouring_ranges_share_a_request():
    store = Store()
    ranges = [(900_000, 10), (100, 5000), (200, 50), (6000, 1), (0, 0), (500_000, 7)]
    assert storage.read_ranges(store.reader, ranges) == [DATA[at : at + size] for at, size in ranges]
    assert sorted(store.requests) == [7, 10, 6001]


def test_a_run_of_small_reads_takes_few_requests():
    store = Store()
    assert b"".join(store.read(at, 1024) for at in range(0, len(DATA), 1024)) == DATA
    assert len(store.requests) < 15
    assert sum(store.requests) == len(DATA)


def test_scattered_reads_fetch_nothing_extra():
    store = Store()
    assert all(store.read(at, 1024) == DATA[at : at + 1024] for at in range(0, 50_000, 2048))
    assert set(store.requests) == {1024}


def test_short_answers_are_continued():
    assert Store(most=7).read(3, 100) == DATA[3:103]


def test_object_shrinks():
    with pytest.raises(CheckpointError, match="store://object shrank"):
        Store(data=DATA[:50]).read(0, 100)


def test_a_server_that_ignores_ranges():
    reader = RangedReader("store://object", len(DATA), lambda start, end: DATA)
    with pytest.raises(CheckpointError, match="store://object: the server ignores the range"):
        storage.read_range(reader, 5, 9)
