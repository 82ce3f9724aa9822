"""What a job may use, and how the engine divides that up."""

from __future__ import annotations

import os
import resource
from collections.abc import Callable
from typing import NamedTuple

from neuronpar import _core, cgroups
from neuronpar.errors import require_count
from neuronpar.units import parse_size

TILE = 1 << 19  # both sides of a comparison fit a 1 MiB L2 cache
WRITE_TILE = 1 << 18  # larger writes need larger free pages, which can be slow to come by in a VM
LARGE_TILE = 16 << 20
WINDOW = 4 << 20
LOCAL_GAP = 4096  # a system call takes as long as copying about this much from the page cache
DEFAULT_MEMORY = 96 << 20
MOST_THREADS = 16  # more only contend for the disk and the page cache
_MOST_ASKED = 256  # NPAR_MAX_THREADS
WAITING_THREADS = 8  # where threads mostly wait for requests, cores do not matter
MOST_WRITERS = 16  # each may be holding a part of an upload


class Limits(NamedTuple):
    """Bounds on a job. None is the default."""

    threads: int | None = None
    max_memory: int | None = None  # bytes, for the buffers of all threads
    progress: Callable[[int, int], None] | None = None  # bytes done and in all; on the calling thread


DEFAULT_LIMITS = Limits()


def make_limits(
    threads: int | None = None,
    max_memory: int | str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Limits:
    """From a job's arguments."""
    if threads is not None:
        require_count("threads", threads)
    return Limits(threads, None if max_memory is None else parse_size(max_memory), progress)


class Budget(NamedTuple):
    threads: int
    tile: int
    large_tile: int
    window: int
    open_files: int
    open_reads: int


def _power_of_two(size: int) -> int:
    return 1 << max(size.bit_length() - 1, 4)


def _spare_descriptors() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/dev/fd"))
    except OSError:
        used = soft // 2
    return 1 << 16 if soft == resource.RLIM_INFINITY else soft - used - 32


def divide(limits: Limits, *, tile: int, request: int, buffers: int, files: int, writers: bool) -> Budget:
    """Sizes a job that has `buffers` tiles per thread, and whose sources ask for reads of `request` bytes."""
    for name in ("threads", "max_memory"):
        value = getattr(limits, name)
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    cgroups.bound_threads()
    threads = min(_core.get_num_threads(), MOST_THREADS)
    threads = limits.threads or (max(threads, WAITING_THREADS) if request or writers else threads)
    threads = min(threads, _MOST_ASKED)
    memory = limits.max_memory or DEFAULT_MEMORY + 4 * request
    if not limits.threads:
        threads = max(min(threads, memory // TILE), 1)
    share = memory // threads
    window = max(min(max(WINDOW, request), share // (buffers + 2)), 16)
    large_tile = _power_of_two(min(max(LARGE_TILE, request), (share - window) // max(buffers, 1), 1 << 28))
    tile = min(_power_of_two(max(tile, request)), large_tile)

    # A third of the descriptors is for reading. The engine may open twice `open_files`.
    third = _spare_descriptors() // 3 if files > 4 else 4 * threads
    open_files = min(third, MOST_WRITERS if writers else 256)
    return Budget(threads, tile, large_tile, window, max(open_files, 1), max(min(third // threads, 128), 1))


def outgrows_cache(size: int) -> bool:
    """Whether moving this many bytes would push much else out of the page cache."""
    return size > cgroups.memory() // 2
