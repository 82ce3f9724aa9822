"""Overlaps waits for storage, where there are any."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 32
_BATCH = 1024  # items handed to the pool at a time, since each holds a future


class _Worker(threading.local):
    threads = THREADS  # a map within a map gets a share, which keeps threads and open files bounded
    ended: tuple[threading.Event, ...] = ()  # one for each map that this thread works for


_worker = _Worker()


def map_io(function: Callable[[T], R], items: Iterable[T], sample: str | None = None) -> list[R]:
    """`[function(item) for item in items]`, on threads. The error raised is that of the first item that fails.

    `sample` is one of the files to be read. If the page cache holds it, threads would only fight over the
    GIL, so there are none. If a thread cannot start, an item may be done twice.
    """
    todo = list(items)
    results: list[R] = []
    threads = min(_worker.threads, len(todo))
    if threads > 1 and not (sample and _is_cached(sample)):
        from concurrent.futures import ThreadPoolExecutor

        ended = threading.Event()
        state = {"threads": _worker.threads // threads, "ended": (*_worker.ended, ended)}
        pool = ThreadPoolExecutor(threads, initializer=lambda: vars(_worker).update(state))
        try:
            for start in range(0, len(todo), _BATCH):
                try:
                    batch = pool.map(function, todo[start : start + _BATCH])
                except RuntimeError:  # no thread can start
                    break
                results += batch
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
    return results + [function(item) for item in todo[len(results) :]]


def stop_if_abandoned() -> None:
    """Ends an item of a map that has failed or was interrupted, which may have had a thousand files to go."""
    if _worker.ended and any(event.is_set() for event in _worker.ended):
        from concurrent.futures import CancelledError

        raise CancelledError


def _is_cached(path: str) -> bool:
    """False also for a URL, and where the system will not say, as outside Linux."""
    with suppress(OSError, AttributeError, NotImplementedError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.preadv(descriptor, [bytearray(1)], 0, os.RWF_NOWAIT) > 0
        finally:
            os.close(descriptor)
    return False
