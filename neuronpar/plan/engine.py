"""Has the core plan and run a job, serves its callbacks, and puts its failures into words."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import compress
from typing import NamedTuple, cast

from neuronpar import _core
from neuronpar.errors import CheckpointError, Inconsistent, OutputError, plain
from neuronpar.plan.budget import LOCAL_GAP, TILE, WRITE_TILE, Limits, divide, outgrows_cache
from neuronpar.plan.changes import require_unchanged
from neuronpar.plan.stores import Checksum, File, Frame, Memory, Reader, Store, Unpacked, Writer
from neuronpar.plan.tables import Tables, pack

OutputFile = tuple[str | Callable[[], Writer], Frame]
Member = tuple[str, Checksum]  # a range with a checksum, and the name of its store


class Kind(IntEnum):
    """npar_job_kind"""

    FILL = 0
    WRITE = 1
    COMPARE = 2
    CHECK_REPLICAS = 3
    FINGERPRINT = 4


class _Code(IntEnum):
    """npar_code"""

    DONE = 0
    NO_MEMORY = 1
    STOPPED = 2
    BAD_TABLE = 3
    BAD_TILING = 4
    BAD_TYPE = 5
    NO_SOURCE = 6
    READ_FAILED = 7
    READ_SHORT = 8
    BAD_CHECKSUM = 9
    WRITE_FAILED = 10


class Finding(NamedTuple):
    """npar_finding, with the name of its tensor."""

    name: str
    value: int
    position: int
    ours: int
    theirs: int


class Tolerance(NamedTuple):
    """npar_tolerance"""

    rtol: float
    atol: float


class Measures(NamedTuple):
    """npar_measures"""

    absolute: float
    relative: float
    least: float = 0.0
    most: float = 0.0
    squares: float = 0.0
    finite: int = 0
    nans: int = 0
    infinities: int = 0
    unexplained: int = 0


_MEASURES = struct.Struct("5d4q")


class Result(NamedTuple):
    bytes_read: int
    bytes_written: int
    findings: list[Finding]
    checked: list[Member]  # those that were read whole, and are sound


def _check(result: tuple[int, int, int], tables: Tables, files: Sequence[OutputFile] = ()) -> None:
    code, index, errno = result
    if code == _Code.DONE:
        return
    if code == _Code.NO_MEMORY:
        raise MemoryError("out of memory; a lower max_memory or fewer threads need less")
    if code == _Code.WRITE_FAILED:
        raise OutputError(f"cannot write {files[index][0]}: {os.strerror(errno)}")
    if code == _Code.READ_FAILED:
        raise CheckpointError(f"cannot read {tables.stores[index].name}: {os.strerror(errno)}")
    if code == _Code.READ_SHORT:
        file = cast(File, _as_stored(tables)[index])
        raise CheckpointError(f"{file.name} was truncated after it was opened, when it had {file.size} bytes")
    if code == _Code.BAD_CHECKSUM:
        store, _, name = tables.checksums[index]
        raise Inconsistent(
            f"{tables.stores[store].name} is damaged: the bytes of {plain(name)}, or of a tensor that shares its "
            "storage, do not match their CRC-32. Fetch or copy it again. If it was edited in place on purpose, as "
            "through torch's shared mmap, which leaves the old CRCs, set NEURONPAR_IGNORE_CRC=1 to read it as it is"
        )
    if code == _Code.NO_SOURCE:
        raise CheckpointError(
            f"the source does not hold all that is needed of {plain([*tables.tensors][index])}"
        )
    if code == _Code.BAD_TYPE:
        raise CheckpointError(
            f"{plain([*tables.tensors][index])} has two types, and only floating-point types can be converted"
        )
    if code == _Code.BAD_TILING:
        name = plain(tables.stored_names[index])
        raise AssertionError(f"internal error: the pieces of {name} do not tile it exactly once")
    raise AssertionError(f"internal error: the engine refused its tables ({_Code(code).name})")


def _request_size(store: Store) -> int:
    return getattr(store, "request_size", 0)


def _as_stored(tables: Tables) -> list[Store]:
    return [store.packed if isinstance(store, Unpacked) else store for store in tables.stores]


def _store_table(tables: Tables) -> bytes:
    def row(store: Store, stored: Store) -> tuple[int, ...]:
        if isinstance(store, Memory):
            return 0, 0, 0, 0, 0, 0
        gap = min(max(_request_size(store) // 8, LOCAL_GAP), 1 << 28)
        codes = (1, *struct.unpack("2q", store.codes)) if isinstance(store, Unpacked) else (0, 0, 0)
        return 1 if isinstance(stored, File) else 2, store.size, gap, *codes

    return pack(map(row, tables.stores, _as_stored(tables)))


def _place(store: Store) -> int | bytes | None:
    if isinstance(store, File):
        return os.fsencode(store.name)
    return store.address if isinstance(store, Memory) else None


def coverage(tables: Tables) -> dict[str, int]:
    """How many elements of each tensor the sources hold."""
    packed = (_store_table(tables), *tables.packed)
    result, elements = _core.coverage(Kind.FINGERPRINT, (16, 16, 1), packed)
    _check(result, tables)
    return dict(zip(tables.tensors, memoryview(elements).cast("q"), strict=True))


class _Host:
    """What the core calls back during one run."""

    def __init__(self, job: Job, finished: Callable[[int], None] | None) -> None:
        self.job = job
        self.finished = finished
        self.writers: dict[int, Writer] = {}  # open ones
        self.was_read = bytearray(len(job.tables.stores))  # the core marks the files that it reads by itself

    def read(self, store: int, offset: int, buffer: memoryview) -> None:
        self.was_read[store] = True
        cast(Reader, self.job.stores[store]).read_into(offset, buffer)

    def write(self, file: int, last: int, data: memoryview) -> None:
        if file not in self.writers:
            self.writers[file] = cast("Callable[[], Writer]", self.job.files[file][0])()
        self.writers[file].write(data)
        if last:
            self.writers.pop(file).close()

    def poll(self, done: int, finished: bytes) -> None:
        if self.finished:
            for file in memoryview(finished).cast("q"):
                self.finished(file)
        if self.job.limits.progress:
            self.job.limits.progress(done, self.job.size)

    def abort(self) -> None:
        for writer in self.writers.values():
            with suppress(Exception):  # what stopped the run is the error to report
                writer.abort()


class Job:
    """A checked plan. It holds no address, so it can be run again after memory has moved."""

    def __init__(self, kind: Kind, tables: Tables, limits: Limits, files: Sequence[OutputFile] = ()) -> None:
        self.kind, self.tables, self.limits, self.files = kind, tables, limits, files
        self.stores = _as_stored(tables)
        self._budget = budget = divide(
            limits,
            tile=WRITE_TILE if kind == Kind.WRITE else TILE,
            request=max((_request_size(store) for store in tables.stores), default=0),
            buffers={Kind.FILL: 0, Kind.WRITE: 1}.get(kind, 2),
            files=len(files) + sum(isinstance(store, File) for store in self.stores),
            writers=any(callable(where) for where, _ in files),
        )
        packed = (_store_table(tables), *tables.packed)
        sizes = (budget.tile, budget.large_tile, budget.open_files)
        result, self._plan, self.size = _core.make_plan(kind, sizes, packed)
        _check(result, tables)
        self._findings = bytearray()

    def findings(self) -> list[Finding]:
        """Those whose value is not zero: of the last run, or so far in this one."""
        rows = memoryview(self._findings).cast("Q")
        found = compress(self.tables.tensors.items(), rows[::4])
        return [Finding(name, *rows[4 * i : 4 * i + 4]) for name, i in found]

    def measure(self, tolerance: Tolerance | None = None) -> tuple[Result, dict[str, Measures]]:
        """Runs a comparison, or a fingerprint's job, for the numbers about its floating-point tensors."""
        rows = bytearray(_MEASURES.size * len(self.tables.tensors))
        result = self.run(measures=rows, tolerance=tolerance)
        return result, dict(
            zip(self.tables.tensors, map(Measures._make, _MEASURES.iter_unpack(rows)), strict=True)
        )

    def run(
        self,
        *,
        flush: bool = False,
        finished: Callable[[int], None] | None = None,
        measures: bytearray | None = None,
        tolerance: Tolerance | None = None,
    ) -> Result:
        host, budget = _Host(self, finished), self._budget
        self._findings = bytearray(32 * len(self.tables.tensors))
        checked = bytearray(len(self.tables.checksums))
        try:
            result, read, written = _core.run_plan(
                self._plan,
                tuple(map(_place, self.stores)),
                tuple(None if callable(where) else os.fsencode(where) for where, _ in self.files),
                tuple(bytes(frame.data) for _, frame in self.files),
                host,
                (budget.threads, budget.window, budget.open_reads),
                flush,
                # Ranks that load a model at once share what they read, so a fill leaves it cached.
                self.kind != Kind.FILL and outgrows_cache(self.size),
                self._findings,
                checked,
                host.was_read,
                measures,
                tolerance,
            )
        finally:
            host.abort()
        if result[0] in (_Code.DONE, _Code.BAD_CHECKSUM):
            require_unchanged(list(compress(self.stores, host.was_read)))
        _check(result, self.tables, self.files)
        members = [
            (self.tables.stores[store].name, checksum)
            for store, checksum, _ in compress(self.tables.checksums, checked)
        ]
        return Result(read, written, self.findings(), members)
