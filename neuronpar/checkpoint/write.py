"""Writing a blueprint's files into a destination, alone or shared out over a team."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from neuronpar import storage
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.destination import Destination
from neuronpar.checkpoint.journal import Journal, Progress
from neuronpar.errors import Inconsistent, NeuronparError, OutputError, listing
from neuronpar.formats import limits
from neuronpar.plan import Limits, Source, check_members
from neuronpar.ranks.team import Team
from neuronpar.units import format_size

T = TypeVar("T")
_WORTH_A_BATCH = 64 << 20  # bytes


class Written(NamedTuple):
    resumed_files: int
    overflowed: list[str]


@dataclass
class Writing:
    """One run of a conversion. Rank 0 looks after the folder, and every rank writes whole files into it."""

    casting: Casting
    blueprint: Blueprint
    destination: Destination
    identity: Mapping[str, Any]  # what an earlier run must have had, to be resumed
    limits: Limits
    team: Team

    def run(self, resume: bool) -> Written:
        """Writes and publishes the output. After a failure, finished files stay hidden for a later resume."""
        team = self.team
        with ExitStack() as cleanup:
            earlier = team.lead(lambda: self._begin(cleanup, resume))
            self.destination.attach()
            names = [n for n, frame in self.blueprint.files.items() if frame.slots and n not in earlier.files]
            source = self._source_for(names, earlier.files)
            self._together(lambda: self._compare_replicas(source))
            overflowed = self._together(lambda: self._write(source, names))
            self._check_the_rest(source)
            team.lead(lambda: self._guarded(self._finish))
        return Written(len(earlier.files), sorted(earlier.overflowed.union(*overflowed)))

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self.destination.work, self.destination.flush)

    @cached_property
    def _quiet(self) -> Limits:
        return self.team.watching(self.limits._replace(progress=None))

    def _begin(self, cleanup: ExitStack, resume: bool) -> Progress:
        destination, files = self.destination, self.blueprint.files
        cleanup.enter_context(destination.locked())
        destination.check(self.blueprint.sources(self.casting.weights))
        resuming = resume and self._journal.matches(self.identity)
        cleanup.push(lambda failed, *_: self._clean_up() if failed else None)
        destination.prepare(keep=resuming)
        earlier = Progress(set(), set())
        if resuming:
            listed, overflowed = self._journal.read()
            earlier = Progress(intact(listed, self.blueprint, destination), overflowed)
            storage.map_io(storage.remove, (destination.path(n) for n in files if n not in earlier.files))
        else:
            self._journal.start(self.identity)
        require_space(destination.root, sum(f.size for name, f in files.items() if name not in earlier.files))
        return earlier

    def _clean_up(self) -> None:
        with suppress(NeuronparError):  # the failure that led here is the one to report
            if not self.team.lost and not self._journal.is_worth_keeping():
                self.destination.discard()

    def _guarded(self, step: Callable[[], T]) -> T:
        """Voids the journal before the other ranks hear of the failure, as a launcher may then kill this one."""
        try:
            return step()
        except Inconsistent:
            self._journal.void()
            raise

    def _together(self, step: Callable[[], T]) -> list[T]:
        return self.team.collect(lambda: self._guarded(step))

    def _source_for(self, names: Collection[str], finished: Collection[str]) -> Source:
        """Without the tensors that an earlier run has checked and written all of."""

        def tensors(files: Iterable[str]) -> set[str]:
            slots = (slot for name in files for slot in self.blueprint.files[name].slots)
            return {piece.name for slot in slots for piece in slot.entry.pieces}

        source = self.casting.source()
        if not finished:
            return source
        over = tensors(finished) - tensors(names)
        return source.select(name for name in source.shapes if name not in over)

    def _compare_replicas(self, source: Source) -> None:
        # The source holds every element, so pieces that weigh no more than their tensor do not overlap.
        own = source.select(self.team.share({name: size for name, size in source.excess().items() if size}))
        self.casting.weights.require_agreement(own.check_replicas(self._quiet))

    def _write(self, source: Source, names: Iterable[str]) -> list[str]:
        files, journal = self.blueprint.files, self._journal
        # Files that begin with the same tensor go to one rank where they can, which then reads it once.
        order = {name: index for index, name in enumerate(source.shapes)}
        ordered = sorted(names, key=lambda name: order[files[name].slots[0].entry.pieces[0].name])
        sizes = {name: files[name].size for name in ordered}
        own = self.team.share(sizes)
        outputs = [(storage.sink(self.destination.path(name), sizes[name]), files[name]) for name in own]
        transfer = source.prepare_write(outputs, self.team.watching(self.limits))
        journal.overflowed = transfer.overflowed
        try:
            return transfer.run(
                flush=self.destination.flush,
                finished=lambda i: journal.add(own[i], urgent=sizes[own[i]] >= _WORTH_A_BATCH),
            ).overflowed
        finally:
            with suppress(OutputError):  # which only costs work, and only if there is a resume
                journal.write()

    def _check_the_rest(self, source: Source) -> None:
        """Reads the zip members of which each job wanted only a part, for the sake of their CRCs."""
        own = source.unchecked()
        everywhere = set.intersection(*self.team.collect(lambda: set(own)))
        sizes = {member: member[1].size for member in own if member in everywhere}
        self._together(lambda: check_members({one: own[one] for one in self.team.share(sizes)}, self._quiet))

    def _finish(self) -> None:
        weights = self.casting.weights
        if self.identity["source"] != weights.stamp():
            raise Inconsistent(f"the files in {weights.root} changed while they were read; run again")
        publish(self.blueprint, self.destination, others_wrote=self.team.size > 1)


def require_space(root: str, needed: int) -> None:
    free = storage.free_space(root)
    if free is not None and free < needed:
        raise OutputError(
            f"not enough disk space: the output needs {format_size(needed)}, and {root} has {format_size(free)} free"
        )


def intact(names: Iterable[str], blueprint: Blueprint, destination: Destination) -> set[str]:
    """Those of the named files that are staged at their full size."""

    def whole(name: str) -> bool:
        path = destination.path(name)
        return storage.is_file(path) and storage.open_store(path).size == blueprint.files[name].size

    known = [name for name in names if name in blueprint.files]
    return {name for name, ok in zip(known, storage.map_io(whole, known), strict=True) if ok}


def publish(blueprint: Blueprint, destination: Destination, others_wrote: bool = True) -> None:
    """Adds the files that hold no tensors, and makes the whole the destination's content."""
    large = [name for name, frame in blueprint.files.items() if frame.slots and others_wrote]
    if absent := sorted(set(large) - intact(large, blueprint, destination)):
        raise OutputError(
            f"other ranks wrote {listing(absent, 4)}, but this one cannot see them; {destination.root} must be "
            "on storage that all ranks share"
        )
    _write_the_rest(blueprint, destination)
    destination.publish()


def _write_the_rest(blueprint: Blueprint, destination: Destination) -> None:
    """Side files, metadata, and last of all the markers."""

    def put(name: str) -> None:
        copied = blueprint.copies.get(name)
        data = _side_file(copied) if copied else blueprint.files[name].data
        storage.write_bytes(destination.path(name), data, destination.flush)

    small = [name for name, frame in blueprint.files.items() if not frame.slots]
    storage.map_io(put, [name for name in (*blueprint.copies, *small) if name not in blueprint.markers])
    for name in blueprint.markers:
        if not blueprint.files[name].slots:
            put(name)


def _side_file(path: str) -> bytes:
    """A side file's bytes. JSON becomes plain UTF-8, which is all that transformers reads."""
    data = storage.read_bytes(path, limits.JSON_BYTES)
    if path.endswith(".json") and (encoding := json.detect_encoding(data)) != "utf-8":
        with suppress(UnicodeError):
            return data.decode(encoding).encode()
    return data
