"""Sending and receiving a sync's messages through a few reused buckets."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from neuronpar import dtypes, ops
from neuronpar.live import delta
from neuronpar.live.routes import Packer
from neuronpar.ops.tensors import empty
from neuronpar.ranks.team import Team

BUCKETS = 4
IN_FLIGHT = 16  # messages. With few, a run of short ones leaves the connection idle between handshakes
_LINE = 64  # bytes in a cache line


class Leg(NamedTuple):
    """One end of message `number` between two ranks."""

    sender: int
    receiver: int
    number: int
    place: float
    packer: Packer


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0
    overflowed: list[str] = field(default_factory=list)
    stale: list[Leg] = field(default_factory=list)  # deltas whose base the receiver did not have


class _Kept(NamedTuple):
    message: Any  # as it was last sent
    last: bool  # whether no later leg of a run needs it as it was


class Courier:
    """All ranks take their messages in one global order, and wait only for their oldest.

    So the first unfinished message has always been started at both ends, and there is no deadlock.
    """

    def __init__(self, team: Team, legs: Iterable[Leg], deltas: bool) -> None:
        self._team = team
        # At each turn every rank has a different partner.
        self._legs = sorted(
            legs, key=lambda leg: (leg.place, (leg.receiver - leg.sender) % team.size, leg.sender, leg.number)
        )
        self._places = [leg.place for leg in self._legs]
        self._deltas, self._has_run = deltas, False
        self._kept = _keep([leg.packer for leg in self._legs if deltas and leg.sender == team.rank])
        size = delta.room(max((leg.packer.size for leg in self._legs), default=0))
        # Their pages cost nothing until they are used. The last has the message that a delta is of or for.
        *self._buckets, self._whole = (empty((size,), dtypes.UINT8) for _ in range(BUCKETS + 1))

    def run(self, traffic: Traffic) -> None:
        """Nothing rests on a kept copy being right: a delta from a wrong one fails its fingerprint."""
        if self._deltas and self._has_run:
            self._pump(self._legs, traffic, as_deltas=True)
            self._pump(self._agree_on(traffic.stale), traffic, as_deltas=False)
        else:
            self._pump(self._legs, traffic, as_deltas=False)
        self._has_run = True

    def run_between(self, start: float, stop: float, traffic: Traffic) -> None:
        """Part of a run, with no deltas."""
        first, last = (bisect_left(self._places, place) for place in (start, stop))
        self._pump(self._legs[first:last], traffic, as_deltas=False)

    def _pump(self, legs: Sequence[Leg], traffic: Traffic, as_deltas: bool) -> None:
        send, receive = (self._send_delta, self._receive_delta) if as_deltas else (self._send, self._receive)
        pending: deque[tuple[Callable[[], None], Any]] = deque()
        free = list(self._buckets)
        for leg in legs:
            packed = as_deltas or leg.packer.needs_bucket
            while len(pending) == IN_FLIGHT or (packed and not free):
                finish, bucket = pending.popleft()
                finish()
                if bucket is not None:
                    free.append(bucket)
            bucket = free.pop() if packed else None
            start = send if leg.sender == self._team.rank else receive
            pending.append((start(leg, bucket, traffic), bucket))
        for finish, _ in pending:
            finish()

    def _send(self, leg: Leg, bucket: Any, traffic: Traffic) -> Callable[[], None]:
        traffic.sent += leg.packer.size
        message = leg.packer.pack(bucket, traffic.overflowed)
        wait = self._team.send(message, leg.receiver)
        if (kept := self._kept.get(leg.packer)) and kept.last:
            ops.copy(kept.message, message)
        return wait

    def _receive(self, leg: Leg, bucket: Any, traffic: Traffic) -> Callable[[], None]:
        wait = self._team.receive(leg.packer.room(bucket), leg.sender)

        def finish() -> None:
            wait()
            leg.packer.unpack(bucket, traffic.overflowed)
            traffic.received += leg.packer.size

        return finish

    def _send_delta(self, leg: Leg, bucket: Any, traffic: Traffic) -> Callable[[], None]:
        packer, kept = leg.packer, self._kept[leg.packer]
        new = packer.pack(self._whole, traffic.overflowed)
        encoded = delta.encode(new, kept.message, packer.dtype.size, bucket, kept.last, packer.limits.threads)
        traffic.sent += len(encoded)
        return self._team.send(encoded, leg.receiver)

    def _receive_delta(self, leg: Leg, bucket: Any, traffic: Traffic) -> Callable[[], None]:
        wait = self._team.receive(bucket, leg.sender)

        def finish() -> None:
            current = leg.packer.pack(self._whole, [])
            wait()
            size, exact = delta.apply(bucket, current, leg.packer.dtype.size, leg.packer.limits.threads)
            traffic.received += size
            if exact:
                leg.packer.unpack(self._whole, traffic.overflowed)
            else:
                traffic.stale.append(leg)

        return finish

    def _agree_on(self, stale: Sequence[Leg]) -> list[Leg]:
        """Tells senders which messages to send again in full, and returns this rank's ends of all those."""
        asked: dict[int, set[int]] = {}
        for leg in stale:
            asked.setdefault(leg.sender, set()).add(leg.number)
        owed: Mapping[int, set[int]] = self._team.exchange(asked)
        return [
            leg
            for leg in self._legs
            if leg.number
            in (owed.get(leg.receiver, ()) if leg.sender == self._team.rank else asked.get(leg.sender, ()))
        ]


def _keep(packers: Sequence[Packer]) -> dict[Packer, _Kept]:
    """Room for the messages, given in the order in which they are sent. Those to replicas share theirs."""
    alike: dict[object, list[Packer]] = {}
    for packer in packers:
        alike.setdefault((packer.dtype, *packer.pieces), []).append(packer)
    starts = [0, *accumulate(-(-group[0].size // _LINE) * _LINE for group in alike.values())]
    memory = empty((starts.pop(),), dtypes.UINT8)
    return {
        packer: _Kept(memory[start : start + packer.size], packer is group[-1])
        for start, group in zip(starts, alike.values(), strict=True)
        for packer in group
    }
