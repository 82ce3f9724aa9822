"""Overlaps waits for storage, where there are any."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 32
_SLOW_SECONDS = 0.0005  # a wait for one item that is worth a thread
_SLOW_IN_A_ROW = 3  # a busy CPU also makes us wait, but not for every item


def map_io(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`[function(item) for item in items]`, on threads once the calls prove to wait for storage.

    With headers in the page cache, threads would only fight over the GIL. Either way, the error raised
    is that of the first item that fails.
    """
    todo = list(items)
    results: list[R] = []
    slow = 0
    idle = time.perf_counter() - time.thread_time()
    for item in todo:
        if slow == _SLOW_IN_A_ROW:
            return results + map_threads(function, todo[len(results) :])
        results.append(function(item))
        before, idle = idle, time.perf_counter() - time.thread_time()
        slow = slow + 1 if idle - before > _SLOW_SECONDS else 0
    return results


def map_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """An ordered map in which the caller works too, so it finishes even if no thread can start."""
    import threading

    results: dict[int, R] = {}
    failures: dict[int, BaseException] = {}
    turns = iter(range(len(items)))
    lock = threading.Lock()

    def work() -> None:
        while True:
            with lock:
                index = None if failures else next(turns, None)
            if index is None:
                return
            try:
                results[index] = function(items[index])
            except BaseException as error:
                failures[index if isinstance(error, Exception) else -1] = error

    # A map within a map stays on its thread, which keeps threads and open files bounded.
    nested = threading.current_thread().name == __name__
    threads = []
    for _ in range(0 if nested else min(THREADS, len(items)) - 1):
        thread = threading.Thread(target=work, name=__name__, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            break
        threads.append(thread)
    work()
    if -1 not in failures:  # Ctrl-C does not wait for a stalled request
        for thread in threads:
            thread.join()
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(items))]
