"""The controls of shim.c, in the process that has it preloaded."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

from neuronpar import _core

CALLS = ["open", "read", "create", "write", "flush", "close", "mkdir", "rename", "remove", "alter"]
CALLS += ["allocate", "thread"]  # which have no path


def _variable(name, kind=ctypes.c_long):
    return kind.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), name)


def _set_of(calls):
    return sum(1 << CALLS.index(call) for call in calls)


class Record:
    calls = 0  # of the kinds that were counted
    log = ()  # each call, with its path from the folder


@contextmanager
def faulty(
    folder,
    calls=(),
    nth=0,
    failure=0,
    lasting=False,
    forbidden=(),
    flaky=False,
    read_microseconds=0,
    write_microseconds=0,
):
    """Within `folder`, call number `nth` of the kinds `calls` gives the errno `failure`, or minus it as a signal."""
    mapped = [
        line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if _core.__file__ in line
    ]
    settings = {
        "core_start": int(mapped[0].partition("-")[0], 16),
        "core_end": int(mapped[-1].partition("-")[2], 16),
        "first": nth,
        "last": 1 << 60 if lasting else nth,
        "failure": failure,
        "flaky": flaky,
        "read_microseconds": read_microseconds,
        "write_microseconds": write_microseconds,
        "counted": _set_of(calls),
        "forbidden": _set_of(forbidden),
        "count": 0,
        "logged": 0,
    }
    place, record = _variable("folder", ctypes.c_char * 4096), Record()
    variables = {name: _variable(name) for name in settings}
    for name, value in settings.items():
        variables[name].value = value
    place.value = os.fsencode(folder) + b"/"
    try:
        yield record
    finally:
        place.value, record.calls = b"", variables["count"].value
        lines = (
            _variable("journal", ctypes.c_char * (1 << 20))[: variables["logged"].value].decode().splitlines()
        )
        record.log = [(CALLS[int(line.partition(" ")[0])], line.partition(" ")[2]) for line in lines]
        for variable in variables.values():
            variable.value = 0
