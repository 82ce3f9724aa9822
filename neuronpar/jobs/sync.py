"""Tensors in some processes to tensors in others."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from neuronpar import dtypes
from neuronpar.checkpoint.reports import Report, Verification
from neuronpar.errors import SyncError, listing, overflow_warning, warn
from neuronpar.layouts import Layout
from neuronpar.live import aliasing, own_model, routes, survey
from neuronpar.live.bind import Binding
from neuronpar.live.fill import Filling, HostBuffer
from neuronpar.live.less_one import StandIns
from neuronpar.live.meta_device import materialize
from neuronpar.live.pull import Offer
from neuronpar.live.push import Courier, Leg, Traffic
from neuronpar.live.state_dict import State, meaning, model_of, own_position, require_same_meaning
from neuronpar.live.tensor import Part, source_of
from neuronpar.models import Model
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Move, Piece, Shape
from neuronpar.plan.boxes import split
from neuronpar.plan.budget import make_limits
from neuronpar.ranks import gloo
from neuronpar.ranks.joining import join
from neuronpar.units import parse_size

_SMALLEST_BUCKET = 16  # bytes: the widest element


@dataclass(frozen=True, kw_only=True)
class Synced(Report):
    """One call on one rank. What a rank copies to itself is not counted."""

    bytes_sent: int
    bytes_received: int
    seconds: float


class _End:
    """This rank's source or target. Plans refer to `parts`, which are pointed at the tensors for each call."""

    def __init__(self, side: Any, model: Model, ignore: Collection[str], *, written: bool) -> None:
        self.state, *place = _unpacked(side)
        self.binding = None if self.state is None else Binding(model, *place, written=written, ignore=ignore)
        self.parts: list[Part] = []
        self.stand_ins: StandIns | None = None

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

    def release(self) -> None:
        self.stand_ins = None
        for part in self.parts:
            part.attach(None)


class _Ends(NamedTuple):
    offers: Sequence[Offer]
    sent: dict[str, Shape]
    wanted: dict[str, Shape]
    spare: set[str]  # second names of tensors, and ignored ones, which need not be on both sides
    delta: bool


