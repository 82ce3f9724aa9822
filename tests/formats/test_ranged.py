"""Requests to a slow store, counted on one that lives in memory."""

import random

import pytest

from neuronpar import storage
from neuronpar.errors import CheckpointError
from neuronpar.storage import retry
from neuronpar.storage.ranged import RangedReader

DATA = random.Random(0).randbytes(1 << 20)


class Store:
    def __init__(self, faults=(), most=None, data=DATA):
        self.faults, self.most, self.data = list(faults), most, data
        self.requests = []
        self.reader = RangedReader("store://object", len(DATA), self.fetch)

    def fetch(self, offset, buffer):
        self.requests.append(len(buffer))
        if self.faults:
            raise self.faults.pop()
        data = self.data[offset : offset + len(buffer)][: self.most]
        buffer[: len(data)] = data
        return len(data)

    def read(self, offset, size):
        buffer = bytearray(size)
        self.reader.read_into(offset, memoryview(buffer))
        return buffer


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(retry.time, "sleep", pauses.append)
    return pauses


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


def test_case_55_short_answers_are_continued():
    assert Store(most=7).read(3, 100) == DATA[3:103]


def test_case_55_object_shrinks():
    with pytest.raises(CheckpointError, match="store://object shrank"):
        Store(data=DATA[:50]).read(0, 100)


def test_passing_faults_are_retried_with_growing_pauses(pauses):
    assert Store([ConnectionResetError(), TimeoutError(), Exception("503")]).read(0, 9) == DATA[:9]
    assert len(pauses) == 3 and pauses == sorted(pauses)


def test_retries_end(pauses):
    with pytest.raises(CheckpointError, match="store://object after 5 tries: OSError: down"):
        Store([OSError("down")] * 5).read(0, 9)


def test_lasting_faults_are_not_retried(pauses):
    with pytest.raises(CheckpointError, match="denied"):
        Store([PermissionError("denied")]).read(0, 9)
    assert not pauses
