"""Timing a whole process."""

import compileall
import mmap
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import neuronpar
from benchmarks.models import SCRATCH

# pip does this for every install but an editable one.
compileall.compile_dir(Path(neuronpar.__file__).parent, quiet=1)
NEURONPAR = [str(Path(sys.executable).with_name("neuronpar"))]
_POPULATE_WRITE = 23  # Linux's advice, which Python does not name

# A child's peak memory starts at that of its parent, so the parent must be small: this, not the benchmark.
_PARENT = """
import os, sys, time
started = time.perf_counter()
silence = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=silence)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - started, usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    cpu: float  # seconds
    rounds: Sequence[float] = ()  # the seconds of each, if the others are medians


def run(command: Sequence[object]) -> Cost:
    """Runs a command, which must succeed."""
    result = subprocess.run(
        [sys.executable, "-IS", "-c", _PARENT, *map(str, command)], capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    seconds, peak, cpu = result.stdout.split()
    return Cost(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6, float(cpu))


def touch_memory(size: int) -> None:
    """Leaves free pages that are quick to use.

    A virtual machine may hand free pages back to its host, and whoever touches them next pays more than for a copy.
    """
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(_POPULATE_WRITE)


def compiled(name: str, *flags: str) -> Path:
    """One of the C files beside this one."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    built = SCRATCH / name.removesuffix(".c")
    run([os.environ.get("CC", "cc"), "-O3", "-pthread", *flags, Path(__file__).with_name(name), "-o", built])
    return built


def remove(*folders: Path) -> None:
    """Deletes outputs and waits for the disk, so that one run's writes are not charged to the next."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def resident(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def alone(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls it in a new process, so that no other work's threads, memory or caches count."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
