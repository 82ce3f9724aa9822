"""Two jobs that share no process group meet at an address, where the one that has the weights listens.

The guest keeps saying hello with a new random word. The host answers with one of its own, the guest confirms that,
and the host admits it. Each step is signed with the secret, so what a stranger says, or was said earlier, is void.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from neuronpar.errors import SyncError, plain, warn
from neuronpar.ranks.gloo import TIMEOUT, Connected, Meeting, in_process_group, require_timeout
from neuronpar.ranks.team import Team

SECRET = "NEURONPAR_SYNC_SECRET"
_ADDRESS = re.compile(r"(?:\[(?P<six>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})", re.ASCII)
_SIGNED = re.compile(rb"([0-9a-f]{32}) ([1-9][0-9]{0,6}) ([0-9a-f]{64})")
_HELLO = "hello"
_PAUSE = 0.02  # seconds between looks at the store
_PROMPTLY = 3.0  # seconds in which a guest that is waiting answers


class _Terms(NamedTuple):
    name: str  # the host's word and the guest's
    hosts: int
    guests: int


class _Listener:
    """A store on a socket that is bound here, since torch's own would take every address of the machine."""

    def __init__(self, host: str, port: int) -> None:
        import torch.distributed as dist

        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family).detach()
        self.store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listening
        )


# A Sync that is built in the place of a broken one takes over its socket.
_LISTENERS: WeakValueDictionary[tuple[str, int], _Listener] = WeakValueDictionary()


