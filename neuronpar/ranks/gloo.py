"""A team of several ranks, over gloo. torch is imported only where there is a process group."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from neuronpar.errors import SyncError
from neuronpar.ranks import wire
from neuronpar.ranks.team import Team

T = TypeVar("T")
TIMEOUT = 1800.0  # seconds that a rank waits for one that is alive but silent
_LONGEST = 10**9  # torch counts nanoseconds in 64 bits
_NEVER_SENT = 1 << 30  # a tag


class Connected(Team):
    """The ranks of a torch.distributed group of any back end, joined by gloo connections of their own.

    Nothing travels on the group itself, so a team works from any thread, and its failure leaves the group
    usable. A rank that dies is noticed at once, and one that hangs after `timeout` seconds.
    """

    def __init__(self, group: Any = None, timeout: float = TIMEOUT) -> None:
        import torch.distributed as dist

        if not 0 < timeout <= _LONGEST:
            raise ValueError(
                f"timeout must be a positive number of seconds up to {_LONGEST:,}, not {timeout}"
            )
        self._timeout = timedelta(seconds=timeout)
        self._gloo: Any = None
        self._loss = ""
        with self._contact("the other ranks, which must all make this call"):
            store = dist.PrefixStore("neuronpar", self._find_store(group))
            own = dist.PrefixStore(self._agree_on_name(store), store)
            # Connecting would wait for as long as the store does, which is the group's timeout.
            own.set(f"joined/{self.rank}", "")
            own.wait([f"joined/{rank}" for rank in range(self.size)], self._timeout)
            self._gloo = dist.ProcessGroupGloo(own, self.rank, self.size, self._timeout)
            self._leave_no_keys(own)

    def _leave_no_keys(self, own: Any) -> None:
        """The store lasts as long as the job, which may meet at every step."""
        import torch

        # Once a rank has heard from each of the others, none will look up its address again.
        greetings = torch.zeros(self.size, device="cpu")
        self._gloo.alltoall_base(torch.empty_like(greetings), greetings, [], []).wait()
        interfaces = range(len(self._gloo.options._devices))
        _forget(own, [f"joined/{self.rank}", *(f"{interface}/{self.rank}" for interface in interfaces)])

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

    def gather(self, value: T) -> list[T]:
        import torch

        data = bytearray(wire.encode(value))
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)], device="cpu"))]
        padded = torch.frombuffer(data.ljust(max(sizes)), dtype=torch.uint8)
        parts = zip(self._all_gather(padded), sizes, strict=True)
        return [wire.decode(part.numpy()[:size].tobytes()) for part, size in parts]

    def send(self, array: Any, peer: int, tag: int = 0) -> Callable[[], None]:
        return self._start("send", array, peer, tag)

    def receive(self, array: Any, peer: int, tag: int = 0) -> Callable[[], None]:
        return self._start("recv", array, peer, tag)

    def exchange(self, messages: Mapping[int, T]) -> dict[int, T]:
        import numpy

        data = {peer: bytearray(wire.encode(one)) for peer, one in messages.items() if peer != self.rank}
        sizes = self.gather({peer: len(one) for peer, one in data.items()})
        arriving = {peer: bytearray(own[self.rank]) for peer, own in enumerate(sizes) if self.rank in own}
        waits = [self.receive(numpy.frombuffer(one, "u1"), peer) for peer, one in arriving.items()]
        waits += [self.send(numpy.frombuffer(one, "u1"), peer) for peer, one in data.items()]
        for wait in waits:
            wait()
        return super().exchange(messages) | {peer: wire.decode(one) for peer, one in arriving.items()}

    def close(self) -> None:
        self._gloo = None

    def abort(self) -> None:
        import torch

        gloo, self._gloo = self._gloo, None
        # gloo has no way to cancel, but it cuts every connection when a wait times out.
        for peer in range(self.size) if gloo else ():
            with suppress(RuntimeError):
                if peer != self.rank:
                    work = gloo.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
                    work.wait(timedelta(milliseconds=1))

    def _start(self, operation: str, array: Any, peer: int, tag: int) -> Callable[[], None]:
        import torch

        with self._contact(f"rank {peer}"):
            work = getattr(self._connections(), operation)([torch.from_numpy(array)], peer, tag)

        def wait() -> None:
            with self._contact(f"rank {peer}"):
                work.wait(self._timeout)

        return wait

    def _all_gather(self, tensor: Any) -> list[Any]:
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        with self._contact("another rank"):
            self._connections().allgather([parts], [tensor]).wait()
        return parts

    def _connections(self) -> Any:
        if self._gloo is None:
            raise SyncError(f"rank {self.rank} has closed its connections to the other ranks{self._loss}")
        return self._gloo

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
