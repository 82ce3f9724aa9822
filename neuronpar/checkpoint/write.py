"""The one way to write a checkpoint: plan its files, deal them out over a team, run, and publish."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from neuronpar import storage
from neuronpar.checkpoint.blueprint import Blueprint, beside, draw
from neuronpar.checkpoint.destination import Destination
from neuronpar.checkpoint.displaced import Displaced, earlier_checkpoint, remarks
from neuronpar.checkpoint.finished import already_written
from neuronpar.checkpoint.identity import identity, stamp
from neuronpar.checkpoint.journal import Journal, Progress
from neuronpar.checkpoint.loadable import loadable
from neuronpar.checkpoint.manifest import MANIFEST
from neuronpar.checkpoint.publish import intact, publish, require_space
from neuronpar.checkpoint.replicas import require_agreement
from neuronpar.errors import Inconsistent, NeuronparError, OutputError, overflow_warning
from neuronpar.layouts import OnDisk
from neuronpar.layouts.contents import Contents
from neuronpar.plan import Limits, Source, check_members
from neuronpar.ranks.team import Team

T = TypeVar("T")
_WORTH_A_BATCH = 64 << 20  # bytes

# For contents whose bytes are in the ranks' memory: gives this rank's files, and within it they can be read.
Dealer = Callable[[Blueprint], AbstractContextManager[list[str]]]


@dataclass(frozen=True, kw_only=True)
class Target:
    """Where and how to write."""

    path: str
    layout: OnDisk
    overwrite: bool = False
    keep_others: bool = False  # only weights of this layout are replaced, and the rest is not in the way
    keep_config: bool = False  # the folder's own config and side files stay
    config_as_given: bool = False  # even if it calls for what the tensors lack
    resume: bool = False
    dry_run: bool = False
    fsync: bool = True
    limits: Limits = field(default_factory=Limits)

    def blueprint(self, contents: Contents) -> Blueprint:
        if self.config_as_given:
            return draw(contents, self.layout)
        contents = loadable(contents)
        drawn = draw(contents, self.layout)
        drawn = replace(
            drawn, notes=[*contents.notes, *drawn.notes], warnings=[*contents.warnings, *drawn.warnings]
        )
        return beside(drawn, contents, self.path) if self.keep_config else drawn

    def destination(self, contents: Contents, blueprint: Blueprint) -> Destination:
        names, adapter = [*blueprint.copies, *blueprint.files], contents.model.is_adapter
        own = partial(self.layout.parts, adapter=adapter)
        earlier = partial(earlier_checkpoint, names=names, adapter=adapter, new=self.layout)
        return Destination(
            self.path,
            names,
            blueprint.markers,
            overwrite=self.overwrite,
            flush=self.fsync,
            parts=own if self.keep_others else earlier,
            keep_others=self.keep_others,
        )


class Written(NamedTuple):
    path: str
    file_count: int
    bytes: int
    own_bytes: int  # that this rank wrote
    resumed_files: int
    replaced: list[str]
    notes: list[str]
    warnings: list[str]  # of the output, and alike on all ranks


def write(contents: Contents, target: Target, team: Team, dealer: Dealer | None = None) -> Written:
    """Every rank of `team` calls this. After a failure, files that were made from files stay hidden for a resume."""

    def plan() -> _Run:
        blueprint = target.blueprint(contents)
        return _Run(contents, target, team, dealer, blueprint, target.destination(contents, blueprint))

    run = team.run(plan)
    blueprint, nbytes = run.blueprint, run.blueprint.nbytes()
    warnings, kept = list(blueprint.warnings), Progress(set(), set())
    if target.dry_run:
        warnings += run.rehearse(nbytes)
    else:
        kept = run.run()
    warnings += overflow_warning(sorted(kept.overflowed), contents.cast_to)
    count = len(blueprint.files) + len(blueprint.copies)
    root = run.destination.root
    notes, stale = remarks(root, run.displaced, contents.model.is_adapter, target.keep_others)
    return Written(
        root,
        count,
        nbytes,
        run.written,
        len(kept.files),
        run.displaced.old,
        [*blueprint.notes, *notes],
        warnings + stale,
    )


@dataclass
class _Run:
    """Rank 0 looks after the folder, and every rank writes whole files into it."""

    contents: Contents
    target: Target
    team: Team
    dealer: Dealer | None
    blueprint: Blueprint
    destination: Destination
    written: int = 0
    displaced: Displaced = field(default_factory=lambda: Displaced([], [], []))

    def rehearse(self, nbytes: int) -> list[str]:
        self.team.run(lambda: self.contents.source)  # which checks that every tensor is there
        self.displaced = Displaced(*self.team.lead(lambda: tuple(self.destination.check(self._sources))))
        self.team.lead(self.destination.require_writable)
        return self.team.lead(lambda: self._space_warning(nbytes))

    def _space_warning(self, nbytes: int) -> list[str]:
        try:
            require_space(self.destination.root, nbytes)
        except OutputError as error:
            return [str(error)]
        return []

    def run(self) -> Progress:
        """Returns the files that an earlier run had finished, and all the tensors that overflowed."""
        team, resume = self.team, False
        if self.contents.files:
            team.require_same({**team.run(lambda: self._identity), "destination": self.target.path})
            # A launcher's restart may have told only some ranks.
            resume = any(team.gather(self.target.resume))
        if resume and (
            done := already_written(self.contents, self.blueprint, self.destination, self._limits, team)
        ):
            return done
        with ExitStack() as cleanup:
            earlier = team.lead(lambda: self._begin(cleanup, resume))
            in_place, *displaced = team.lead(lambda: (self.destination.is_in_place(), *self.displaced))
            self.displaced = Displaced(*displaced)
            team.run(lambda: self.destination.attach(in_place, patient=True) if team.rank else None)
            names = [n for n, frame in self.blueprint.files.items() if frame.slots and n not in earlier.files]
            source = self._source_for(names, earlier.files)
            if self.contents.files:
                self._together(lambda: self._compare_replicas(source))
            overflowed = self._together(lambda: self._write(source, names))
            if self.contents.files:
                self._check_the_rest(source)
            team.lead(lambda: self._guarded(self._finish))
        return Progress(earlier.files, earlier.overflowed.union(*overflowed))

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return identity(self.contents, self.blueprint, self.target.layout)

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self.destination.work, self.destination.flush)

    @property
    def _limits(self) -> Limits:
        return self.target.limits

    @cached_property
    def _quiet(self) -> Limits:
        return self.team.watching(self._limits._replace(progress=None))

    def _sources(self) -> list[str]:
        """The files that must survive. A trainer may save over the folder that it took its side files from."""
        contents = self.contents
        if not contents.files:
            return []
        own = [contents.model.config_name, MANIFEST]
        if isinstance(contents.layout, OnDisk):
            own += contents.layout.parts(contents.root, contents.model.is_adapter)
        described = (storage.join(contents.root, name) for name in own)
        return [*contents.files, *self.blueprint.copies.values(), *described]

    def _begin(self, cleanup: ExitStack, resume: bool) -> Progress:
        destination, files = self.destination, self.blueprint.files
        cleanup.enter_context(destination.locked(wait=not self.contents.files))
        try:
            self.displaced = destination.check(self._sources)
        except OutputError as error:
            if resume and not self.target.overwrite and destination.is_finished():
                raise OutputError(
                    f"nothing to resume, since this job would write other files: {error}"
                ) from None
            raise
        resuming = resume and self._journal.matches(self._identity)
        cleanup.push(lambda failed, *_: self._clean_up() if failed else None)
        destination.prepare(keep=resuming)
        earlier = Progress(set(), set())
        if resuming:
            listed, overflowed = self._journal.read()
            earlier = Progress(intact(listed, self.blueprint, destination), overflowed)
            storage.map_io(storage.remove, [destination.path(n) for n in files if n not in earlier.files])
        elif self.contents.files:
            self._journal.start(self._identity)
        require_space(destination.root, sum(f.size for name, f in files.items() if name not in earlier.files))
        return earlier

    def _clean_up(self) -> None:
        with suppress(NeuronparError):  # the failure that led here is the one to report
            if not self.contents.files or not (self.team.lost or self._journal.is_worth_keeping()):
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

        source = self.contents.source
        if not finished:
            return source
        over = tensors(finished) - tensors(names)
        return source.select(name for name in source.shapes if name not in over)

    def _compare_replicas(self, source: Source) -> None:
        # The source holds every element, so pieces that weigh no more than their tensor do not overlap.
        own = source.select(self.team.share({name: size for name, size in source.excess().items() if size}))
        require_agreement(self.contents, own.check_replicas(self._quiet))

    def _by_size(self, source: Source, names: Sequence[str]) -> list[str]:
        """Files that begin with the same tensor go to one rank where they can, which then reads it once."""
        files, order = self.blueprint.files, {name: index for index, name in enumerate(source.shapes)}
        ordered = sorted(names, key=lambda name: order[files[name].slots[0].entry.pieces[0].name])
        return self.team.share({name: files[name].size for name in ordered})

    def _write(self, source: Source, names: Sequence[str]) -> list[str]:
        files, journal = self.blueprint.files, self._journal
        with self.dealer(self.blueprint) if self.dealer else nullcontext(self._by_size(source, names)) as own:
            sizes = [files[name].size for name in own]
            sinks = map(storage.sink, map(self.destination.path, own), sizes)
            outputs = [(sink, files[name]) for sink, name in zip(sinks, own, strict=True)]
            transfer = source.prepare_write(outputs, self.team.watching(self._limits))
            journal.overflowed = transfer.overflowed

            def record(i: int) -> None:
                journal.add(own[i], urgent=sizes[i] >= _WORTH_A_BATCH)

            try:
                outcome = transfer.run(
                    flush=self.destination.flush, finished=record if self.contents.files else None
                )
            finally:
                with suppress(OutputError):  # which only costs work, and only if there is a resume
                    journal.write()
        self.written = outcome.bytes_written
        return outcome.overflowed

    def _check_the_rest(self, source: Source) -> None:
        """Reads the zip members of which each job wanted only a part, for the sake of their CRCs."""
        own = source.unchecked()
        everywhere = set.intersection(*self.team.collect(lambda: set(own)))
        sizes = {member: member[1].size for member in own if member in everywhere}
        self._together(lambda: check_members({one: own[one] for one in self.team.share(sizes)}, self._quiet))

    def _finish(self) -> None:
        if self.contents.files and self._identity["source"] != stamp(self.contents):
            raise Inconsistent(f"the files in {self.contents.root} changed while they were read; run again")
        publish(self.blueprint, self.destination, others_wrote=self.team.size > 1)
