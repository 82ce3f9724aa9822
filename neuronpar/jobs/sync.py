"""Tensors in some processes to tensors in others."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from neuronpar.checkpoint.reports import Report, Verification
from neuronpar.errors import SyncError, overflow_warning, warn
from neuronpar.formats import jsonfile
from neuronpar.layouts import Layout
from neuronpar.live import aliasing, own_model, survey
from neuronpar.live.adapter import Adapter
from neuronpar.live.bind import Binding
from neuronpar.live.bind_adapter import AdapterBinding, described, require_alike
from neuronpar.live.catalog import Catalog, Holding
from neuronpar.live.delivery import Delivery
from neuronpar.live.less_one import StandIns
from neuronpar.live.meta_device import materialize
from neuronpar.live.pull import Offer
from neuronpar.live.push import Traffic
from neuronpar.live.state_dict import State, is_module, meaning, model_of, own_position, require_same_meaning
from neuronpar.live.stream import Stream
from neuronpar.live.tensor import Part
from neuronpar.models import Model, Spelling
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Shape
from neuronpar.plan.budget import make_limits
from neuronpar.ranks.address import Rendezvous
from neuronpar.ranks.gloo import TIMEOUT, join
from neuronpar.ranks.team import Team
from neuronpar.units import parse_size

T = TypeVar("T")
_Side = tuple[State, Any, Any]  # with its layout and rank
_SMALLEST_BUCKET = 16  # bytes: the widest element


@dataclass(frozen=True, kw_only=True)
class Synced(Report):
    """What one call of a `Sync` did on one rank.

    Fields:
        bytes_sent, bytes_received: The bytes that went to other ranks and came from them. What a rank copies
            to itself is not counted.
        seconds: How long the call took.
    """

    bytes_sent: int
    bytes_received: int
    seconds: float


class _End:
    """This rank's source or target. Plans refer to `parts`, which are pointed at the tensors for each call."""

    def __init__(
        self,
        side: _Side,
        model: Model,
        ignore: Collection[str],
        kind: Callable[..., Binding],
        *,
        written: bool,
    ) -> None:
        self.state, self._place = side[0], side[1:]
        self.binding = (
            None if self.state is None else kind(model, *self._place, written=written, ignore=ignore)
        )
        self.parts: list[Part] = []
        self.stand_ins: StandIns | None = None

    @property
    def side(self) -> _Side:
        return self.state, *self._place

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.binding.model.shapes if self.binding else {}

    def find(self) -> bool:
        """Looks the tensors up again. Returns whether they need a new plan."""
        if self.binding is None:
            return False
        binding = self.binding.bind(self.state)
        self.stand_ins = StandIns(binding.parts, binding.model, binding.layout)
        found, binding.parts = self.stand_ins.parts, []
        if [part.geometry for part in found] != [part.geometry for part in self.parts]:
            self.parts = found
            return True
        for part, other in zip(self.parts, found, strict=True):
            part.attach(other)
        return False

    def fetch(self) -> None:
        if self.binding:
            self.binding.fetch()

    def release(self) -> None:
        self.stand_ins = None
        if self.binding:
            self.binding.release()
        for part in self.parts:
            part.attach(None)


class _Greeting(NamedTuple):
    meaning: dict[str, object] | None
    head_is_apart: bool
    sends: bool
    streams: bool
    sends_adapter: bool
    takes_adapter: bool | None  # None with no target