class Sync:
    """Copies weights from the ranks that have a `source` to those that have a `target`, on every call.

    Each of the two is `(module_or_dict, layout, rank)`, or just the first for a whole Hugging Face model or
    DTensors. A rank may have both, or neither. Every rank of `group` builds the Sync and makes every call.

    With `delta`, senders keep a copy of what they sent, and send only the elements that have changed since.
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
        timeout: float = gloo.TIMEOUT,
        device: Any = None,
        ignore: Collection[str] = (),
        threads: int | None = None,
    ) -> None:
        self._complete = False
        self._delta, self._device = delta, device
        self._buffer = HostBuffer()
        self._planned = False
        self._in_place: set[Part] = set()
        self._spare: set[str] = set()  # a source's second names and ignored tensors that no target wants
        self._sent: set[str] = set()  # the logical tensors of all the sources
        self._courier: Courier | None = None

        def prepare(untie: bool = False) -> tuple[dict[str, object] | None, bool]:
            self._limits = make_limits(threads)
            self._bucket = max(parse_size(bucket_size), _SMALLEST_BUCKET)
            model = model_of(config, _unpacked(source)[0], _unpacked(target)[0])
            model = own_model.untied(model) if untie else model
            self._source = _End(source, model, ignore, written=False)
            self._target = _End(target, model, ignore, written=True)
            whole = self._source.binding is not None and self._source.binding.layout.by_name
            apart = whole and own_model.head_is_apart(model, self._source.state)
            return meaning(model) if model.has_table else None, apart

        self._team = join(group, timeout)
        try:
            prepared = self._team.collect(prepare)
            meanings = [one for one, _ in prepared if one]
            for other in meanings[1:]:
                require_same_meaning(meanings[0], other)
            if any(apart for _, apart in prepared):  # then the embedding cannot serve any target as its head
                self._team.run(lambda: prepare(untie=True))
            self._get_ready()
        except BaseException:
            self.close()
            raise
        self._release()

    @property
    def complete(self) -> bool:
        """False until a call has delivered every weight, and again once one has broken off."""
        return self._complete

    def __call__(self, source: State = None, target: State = None) -> Synced:
        """Takes the tensors afresh from the modules or dicts, which those given here replace.

        Whatever does not fit raises on all ranks before any write. If a transfer fails, every rank raises,
        `complete` is false, and the Sync is closed.
        """
        started = time.perf_counter()
        try:
            self._get_ready(source, target)
            traffic = self._transfer()
        finally:
            self._release()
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
                end.shapes, [part.held() for part in end.parts], twins, self._sent
            )
            skipped = end.binding.skipped if end.binding else ()
            return survey.survey(self._team, label, shapes, held, self._limits, cast, skipped)

        try:
            self._get_ready()
            target = side("the target", self._target, {})
            source = side("the source", self._source, target.dtypes)
            skipped = target.skipped | (self._spare - target.shapes.keys())
            return survey.compare(target._replace(skipped=skipped), source, started)
        finally:
            self._release()

    def close(self) -> None:
        """Frees the connections, the buckets and the copy that `delta` keeps."""
        self._team.close()
        self._courier, self._planned = None, False

    def __enter__(self) -> Sync:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _release(self) -> None:
        self._source.release()
        self._target.release()

    def _get_ready(self, source: State = None, target: State = None) -> None:
        def find() -> bool:
            for end, state, name in ((self._source, source, "source"), (self._target, target, "target")):
                if state is not None:
                    if end.binding is None:
                        raise ValueError(f"this rank had no {name} when the Sync was built")
                    end.state = state
                self._planned &= not end.find()
            if (binding := self._target.binding) and binding.has_meta:
                warn(materialize(self._target.state, binding, self._device))
                self._planned &= not self._target.find()
            before, self._in_place = self._in_place, self._on_both_sides()
            self._planned &= before == self._in_place
            return self._planned

        try:
            if not all(self._team.collect(find)):
                self._planned = False
                self._plan()
                self._planned = True
        except SyncError as error:
            raise SyncError(f"{error}. No weight was written") from error.__cause__

    def _on_both_sides(self) -> set[Part]:
        """The targets that are also sources. Raises unless they are the same part of the model in both."""
        targets, found = set(self._target.parts), set()
        for pair in aliasing.overlaps([*self._source.parts, *targets] if self._source.parts else ()):
            source, target = sorted(pair, key=lambda part: part in targets)
            if target not in targets:
                continue
            if (aliasing.identity(source), *source.pieces) != (aliasing.identity(target), *target.pieces):
                raise SyncError(f"the target's {target.name} overlaps the source's {source.name} in memory")
            found.add(target)
        return found

    def _plan(self) -> None:
        team, sources, targets = self._team, self._source.parts, self._target.parts
        offers = list(map(Offer.of, sources))
        bindings = [end.binding for end in (self._source, self._target) if end.binding]
        spare = {name for binding in bindings for name in (*binding.twins, *binding.skipped, *binding.placed)}
        everyone = team.gather(_Ends(offers, self._source.shapes, self._target.shapes, spare, self._delta))
        self._spare = {name for other in everyone for name in other.spare}.difference(
            *(one.wanted for one in everyone)
        )
        self._sent = {name for other in everyone for name in other.sent}
        shapes = _agreed_shapes(everyone, self._spare)
        senders = [rank for rank, other in enumerate(everyone) if other.offers]
        receivers = [rank for rank, other in enumerate(everyone) if other.wanted]
        # A rank's own copy comes first. Past that, receivers start at different replicas.
        turn = receivers.index(team.rank) % len(senders) if targets else 0
        order = sorted(senders[turn:] + senders[:turn], key=lambda rank: rank != team.rank)

        def choose() -> dict[int, list[routes.Message]]:
            chosen = routes.choose_sources(shapes, {rank: everyone[rank].offers for rank in order}, targets)
            self._local = self._plan_locally(shapes, chosen.pop(team.rank, []))
            return {
                rank: routes.into_messages(wanted, everyone[rank].offers, targets, self._bucket)
                for rank, wanted in chosen.items()
            }

        incoming = team.run(choose)
        outgoing = team.exchange(incoming)
        legs = []
        for sending, by_peer in ((True, outgoing), (False, incoming)):
            for peer, messages in by_peer.items():
                ends = (team.rank, peer) if sending else (peer, team.rank)
                for number, (dtype, wanted) in enumerate(messages):
                    pieces = [
                        (sources[m.source], m.source_piece)
                        if sending
                        else (targets[m.target], m.target_piece)
                        for m in wanted
                    ]
                    packer = routes.Packer(dtypes.parse(dtype), pieces, self._buffer, self._limits)
                    legs.append(Leg(*ends, number, len(messages), packer))
        used = {move.source for messages in outgoing.values() for one in messages for move in one.moves}
        if isinstance(team, gloo.Connected):
            self._courier = Courier(team, legs, [sources[index] for index in sorted(used)], self._delta)

    def _plan_locally(self, shapes: dict[str, Shape], own: Sequence[Move]) -> Filling:
        """What this rank gives itself, and the zeros of its padding."""
        sources, targets = self._source.parts, self._target.parts
        pieces: dict[Part, list[Piece]] = {part: [] for part in targets}
        for move in own:
            pieces[targets[move.target]].append(move.target_piece)
        for part in targets:
            for piece in part.pieces:
                pieces[part] += split(piece, (0,) * len(piece.offset), shapes[piece.name])[1]
        wanted = [(part, own) for part, own in pieces.items() if own and part not in self._in_place]
        return Filling(source_of(shapes, sources), wanted, self._buffer, self._limits)

    def _transfer(self) -> Traffic:
        self._complete = False
        try:
            traffic = Traffic(overflowed=self._local.run().overflowed)
            if self._courier:
                self._courier.run(traffic)
            if self._target.stand_ins:
                self._target.stand_ins.write_back(self._limits)
            self._team.gather(None)
        except BaseException as error:
            self._team.abort()
            self.close()
            if not isinstance(error, Exception):
                raise
            state = "This rank's" if self._target.parts else "The receivers'"
            raise SyncError(
                f"the sync broke off: {error}. {state} weights are incomplete, and may be a mixture of two "
                "steps; build a new Sync and call it before using them"
            ) from error
        self._complete = True
        return traffic


def _unpacked(side: Any) -> tuple[State, Any, Any]:
    if isinstance(side, tuple) and len(side) in (2, 3) and isinstance(side[1], (Layout, str)):
        return side[0], side[1], side[2] if side[2:] else None
    return side, *own_position(side, None, None)


def _agreed_shapes(everyone: Sequence[_Ends], spare: Collection[str]) -> dict[str, Shape]:
    """Raises, alike on all ranks, unless the senders and the receivers have the same logical tensors."""
    if len({other.delta for other in everyone}) > 1:
        raise SyncError("delta is set on some ranks and not on others")
    known: dict[str, tuple[Shape, int]] = {}
    problems = {}
    for rank, other in enumerate(everyone):
        for name, shape in (*other.sent.items(), *other.wanted.items()):
            first, holder = known.setdefault(name, (shape, rank))
            if first != shape:
                problems[name] = f"{name} is {list(first)} on rank {holder} and {list(shape)} on rank {rank}"
    sent = {name for other in everyone for name in other.sent}
    wanted = {name for other in everyone for name in other.wanted}
    if not wanted or not any(other.offers for other in everyone):
        raise SyncError(f"no rank has a {'source' if wanted else 'target'}")
    for name in known:
        if name not in spare and (name not in sent or name not in wanted):
            problems[name] = f"{name} is only in the {'source' if name in sent else 'target'}"
    if problems:
        raise SyncError(f"the source and the target are not the same model: {listing(problems.values(), 50)}")
    return {name: shape for name, (shape, _) in known.items()}
