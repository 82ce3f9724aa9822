"""The limits of a container, which neither the CPU affinity nor the machine's memory shows."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache

from neuronpar import _core


def cpus(process: str = "/proc/self") -> int | None:
    """How many CPUs' worth of time the process is granted, rounded up. None if there is no limit."""
    found = []
    for folder in _folders(process, "cpu"):
        words = _words(folder, "cpu.max") or _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and all(map(str.isdecimal, words)):  # no limit is "max" or -1
            found.append(-(-int(words[0]) // int(words[1])))
    return min(found, default=None)


@cache
def memory(process: str = "/proc/self") -> int:
    """The bytes that the process may use, its share of the page cache included."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _folders(process, "memory"):
        words = _words(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        found += map(int, filter(str.isdecimal, words))
    return min(found)


@cache
def bound_threads() -> None:
    """Keeps the extension's default thread count within the quota."""
    _core.set_cpu_quota(min(cpus() or 0, 1 << 16))


def _folders(process: str, controller: str) -> Iterator[str]:
    """Those of the process's group and of the groups above it, whose limits hold too, in cgroup v1 and v2."""
    groups = {}
    for line in _text(f"{process}/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        groups.update(dict.fromkeys(controllers.split(","), path))
    mounts = re.findall(
        r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _text(f"{process}/mountinfo")
    )
    for top, mounted_at, version, options in mounts:
        key = "" if version == "cgroup2" else controller
        if key in groups and (not key or key in options.split(",")):
            below = os.path.relpath(groups[key], top).split("/")
            for depth in range(1 if ".." in below else len(below) + 1):
                yield os.path.join(mounted_at, *below[:depth])


def _words(folder: str, *names: str) -> list[str]:
    return [word for name in names for word in _text(f"{folder}/{name}").split()]


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