class Sync:
    """Copies weights from the ranks that have a `source` to those that have a `target`, each time it is called.

    Every rank of `group` builds the Sync and makes every call. A rank may have a source, a target, both or
    neither. From a PEFT model, a target that has an adapter gets only the adapter, and any other gets the
    merged weights. As a context manager, it is closed on leaving.

    Arguments:
        source: `(module_or_dict, layout, rank)` as in `load_into`, or just the first for a whole Hugging Face
            model or DTensors.
        target: The same, or a function such as an inference engine's `load_weights`. A function is given an
            iterator of Hugging Face names with whole tensors, which arrive as it advances.
        delta: Senders keep a copy of what they sent, and send only the elements that have changed since.
        bucket_size: The size of the largest message, in bytes or as text.
        address: "host:port", if the sources are one job's and the targets another's. Rank 0 of the job with
            the sources listens there.
        secret: What the other job must know to be admitted at `address`. By default it is the variable
            NEURONPAR_SYNC_SECRET.
        config, group, timeout, threads: As in `save_shard`.
        device, ignore: As in `load_into`.

    >>> model, place = "examples/tiny-llama", (npar.Megatron(), npar.Rank())
    >>> trainer, generator = npar.load_shard(model, *place), npar.load_shard(model)
    >>> trainer["decoder.final_layernorm.weight"][:] = 2
    >>> with npar.Sync(source=(trainer, *place), target=generator, config=model) as sync:
    ...     report = sync()
    >>> float(generator["model.norm.weight"][0])
    2.0
    """

    def __init__(
        self,
        source: Any = None,
        target: Any = None,
        config: ConfigLike | None = None,
        *,
        delta: bool = False,
        bucket_size: int | str = "8MiB",
        group: Any = None,
        timeout: float = TIMEOUT,
        device: Any = None,
        ignore: Collection[str] = (),
        threads: int | None = None,
        address: str | None = None,
        secret: str | None = None,
    ) -> None:
        self._complete = False
        self._delta, self._device, self._ignore = delta, device, ignore
        self._consumer = (
            target if callable(target) and not (is_module(target) or isinstance(target, Mapping)) else None
        )
        self._stream: Stream | None = None
        self._delivery: Delivery | None = None
        self._in_place: set[Part] = set()

        def prepare() -> None:
            if self._consumer and delta:
                raise ValueError("a function keeps no weights for a delta to change; leave delta out")
            self._limits = make_limits(threads)
            self._bucket = max(parse_size(bucket_size), _SMALLEST_BUCKET)
            sides = _unpacked(source), _unpacked(None if self._consumer else target)
            self._model = model_of(config, sides[0][0], sides[1][0])
            self._make_ends(*sides, Binding)

        self._other_job = (
            None if address is None else Rendezvous(address, secret, source is not None, group, timeout)
        )
        self._team = self._other_job.job if self._other_job else join(group, timeout)
        try:
            self._team.run(prepare)
            self._begin(self._other_job.meet() if self._other_job else self._team)
        except BaseException:
            self.close()
            raise

    @property
    def complete(self) -> bool:
        """False until a call has delivered every weight, and again once one has broken off."""
        return self._complete

    def __call__(self, source: State = None, target: State = None) -> Synced:
        """Takes the tensors afresh from the modules or dicts, which those given here replace.

        Whatever does not fit raises on all ranks before any write. If a transfer fails, every rank raises,
        `complete` is false, and the Sync is closed. With an address it stays open, and the next call waits
        for the other job to come again.
        """
        started = time.perf_counter()

        def call() -> Traffic:
            self._get_ready(source, target)
            return self._transfer()

        traffic = self._in_touch(call)
        warnings = overflow_warning(traffic.overflowed)
        warn(warnings)
        return Synced(
            bytes_sent=traffic.sent,
            bytes_received=traffic.received,
            seconds=time.perf_counter() - started,
            warnings=warnings,
        )

    def verify(self) -> Verification:
        """Collective: compares the targets with the sources by fingerprint, and the replicas within each."""
        started = time.perf_counter()

        def side(label: str, end: _End, cast: dict[str, str]) -> survey.Side:
            twins = end.binding.twins if end.binding else {}
            shapes, held = survey.with_twins(
                end.shapes, [part.held() for part in end.parts], twins, self._catalog.sent
            )
            skipped = end.binding.skipped if end.binding else ()
            return survey.survey(self._team, label, shapes, held, self._limits, cast, skipped)

        def compare() -> Verification:
            self._get_ready()
            target = side("the target", self._target, {})
            if not target.shapes:
                raise SyncError("the only targets are functions, which keep nothing to compare")
            source = side("the source", self._source, target.dtypes)
            skipped = target.skipped | (self._catalog.spare - target.shapes.keys())
            return survey.compare(target._replace(skipped=skipped), source, started)

        return self._in_touch(compare)

    def close(self) -> None:
        """Frees the connections, the buckets and the copy that `delta` keeps."""
        self._team.close()
        self._delivery = None
        if self._other_job:
            self._other_job.close()
            self._other_job = None

    def __enter__(self) -> Sync:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _begin(self, team: Team) -> None:
        """What ranks do when they have met."""
        self._team, self._delivery = team, None
        try:
            everyone = team.collect(self._greeting)
            meanings = [one.meaning for one in everyone if one.meaning]
            for other in meanings[1:]:
                require_same_meaning(meanings[0], other)
            from_peft, taking = (
                any(one.sends_adapter for one in everyone),
                {one.takes_adapter for one in everyone},
            )
            if from_peft and {True, False} <= taking:
                raise SyncError(
                    "some targets have an adapter and others have none; give each kind a Sync of its own"
                )
            self._adapters = from_peft and True in taking
            self._merging = from_peft and not self._adapters
            if not self._adapters and any(one.head_is_apart for one in everyone):
                self._model = own_model.untied(
                    self._model
                )  # the embedding cannot serve any target as its head
            # An engine's loader knows the names that tensors have on disk.
            as_saved = all(one.streams for one in everyone if one.takes_adapter is not None)
            kind = AdapterBinding if self._adapters else partial(Binding, saving=as_saved)
            team.run(lambda: self._make_ends(self._source.side, self._target.side, kind))
            if any(one.streams for one in everyone) and any(one.sends for one in everyone):
                self._open_stream([one.sends for one in everyone].index(True))
            self._get_ready()
        finally:
            self._release()

    def _greeting(self) -> _Greeting:
        model, binding = self._model, self._source.binding
        source, target = self._source.state, self._target.state
        return _Greeting(
            meaning(model) if model.has_table else None,
            bool(binding and own_model.head_is_apart(model, source, binding.layout.by_name)),
            bool(binding),
            bool(self._consumer),
            bool(Adapter.of(source)),
            None if target is None and not self._consumer else bool(Adapter.of(target)),
        )

    def _make_ends(self, source: _Side, target: _Side, kind: Callable[..., Binding]) -> None:
        self._source = _End(source, self._model, self._ignore, kind, written=False)
        self._target = _End(target, self._model, self._ignore, kind, written=True)

    def _open_stream(self, sender: int) -> None:
        """A function gets the tensors of the model as the first sender knows it."""

        def describe() -> tuple[bytes, bool, Spelling] | None:
            if self._team.rank != sender or not self._source.binding:
                return None
            model = self._source.binding.bind(self._source.state).model
            return jsonfile.dumps(model.config), model.has_table, model.spelling._replace(fused_experts=False)

        told = self._team.collect(describe)[sender]
        if self._consumer and told:
            model = Model(json.loads(told[0]), table=told[1]).having(spelling=told[2])
            self._stream = Stream(self._consumer, model)

    def _in_touch(self, step: Callable[[], T]) -> T:
        """Runs a step. If the other job was lost, before or during it, one that has taken its place will do."""
        other_job = self._other_job
        if other_job is None:
            return self._releasing(step)
        team = other_job.meet() if self._team.lost else None
        while True:
            outcome: T | Exception
            try:
                if team:
                    self._begin(team)
                outcome = self._releasing(step)
            except Exception as error:
                outcome = error
            # This job's ranks may have noticed the loss at different steps, or not at all.
            if not any(other_job.job.gather(self._team.lost)):
                break
            self._give_up()
            if not (team := other_job.meet_if_waiting()):
                break
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _releasing(self, step: Callable[[], T]) -> T:
        try:
            return step()
        finally:
            self._release()

    def _release(self) -> None:
        self._source.release()
        self._target.release()

    def _give_up(self) -> None:
        self._team.abort()
        self._team.lost, self._delivery = True, None

    def _get_ready(self, source: State = None, target: State = None) -> None:
        def find() -> bool:
            planned, self._delivery = self._delivery, None
            changed = False
            for end, state, name in ((self._source, source, "source"), (self._target, target, "target")):
                if state is not None:
                    if end.binding is None:
                        raise ValueError(f"this rank had no {name} when the Sync was built")
                    end.state = state
                changed |= end.find()
            if (binding := self._target.binding) and binding.has_meta:
                warn(materialize(self._target.state, binding, self._device))
                changed |= self._target.find()
            before, self._in_place = self._in_place, self._on_both_sides()
            self._delivery = None if changed or before != self._in_place else planned
            return self._delivery is not None

        try:
            planned = all(self._team.collect(find))
            if self._merging:  # its factors may have to be gathered, which no rank begins unless all will
                self._team.run(self._source.fetch)
            if not planned:
                self._delivery = None
                self._delivery = self._plan()
        except SyncError as error:
            raise SyncError(f"{error}. No weight was written") from error.__cause__

    def _on_both_sides(self) -> set[Part]:
        """The targets that are also sources. Raises unless they are the same part of the model in both."""
        targets, found = set(self._target.parts), set()
        for pair in aliasing.overlaps([*self._source.parts, *targets] if self._source.parts else ()):
            source, target = sorted(pair, key=lambda part: part in targets)
            if target not in targets or source in targets:
                continue
            if (aliasing.identity(source), *source.pieces) != (aliasing.identity(target), *target.pieces):
                raise SyncError(f"the target's {target.name} overlaps the source's {source.name} in memory")
            found.add(target)
        return found

    def _plan(self) -> Delivery:
        team, source, target = self._team, self._source.binding, self._target.binding
        bindings = [binding for binding in (source, target) if binding]
        if isinstance(source, AdapterBinding):
            source.warn_of_left_out()
        if self._adapters:
            require_alike(team.gather([described(source), described(target)]))
        spare = {name for binding in bindings for name in (*binding.twins, *binding.skipped, *binding.placed)}
        offers = list(map(Offer.of, self._source.parts))
        holding = Holding(offers, source.model if source else None, target.model.shapes if target else None)
        cards = team.gather(holding.card(bool(self._consumer), spare, self._delta))
        self._catalog = Catalog(holding, cards, team.gather(holding.texts(cards, team.rank)))
        return Delivery(
            team,
            self._catalog,
            holding,
            self._source.parts,
            self._stream or self._target.parts,
            in_place=self._in_place,
            bucket=self._bucket,
            delta=self._delta,
            limits=self._limits,
        )

    def _transfer(self) -> Traffic:
        assert self._delivery
        self._complete = False
        try:
            traffic = self._delivery.run()
            if self._target.stand_ins:
                self._target.stand_ins.write_back(self._limits)
            self._team.gather(None)
        except BaseException as error:
            self._give_up()
            if not isinstance(error, Exception):
                raise
            state = "This rank's" if self._target.parts or self._consumer else "The receivers'"
            again = "call the Sync again" if self._other_job else "build a new Sync and call it"
            raise SyncError(
                f"the sync broke off: {error}. {state} weights are incomplete, and may be a mixture of two "
                f"steps; {again} before using them"
            ) from error
        self._complete = True
        return traffic


def _unpacked(side: Any) -> _Side:
    if isinstance(side, tuple) and len(side) in (2, 3) and isinstance(side[1], (Layout, str)):
        return side[0], side[1], side[2] if side[2:] else None
    return side, *own_position(side, None, None)