class Rendezvous:
    """One job's side. All of its ranks, which are `job`, make the same calls."""

    def __init__(
        self, address: str, secret: str | None, hosting: bool, group: Any, timeout: float = TIMEOUT
    ) -> None:
        require_timeout(timeout)
        self._address, self._timeout = plain(str(address)), timeout
        self._host, self._port = _resolved(address)
        self._secret = os.fsencode(os.environ.get(SECRET, "") if secret is None else secret)
        if not (self._secret or ipaddress.ip_address(self._host).is_loopback):
            warn([f"any job that reaches {self._address} can join this sync; set {SECRET} in both jobs"])
        self._own = _own_address(self._host, self._port)
        grouped = group is not None or in_process_group()
        self.job = Connected(group, timeout, self._own) if grouped else Team()
        self._listener: _Listener | None = None
        self.hosting = any(self.job.gather(hosting))
        if self.hosting:
            self.job.lead(self._listen)

    def meet(self) -> Connected:
        """The team of both jobs, with the host's ranks first."""
        return self._joined(
            self.job.lead(lambda: self._admit(self._timeout) if self.hosting else self._knock())
        )

    def meet_if_waiting(self) -> Connected | None:
        """On the host's side, for a guest that is there already."""
        if not self.hosting:
            return None

        def admit() -> _Terms | None:
            assert self._listener
            with suppress(SyncError):
                return self._admit(_PROMPTLY) if self._listener.store.check([_HELLO]) else None
            return None

        terms = self.job.lead(admit)
        return self._joined(terms) if terms else None

    def close(self) -> None:
        self.job.close()
        self._listener = None

    def _listen(self) -> None:
        place = self._host, self._port
        try:
            self._listener = _LISTENERS[place] = _LISTENERS.get(place) or _Listener(*place)
        except OSError as error:
            raise SyncError(
                f"cannot listen at {self._address}: {os.strerror(error.errno or 0)}. It must be a free port on the "
                "machine of rank 0 of the job that has the source, and only one of the two jobs may have a source"
            ) from None

    def _admit(self, patience: float) -> _Terms:
        assert self._listener
        store, word = self._listener.store, os.urandom(16).hex()
        guests: dict[str, int] = {}
        for _ in self._until(patience, "no job came to"):
            said = _SIGNED.fullmatch(store.get(_HELLO)) if store.check([_HELLO]) else None
            if said and (guest := said[1].decode()) not in guests:
                if hmac.compare_digest(said[0], self._signed("hello", guest, int(said[2]))):
                    guests[guest] = int(said[2])
                    store.set(f"answer/{guest}", self._signed(f"answer {guest}", word, self.job.size))
                else:
                    store.set(f"answer/{guest}", "refused")
            for guest, size in guests.items():
                if store.check([key := f"confirmed/{word}{guest}"]) and self._is_signed(store.get(key), key):
                    store.delete_key(_HELLO)
                    store.set(key := f"admitted/{word}{guest}", self._signature(key))
                    return _Terms(word + guest, self.job.size, size)
        raise AssertionError

    def _knock(self) -> _Terms:
        """On a thread, since torch's store waits for ever on a port that accepts and then says nothing."""
        outcome: Future[_Terms] = Future()
        abandoned = threading.Event()

        def run() -> None:
            try:
                outcome.set_result(self._keep_asking(abandoned))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            wait([outcome], min(self._timeout + _PROMPTLY, threading.TIMEOUT_MAX))
        finally:
            abandoned.set()
        if not outcome.done():
            raise SyncError(
                f"what listens at {self._address} did not answer within {self._timeout:g} s. It is another "
                "program, or a job that has stopped"
            )
        return outcome.result()

    def _keep_asking(self, abandoned: threading.Event) -> _Terms:
        word, store = os.urandom(16).hex(), None
        for _ in self._until(self._timeout, "no job with a source admitted this one at"):
            try:
                store = store or self._store()
                if abandoned.is_set():
                    break
                if terms := self._ask(store, word):
                    return terms
            except (OSError, RuntimeError):  # nobody listens yet, or the host has ended
                store = None
        raise SyncError("the meeting was given up")

    def _ask(self, store: Any, word: str) -> _Terms | None:
        answer = store.get(f"answer/{word}") if store.check([f"answer/{word}"]) else b""
        if answer == b"refused":
            raise SyncError(f"the job at {self._address} has another secret; give both the same, as {SECRET}")
        said = _SIGNED.fullmatch(answer)
        if said and hmac.compare_digest(
            answer, self._signed(f"answer {word}", said[1].decode(), int(said[2]))
        ):
            name = said[1].decode() + word
            if store.check([key := f"admitted/{name}"]) and self._is_signed(store.get(key), key):
                store.delete_key(_HELLO)
                return _Terms(name, int(said[2]), self.job.size)
            store.set(key := f"confirmed/{name}", self._signature(key))
        store.set(_HELLO, self._signed("hello", word, self.job.size))
        return None

    def _joined(self, terms: _Terms) -> Connected:
        import torch.distributed as dist

        try:
            store = dist.PrefixStore(terms.name, self._store())
        except (OSError, RuntimeError) as error:
            raise SyncError(f"rank {self.job.rank} of this job cannot reach {self._address}") from error
        rank = self.job.rank + (0 if self.hosting else terms.hosts)
        meeting = Meeting(store, rank, terms.hosts + terms.guests, self._signature(terms.name))
        return Connected(meeting, self._timeout, self._own)

    def _store(self) -> Any:
        import torch.distributed as dist

        # torch would log every attempt that finds nobody there.
        socket.create_connection((self._host, self._port), _PROMPTLY).close()
        return dist.TCPStore(self._host, self._port, timeout=timedelta(seconds=min(self._timeout, 60)))

    def _until(self, seconds: float, failure: str) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            yield
            time.sleep(_PAUSE)
        raise SyncError(f"{failure} {self._address} within {seconds:g} s")

    def _signature(self, text: str) -> bytes:
        return hmac.digest(self._secret, f"neuronpar 1 {text}".encode(), "sha256").hex().encode()

    def _is_signed(self, signature: bytes, text: str) -> bool:
        return hmac.compare_digest(signature, self._signature(text))

    def _signed(self, step: str, word: str, size: int) -> bytes:
        return f"{word} {size} ".encode() + self._signature(f"{step} {word} {size}")


def _resolved(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or not 0 < (port := int(match["port"])) < 1 << 16:
        raise ValueError(
            f"an address is a host and a port, such as '10.0.0.5:29600', not {plain(repr(address))}"
        )
    try:
        found = socket.getaddrinfo(match["six"] or match["host"], port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ValueError(f"the host in the address {address} is not known: {error.strerror}") from None
    host = str(min(found)[4][0])  # IPv4 if there is one, so that both jobs take the same
    if ipaddress.ip_address(host).is_unspecified:
        raise ValueError(
            f"{address} stands for every address of a machine; give the one that both jobs can reach"
        )
    return host, port


def _own_address(host: str, port: int) -> str:
    """That of this machine on the way to the host. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return host if ipaddress.ip_address(host).is_loopback else str(probe.getsockname()[0])
