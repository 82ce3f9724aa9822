"""An index of pieces, and the jobs that read from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from operator import mul
from typing import NamedTuple

from neuronpar.dtypes import FLOAT8_E8M0, UINT8
from neuronpar.errors import CheckpointError, plain
from neuronpar.plan.budget import DEFAULT_LIMITS, Limits
from neuronpar.plan.engine import Job, Kind, Measures, Member, OutputFile, Result, Tolerance, coverage
from neuronpar.plan.piece import Piece, Shape, whole
from neuronpar.plan.stores import Held, Memory, View, held_whole, require_readable, row_major
from neuronpar.plan.tables import Tables

MOST_ELEMENTS = 1 << 44  # a stride of zero lets a small file claim any number


class Difference(NamedTuple):
    """Where two copies of a logical tensor disagree."""

    name: str
    index: Shape  # type: ignore[assignment]  # of the first differing element
    count: int  # type: ignore[assignment]  # differing elements, over all the copies compared
    ours: str  # the stored tensors that differ at `index`
    theirs: str


class Outcome(NamedTuple):
    bytes_read: int
    bytes_written: int
    overflowed: list[str]  # tensors in which a narrowing cast made a finite value infinite
    differences: list[Difference]  # between replicas; if there are any, nothing was written


@lru_cache(maxsize=1024)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int, int]:
    """The number of elements, the bytes from the first to the last, and the least stride."""
    return prod(shape), sum(map(mul, shape, strides)) - sum(strides), min(strides, default=0)


def _check_view(name: str, view: View) -> None:
    store, shape, strides = view.store, view.shape, view.strides
    require_readable(name, view)
    if view.scale:
        factors, block = view.scale
        _check_view(name, factors)
        blocks = ((1,) * len(shape) + block)[-len(shape) :]
        needed = tuple(-(-n // max(size, 1)) for n, size in zip(shape, blocks, strict=False))
        floats = view.dtype.castable and (factors.dtype.castable or factors.dtype is FLOAT8_E8M0)
        if not (shape and floats) or min(block) < 1 or factors.shape not in (needed, needed[-2:]):
            raise CheckpointError(
                f"{plain(name)}, {view.dtype} of shape {shape} in blocks of {block}, needs floating-point "
                f"scales of shape {needed}, not {factors.dtype} of shape {factors.shape}"
            )
    elements, span, least_stride = _reach(shape, strides)
    if elements >= MOST_ELEMENTS:
        raise CheckpointError(f"{store.name}: {plain(name)} is too large to be real, with shape {shape}")
    if isinstance(store, Memory) or not elements:
        return
    end = view.offset + span + view.dtype.size
    if view.offset < 0 or least_stride < 0 or end > store.size:
        raise CheckpointError(
            f"{store.name} is truncated or damaged: it has {store.size} bytes, and {plain(name)}, with "
            f"strides {strides}, is said to run from byte {view.offset} to byte {end}"
        )


def index_of(position: int, shape: Shape) -> Shape:
    return tuple(position // pitch % n for pitch, n in zip(row_major(shape, 1), shape, strict=True))


def _differences(tables: Tables, result: Result) -> list[Difference]:
    stored = tables.stored_names
    return [
        Difference(name, index_of(position, tables.shapes[name]), count, stored[ours], stored[theirs])
        for name, count, position, ours, theirs in result.findings
    ]


class Transfer:
    """A planned fill or write. Each run takes the `address` of every Memory afresh."""

    def __init__(self, source: Source, job: Job, check_replicas: bool = False) -> None:
        self._source, self._job, self._check_replicas = source, job, check_replicas

    @property
    def size(self) -> int:
        """The bytes that a run writes."""
        return self._job.size

    def overflowed(self) -> list[str]:
        """As in the outcome, but also during a run, when it covers every file reported as finished."""
        return [found.name for found in self._job.findings()]

    def run(self, *, flush: bool = False, finished: Callable[[int], None] | None = None) -> Outcome:
        """`finished(i)` is called on this thread once file `i` is whole and, with `flush`, on disk.

        That does not vouch for the source, whose checksums may be complete only later.
        """
        job, compared = self._job, Result(0, 0, [], [])
        if self._check_replicas:
            compared = Job(Kind.CHECK_REPLICAS, job.tables, job.limits._replace(progress=None)).run()
        self._source.checked.update(compared.checked)
        if compared.findings:
            return Outcome(compared.bytes_read, 0, [], _differences(job.tables, compared))
        read, written, _, checked = job.run(flush=flush, finished=finished)
        self._source.checked.update(checked)
        return Outcome(compared.bytes_read + read, written, self.overflowed(), [])


class Source:
    """Stored tensors that hold the logical tensors `shapes`, or parts of them.

    Of pieces that overlap, the first in `held` is read and the others are its replicas. Padding, and pieces
    of other tensors, are ignored. A job costs in proportion to the tensors that it touches.
    """

    def __init__(self, shapes: Mapping[str, Shape], held: Iterable[Held]) -> None:
        self.shapes = shapes
        self.held = list(held)
        self.checked: set[Member] = set()  # by any job so far
        found: defaultdict[str, list[tuple[Held, Piece]]] = defaultdict(list)
        for tensor in self.held:
            _check_view(tensor.name, tensor.view)
            for piece in tensor.pieces:
                found[piece.name].append((tensor, piece))
        self._pieces: dict[str, Sequence[tuple[Held, Piece]]] = {name: found.get(name, ()) for name in shapes}

    @classmethod
    def of(cls, views: Mapping[str, View]) -> Source:
        """Whole tensors, by name."""
        return cls({name: view.shape for name, view in views.items()}, map(held_whole, views, views.values()))

    def select(self, names: Iterable[str]) -> Source:
        """The same source, for some of its tensors."""
        selected = Source({}, ())
        selected.shapes = {name: self.shapes[name] for name in names}
        selected.held, selected.checked = self.held, self.checked
        selected._pieces = {name: self._pieces[name] for name in selected.shapes}
        return selected

    def missing(self) -> list[str]:
        """The tensors with an element that no piece holds."""
        cut = [
            name
            for name, pieces in self._pieces.items()
            if not pieces or pieces[0][1].extent != self.shapes[name] or any(pieces[0][1].offset)
        ]
        firsts: dict[object, str] = {}  # every layer and expert is cut alike, so one stands for them all
        like = [
            firsts.setdefault((self.shapes[name], *[piece[1:3] for _, piece in self._pieces[name]]), name)
            for name in cut
        ]
        held = coverage(self._with_sources(Tables(self.shapes), firsts.values()))
        return [
            name
            for name, first in zip(cut, like, strict=True)
            if held.get(first, 0) < prod(self.shapes[name])
        ]

    def prepare_fill(
        self, targets: Iterable[Held], limits: Limits = DEFAULT_LIMITS, check_replicas: bool = False
    ) -> Transfer:
        """Plans and checks `fill`."""
        tables = Tables(self.shapes)
        for target in targets:
            tables.add_target(target)
        job = Job(Kind.FILL, self._with_sources(tables, tables.tensors), limits)
        return Transfer(self, job, check_replicas and any(len(self._pieces[n]) > 1 for n in tables.tensors))

    def fill(
        self, targets: Iterable[Held], limits: Limits = DEFAULT_LIMITS, check_replicas: bool = False
    ) -> Outcome:
        """Copies into views of Memory, of any strides and type, that overlap no source or other target."""
        return self.prepare_fill(targets, limits, check_replicas).run()

    def prepare_write(self, files: Sequence[OutputFile], limits: Limits = DEFAULT_LIMITS) -> Transfer:
        """Plans and checks `write`, touching no file."""
        tables = Tables(self.shapes)
        for _, frame in files:
            tables.add_file(frame)
        return Transfer(self, Job(Kind.WRITE, self._with_sources(tables, tables.tensors), limits, files))

    def write(self, files: Sequence[OutputFile], limits: Limits = DEFAULT_LIMITS, *, flush: bool) -> Outcome:
        """Writes each frame to a new local file, or to the Writer that a callable opens when its turn comes."""
        return self.prepare_write(files, limits).run(flush=flush)

    def compare(self, other: Source, limits: Limits = DEFAULT_LIMITS) -> list[Difference]:
        """Compares the bytes of every element that both hold; if their types differ, once widened."""
        return self.measure(other, limits)[0]

    def measure(
        self, other: Source, limits: Limits = DEFAULT_LIMITS, tolerance: Tolerance | None = None
    ) -> tuple[list[Difference], dict[str, Measures]]:
        """`compare`, and how far apart floating-point tensors are. With a `tolerance`, their close values are equal."""
        names = [name for name in self.shapes if name in other.shapes]
        tables = self._with_sources(Tables(self.shapes), names)
        for name in names:
            if self.shapes[name] != other.shapes[name]:
                raise ValueError(f"{plain(name)} has shapes {self.shapes[name]} and {other.shapes[name]}")
            tables.add_inputs(tables.targets, other._pieces[name])
        result, measures = Job(Kind.COMPARE, tables, limits).measure(tolerance)
        for side in (self, other):
            side.checked.update(result.checked)
        return _differences(tables, result), measures

    def survey(self, limits: Limits = DEFAULT_LIMITS) -> dict[str, tuple[Measures, Shape | None]]:
        """For floating-point tensors, the numbers about their values and the first index that is not finite."""
        job = Job(Kind.FINGERPRINT, self._with_sources(Tables(self.shapes), self.shapes), limits)
        result, measures = job.measure()
        self.checked.update(result.checked)
        firsts = {found.name: index_of(found.position, self.shapes[found.name]) for found in result.findings}
        return {name: (one, firsts.get(name)) for name, one in measures.items()}

    def excess(self) -> dict[str, int]:
        """For each tensor of several pieces, by how many elements they outweigh it: about its replicas' size."""
        return {
            name: max(sum(prod(piece.extent) for _, piece in pieces) - prod(self.shapes[name]), 0)
            for name, pieces in self._pieces.items()
            if len(pieces) > 1
        }

    def check_replicas(self, limits: Limits = DEFAULT_LIMITS) -> list[Difference]:
        """Compares each replica with the piece that is read in its place, unless it is the same bytes."""
        names = [name for name, pieces in self._pieces.items() if len(pieces) > 1]
        tables = self._with_sources(Tables(self.shapes), names)
        for name in names:
            tables.add_whole(name)
        result = Job(Kind.CHECK_REPLICAS, tables, limits).run()
        self.checked.update(result.checked)
        return _differences(tables, result)

    def unchecked(self) -> dict[Member, Held]:
        """The members that no job has read whole, each with a stored tensor in it.

        Those that are mostly something else, such as other ranks' shards, are not worth reading for a CRC.
        """
        members: dict[Member, dict[int, Held]] = {}
        for pairs in self._pieces.values():
            for held, _ in pairs:
                view = held.view
                if view.checksum and (member := (view.store.name, view.checksum)) not in self.checked:
                    members.setdefault(member, {})[id(held)] = held
        return {
            member: next(iter(inside.values()))
            for member, inside in members.items()
            if 2 * sum(prod(h.view.shape) * h.view.dtype.size for h in inside.values()) >= member[1].size
        }

    def fingerprints(self, limits: Limits = DEFAULT_LIMITS) -> dict[str, int]:
        """For every tensor, the share of its fingerprint that this source holds."""
        result = Job(Kind.FINGERPRINT, self._with_sources(Tables(self.shapes), self.shapes), limits).run()
        return dict.fromkeys(self.shapes, 0) | {found.name: found.value for found in result.findings}

    def _with_sources(self, tables: Tables, names: Iterable[str]) -> Tables:
        tables.add_inputs(tables.sources, [pair for name in names for pair in self._pieces[name]])
        return tables


def check_members(members: Mapping[Member, Held], limits: Limits = DEFAULT_LIMITS) -> None:
    """Reads what `Source.unchecked` gave for the sake of its checksums, and raises if one is wrong."""
    held = []
    for index, ((_, checksum), one) in enumerate(members.items()):
        view = View(one.view.store, checksum.offset, UINT8, (checksum.size,), (1,), checksum)
        held.append(Held(one.name, view, whole(str(index), view.shape).pieces))
    if held:
        Source({one.pieces[0].name: one.view.shape for one in held}, held).fingerprints(limits)
