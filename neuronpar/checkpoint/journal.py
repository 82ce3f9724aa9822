"""The record of which output files are finished, from which an interrupted conversion resumes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, OutputError, if_usable
from neuronpar.formats import jsonfile

VERSION = 1
HEAD = "journal.json"
_BATCH = "finished-"
_INTERVAL = 0.25  # seconds


def _boot() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return os.urandom(8).hex()


class Progress(NamedTuple):
    files: set[str]  # that are finished
    overflowed: set[str]  # the tensors in which a cast had overflowed by then


class Journal:
    """A head file that says what is being converted, and batches that list finished files.

    Each batch is a new file, because mounts of object stores cannot append, and so that ranks need no lock.
    """

    def __init__(self, folder: str, flush: bool) -> None:
        self._folder = folder
        self._flush = flush
        self._pending: list[str] = []
        self._written_at = time.monotonic()
        self.overflowed: Callable[[], list[str]] = list  # asked for each batch

    def start(self, identity: Mapping[str, Any]) -> None:
        head = jsonfile.dumps({"format_version": VERSION, **identity})
        storage.write_bytes(storage.join(self._folder, HEAD), head, self._flush)

    def matches(self, identity: Mapping[str, Any]) -> bool:
        """False if nothing was started. Raises OutputError if something else was."""
        path = storage.join(self._folder, HEAD)
        head = None
        with if_usable():
            head = jsonfile.read(path)
        if head is None:
            return False
        again = "run without --resume to start again"
        if head.get("format_version") != VERSION:
            raise OutputError(
                f"{path} has format_version {head.get('format_version')!r}, not {VERSION}; {again}"
            )
        for key, value in identity.items():
            if head.get(key) != value:
                was = "" if key in ("source", "config", "plan") else f" from {head.get(key)!r} to {value!r}"
                raise OutputError(f"cannot resume: the {key} changed{was} since the interrupted run; {again}")
        return True

    def void(self) -> None:
        """Makes sure that nothing is resumed from this run."""
        storage.remove(storage.join(self._folder, HEAD))

    def is_worth_keeping(self) -> bool:
        names = storage.listdir(self._folder)
        return HEAD in names and any(name.startswith(_BATCH) for name in names)

    def read(self) -> Progress:
        def batch(name: str) -> Mapping[str, Any]:
            try:
                return jsonfile.read(storage.join(self._folder, name))
            except CheckpointError:  # cut short by the interruption; its files are written again
                return {}

        progress = Progress(set(), set())
        for one in storage.map_io(batch, [n for n in storage.listdir(self._folder) if n.startswith(_BATCH)]):
            # Files that were never flushed cannot be trusted once the machine has restarted.
            if one.get("boot") in (None, _boot()) and isinstance(one.get("files"), list):
                progress.files.update(map(str, one["files"]))
                progress.overflowed.update(map(str, one.get("overflowed", ())))
        return progress

    def add(self, name: str, urgent: bool = False) -> None:
        """Records a finished file: now if it is `urgent`, else together with its neighbours in time."""
        self._pending.append(name)
        if urgent or time.monotonic() - self._written_at > _INTERVAL:
            self.write()

    def write(self) -> None:
        if self._pending:
            boot = None if self._flush else _boot()
            batch = jsonfile.dumps({"boot": boot, "files": self._pending, "overflowed": self.overflowed()})
            # A batch that is lost only costs work, so it is not flushed.
            storage.write_bytes(storage.join(self._folder, f"{_BATCH}{os.urandom(8).hex()}.json"), batch)
            self._pending = []
        self._written_at = time.monotonic()
