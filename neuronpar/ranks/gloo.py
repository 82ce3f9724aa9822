"""A team of several ranks, over gloo. torch is imported only where there is a process group."""

from __future__ import annotations

import hmac
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from neuronpar.errors import SyncError
from neuronpar.ranks import wire
from neuronpar.ranks.team import Team

T = TypeVar("T")
TIMEOUT = 1800.0  # seconds that a rank waits for one that is alive but silent
_LONGEST = 10**9  # torch counts nanoseconds in 64 bits
_OWN, _NEVER_SENT = 1 << 29, 1 << 30  # tags
_ABORTED = "aborted"


class Meeting(NamedTuple):
    """Where the ranks find one another: a store with no keys yet. They prove to each other that they know `key`."""

    store: Any
    rank: int
    size: int
    key: bytes = b""


class Connected(Team):
    """The ranks of a torch.distributed group of any back end, or of a `Meeting`, joined by connections of their own.

    They form a tree, and any other two are connected only once they `exchange` something. Nothing travels on the
    group itself, so a team works from any thread, and its failure leaves the group usable. A rank that dies is
    noticed at once, and one that hangs after `timeout` seconds. With `host`, it listens on that address alone.
    """

    def __init__(self, group: Any = None, timeout: float = TIMEOUT, host: str | None = None) -> None:
        import torch.distributed as dist

        require_timeout(timeout)
        self._timeout = timedelta(seconds=timeout)
        self._links: dict[int, Any] | None = {}
        self._loss = ""
        self._meeting: Meeting | None = None
        gloo = dist.ProcessGroupGloo
        with self._contact("the other ranks, which must all make this call"):
            self._meeting = group if isinstance(group, Meeting) else self._meet(group)
            self.rank, self.size = self._meeting.rank, self._meeting.size
            self._options = gloo._Options()
            self._options._timeout, self._options._threads = self._timeout, 0  # only collectives use threads
            self._options._devices = (
                [gloo.create_device(hostname=host)]
                if host
                else gloo(dist.HashStore(), 0, 1).options._devices[:1]
            )
            self._parent = self.rank & (self.rank - 1)
            steps = (1 << bit for bit in range(self.size.bit_length()))
            self._children = [
                self.rank + step
                for step in steps
                if self.rank % (2 * step) == 0 and self.rank + step < self.size
            ]
            self._connect([self._parent, *self._children])
            self.gather(None)
        _forget(self._meeting.store, [f"joined/{self.rank}"])  # the store may last for many meetings

    @property
    def peers(self) -> Collection[int]:
        """The ranks that this one is connected with."""
        return self._links or ()

    def _meet(self, group: Any) -> Meeting:
        import torch.distributed as dist

        store = dist.PrefixStore("neuronpar", self._find_store(group))
        own = dist.PrefixStore(self._agree_on_name(store), store)
        own.set(f"joined/{self.rank}", "")
        return Meeting(own, self.rank, self.size)

    def _find_store(self, group: Any) -> Any:
        """Sets `rank` and `size`, and returns the store in which they meet."""
        import torch.distributed as dist

        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                "this process is in no such group; call torch.distributed.init_process_group first, and "
                "pass a group only on its own ranks"
            )
        self.rank, self.size = group.rank(), group.size()
        return dist.distributed_c10d._get_process_group_store(group)

    def _agree_on_name(self, store: Any) -> str:
        """The store may hold any part of an earlier meeting: one that some ranks missed, or from before a restart.

        Each rank leaves a new token, and rank 0 answers whatever tokens it finds until all have heard.
        """
        token = os.urandom(8).hex()
        if self.rank:
            store.set(f"token/{self.rank}", token)
            store.wait([f"answer/{token}"], self._timeout)
            return str(store.get(f"answer/{token}").decode())
        waiting, deadline = list(range(1, self.size)), time.monotonic() + self._timeout.total_seconds()
        used: set[str] = set()
        while waiting := [rank for rank in waiting if not store.check([f"{token}/joined/{rank}"])]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {waiting[0]} never came")
            for rank in waiting:
                if store.check([f"token/{rank}"]):
                    answer = f"answer/{store.get(f'token/{rank}').decode()}"
                    store.set(answer, token)
                    used.update((answer, f"token/{rank}"))
            time.sleep(0.002)
        _forget(store, used)
        return token

    def _connect(self, peers: Iterable[int]) -> None:
        """Each of them makes this call too. In this order all ranks agree, and many pairs connect at once."""
        import numpy
        import torch.distributed as dist

        assert self._meeting
        links, (store, _, _, key) = self._connections(), self._meeting
        for peer in sorted({*peers} - {*links, self.rank}, key=self.rank.__xor__):
            pair, side = (
                dist.PrefixStore(f"{min(peer, self.rank)}-{max(peer, self.rank)}", store),
                self.rank > peer,
            )
            pair.set(f"here/{side}", "")
            self._await(pair, f"here/{not side}")
            links[peer] = dist.ProcessGroupGloo(pair, int(side), 2, self._options)
            ours, theirs = (
                hmac.digest(key, b"%d>%d" % ends, "sha256") for ends in ((self.rank, peer), (peer, self.rank))
            )
            shown = numpy.empty(len(theirs), "u1")
            for wait in self.receive(shown, peer, _OWN), self.send(numpy.array(list(ours), "u1"), peer, _OWN):
                wait()
            if not hmac.compare_digest(shown.tobytes(), theirs):
                raise RuntimeError(f"a stranger answered in the place of rank {peer}")
            _forget(pair, [f"here/{side}", f"0/{side:d}"])

    def _await(self, store: Any, key: str) -> None:
        """A store's own wait would not end when the team does."""
        assert self._meeting
        started = time.monotonic()
        while not store.check([key]):
            waited = time.monotonic() - started
            if waited > self._timeout.total_seconds() or self._meeting.store.check([_ABORTED]):
                raise RuntimeError("the other rank never came")
            time.sleep(min(0.0005 + waited / 8, 0.2))

    def gather(self, value: T) -> list[T]:
        data = b",".join([wire.encode(value), *map(self._hear, self._children)])
        if self.rank:
            self._tell(data, [self._parent])
            data = self._hear(self._parent)
        self._tell(data, self._children[::-1])
        every: list[T] = wire.decode(b"[%b]" % data)
        return every

    def _tell(self, data: bytes, peers: Collection[int]) -> None:
        import numpy

        parts = numpy.array([len(data)], "i8"), numpy.frombuffer(bytearray(data), "u1")
        for wait in [self.send(part, peer, _OWN) for peer in peers for part in parts]:
            wait()

    def _hear(self, peer: int) -> bytes:
        import numpy

        size = numpy.empty(1, "i8")
        self.receive(size, peer, _OWN)()
        data = numpy.empty(size[0], "u1")
        self.receive(data, peer, _OWN)()
        return data.tobytes()

    def send(self, array: Any, peer: int, tag: int = 0) -> Callable[[], None]:
        return self._start("send", array, peer, tag)

    def receive(self, array: Any, peer: int, tag: int = 0) -> Callable[[], None]:
        return self._start("recv", array, peer, tag)

    def exchange(self, messages: Mapping[int, T]) -> dict[int, T]:
        import numpy

        data = {peer: bytearray(wire.encode(one)) for peer, one in messages.items() if peer != self.rank}
        sizes = self.gather({peer: len(one) for peer, one in data.items()})
        arriving = {peer: bytearray(own[self.rank]) for peer, own in enumerate(sizes) if self.rank in own}
        with self._contact("another rank"):
            self._connect([*data, *arriving])
        waits = [self.receive(numpy.frombuffer(one, "u1"), peer) for peer, one in arriving.items()]
        waits += [self.send(numpy.frombuffer(one, "u1"), peer) for peer, one in data.items()]
        for wait in waits:
            wait()
        return super().exchange(messages) | {peer: wire.decode(one) for peer, one in arriving.items()}

    def close(self) -> None:
        self._links = None

    def abort(self) -> None:
        import torch

        links, self._links = self._links, None
        # gloo has no way to cancel, but it cuts the connection when a wait times out.
        for peer, link in list((links or {}).items()):
            with suppress(RuntimeError):
                work = link.recv([torch.empty(1, device="cpu")], int(peer > self.rank), _NEVER_SENT)
                work.wait(timedelta(milliseconds=1))
        with suppress(RuntimeError):  # the store may have gone with its host
            if links is not None and self._meeting:
                self._meeting.store.set(_ABORTED, "")

    def _start(self, operation: str, array: Any, peer: int, tag: int) -> Callable[[], None]:
        import torch

        start = getattr(self._connections()[peer], operation)
        with self._contact(f"rank {peer}"):
            work = start([torch.from_numpy(array)], int(peer > self.rank), tag)

        def wait() -> None:
            with self._contact(f"rank {peer}"):
                work.wait(self._timeout)

        return wait

    def _connections(self) -> dict[int, Any]:
        if self._links is None:
            raise SyncError(f"rank {self.rank} has closed its connections to the other ranks{self._loss}")
        return self._links

    @contextmanager
    def _contact(self, whom: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            loss = (
                f"lost contact with {whom}: a process died, failed, or did not take part within "
                f"{self._timeout.total_seconds():g} s"
            )
            self.lost, self._loss = True, f", since it {loss}"
            self.abort()
            raise SyncError(f"rank {self.rank} of {self.size} {loss}") from error


def _forget(store: Any, keys: Iterable[str]) -> None:
    with suppress(RuntimeError):  # not every kind of store can
        for key in keys:
            store.delete_key(key)


def in_process_group() -> bool:
    """Whether torch.distributed has a default group. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def require_timeout(timeout: float) -> None:
    if not 0 < timeout <= _LONGEST:
        raise ValueError(f"timeout must be a positive number of seconds up to {_LONGEST:,}, not {timeout}")


def join(group: Any = None, timeout: float = TIMEOUT) -> Team:
    """The team of `group`, else of the default group, else of this process alone. All its ranks call this."""
    return Connected(group, timeout) if group is not None or in_process_group() else Team()
