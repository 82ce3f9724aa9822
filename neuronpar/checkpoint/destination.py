"""A destination folder, from the first check to the moment that its new content counts.

New files are staged in a hidden folder inside it and then moved up, markers last. Where nothing can be
renamed they are written in place. While the folder holds a mixture, a flag file says so and lists what
to undo, so that neuronpar refuses to read the folder and the next run can put it back as it was.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress, groupby

from neuronpar import storage
from neuronpar.checkpoint import journal
from neuronpar.checkpoint.displaced import Displaced, displaced, within
from neuronpar.errors import CheckpointError, OutputError, listing, quoted
from neuronpar.formats import jsonfile, limits

WORK = ".neuronpar-partial"
_FLAG = "unfinished.json"
_LIFTED = "finished"  # cancels the flag where no file can be removed
_NEW, _OLD = "new", "old"
_LOOKUP_CACHE = 65.0  # seconds; NFS may remember for 60 that a name was missing


def _flagged(root: str) -> bool:
    work = storage.join(root, WORK)
    return storage.exists(storage.join(work, _FLAG)) and not storage.exists(storage.join(work, _LIFTED))


def _read_flag(root: str) -> tuple[list[str], list[str]]:
    path = storage.join(root, WORK, _FLAG)
    data = storage.read_bytes(path, limits.JSON_BYTES)
    try:
        flag = jsonfile.loads(data, path)
    except CheckpointError:  # cut short, so nothing was done after it
        return [], []
    return list(map(str, flag.get("old", ()))), list(map(str, flag.get("new", ())))


def has_set_aside(root: str) -> bool:
    """Whether a run that did not finish has begun to move an earlier checkpoint out of its way."""
    return _flagged(root) and bool(_read_flag(root)[0])


def require_finished(path: str) -> None:
    if _flagged(path):
        raise unfinished(path)


def unfinished(path: str) -> CheckpointError:
    work = storage.join(path, WORK)
    if storage.exists(storage.join(work, journal.HEAD)):
        problem = "a conversion that did not finish; run that again, with --resume to keep what it finished"
    else:
        problem = "a save that did not finish; save again, or use an earlier checkpoint"
    if storage.exists(storage.join(work, _OLD)):
        problem += (
            f". What it was replacing is whole, and `neuronpar recover {quoted(path)}` (neuronpar.recover in "
            "Python) puts that back"
        )
    return CheckpointError(f"{path} is the output of {problem}")


class Destination:
    """`names` are the files to come, relative to `root`, and `markers` those to appear last, in order.

    They replace the files of their names and those that `parts` finds in the folder. All else stays, and with
    `keep_others` is not in their way: this is how shards are consolidated next to themselves.

    Only the rank that looks after the folder asks about it. On NFS, others would remember that it was missing.
    """

    def __init__(
        self,
        root: str,
        names: Iterable[str],
        markers: Sequence[str],
        *,
        overwrite: bool,
        flush: bool,
        parts: Callable[[str], Iterable[str]] = lambda root: (),
        keep_others: bool = False,
    ) -> None:
        if re.match(r"[a-z][a-z0-9]+:/(?!/)", root):
            raise OutputError(
                f"{root} looks like a URL that has lost a slash, as in pathlib; give it as a string with ://"
            )
        self.root = root if storage.is_remote(root) else os.path.abspath(root)
        self.work = storage.join(self.root, WORK)
        self.flush = flush
        self._names = [*(name for name in names if name not in markers), *markers]
        self._markers = markers
        self._overwrite, self._parts, self._keep_others = overwrite, parts, keep_others
        self._flag = storage.join(self.work, _FLAG)
        self._created = False
        self.staging = storage.join(self.work, _NEW)

    def check(self, sources: Callable[[], Iterable[str]] = tuple) -> Displaced:
        """Refuses to replace anything without `overwrite`, and the source's own files even with it."""
        if not self._exists():
            return Displaced([], [], [])
        aside, abandoned = _read_flag(self.root) if _flagged(self.root) else ((), ())
        found = self._displaced(abandoned)
        old = list(dict.fromkeys([*aside, *found.old]))
        if old or abandoned:
            self._spare(sources(), {*old, *abandoned})
        # A file system's own folder is all that a freshly mounted disk holds.
        others = [] if self._keep_others else [name for name in found.staying if name != "lost+found"]
        if (in_the_way := sorted({name.partition("/")[0] for name in old + others})) and not self._overwrite:
            raise OutputError(
                f"{self.root} already exists and holds {listing(in_the_way, 4)}; choose another folder, or pass "
                "--overwrite (overwrite=True in Python)"
            )
        return found._replace(old=old)

    def require_writable(self) -> None:
        """For a dry run, which does not find that out by writing."""
        folder = self.root
        while not storage.is_remote(folder) and not os.path.lexists(folder):
            folder = os.path.dirname(folder)
        if not storage.is_remote(folder) and not (
            os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
        ):
            raise OutputError(f"cannot write {self.root}: {folder} is read-only, or is not a folder")

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Creates the folder, and keeps other runs on this machine out of it, or with `wait` in line."""
        if not self._exists():
            storage.makedirs(self.root)
            self._created = True
        if storage.is_remote(self.root):
            yield
            return
        import fcntl

        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise OutputError(f"another run is writing to {self.root}") from None
            except OSError:  # many network file systems cannot lock a folder
                pass
            yield
        finally:
            os.close(descriptor)

    def prepare(self, keep: bool) -> None:
        """Readies `staging`. What an earlier run left is discarded unless `keep`."""
        if self.is_publishing() or (not keep and _flagged(self.root)):
            self._undo()
        if not keep:
            storage.remove(self.work)
        storage.makedirs(self.work)
        earlier = _read_flag(self.root)[1] if _flagged(self.root) else []
        if earlier or self._must_write_in_place():
            self._write_flag((), list(dict.fromkeys([*earlier, *self._displaced(earlier).new])))
        self.attach(self.is_in_place())

    def is_finished(self) -> bool:
        """False while the folder holds a mixture."""
        return not _flagged(self.root)

    def is_publishing(self) -> bool:
        """Whether a run has begun to move its files up."""
        return _flagged(self.root) and (
            storage.exists(storage.join(self.work, _OLD)) or bool(_read_flag(self.root)[0])
        )

    def is_in_place(self) -> bool:
        """Whether `prepare`, in this process or another, has chosen to stage nothing."""
        return _flagged(self.root)

    def attach(self, in_place: bool, patient: bool = False) -> None:
        """Every writer makes the folders for itself, since a mount of an object store shows it no empty ones."""
        self.staging = self.root if in_place else storage.join(self.work, _NEW)
        deadline = time.monotonic() + _LOOKUP_CACHE
        for folder in (self.work, *self._folders()):
            while not _made(folder, last_try=not patient or time.monotonic() > deadline):
                time.sleep(0.25)

    def refresh(self) -> None:
        """Listing a folder makes NFS forget which names it has found missing there."""
        for folder in () if storage.is_remote(self.root) else self._folders():
            storage.listdir(folder)

    def path(self, name: str) -> str:
        return storage.join(self.staging, name)

    def publish(self) -> None:
        """Makes the staged files the folder's content, or leaves it as it was."""
        self._flush_folders(self._folders())
        if self.staging != self.root:
            old, new, _ = self._displaced()
            aside = storage.join(self.work, _OLD)
            storage.remove(aside)
            storage.makedirs(aside)
            try:
                self._write_flag(old, new)
                self._move(old, self.root, aside)
                self._move(new, self.staging, self.root)
                self._flush_folders({storage.parent(storage.join(self.root, name)) for name in (*old, *new)})
                storage.remove(self._flag)
            except BaseException:
                with suppress(OutputError, CheckpointError):
                    self._undo()
                raise
        try:
            storage.remove(self._flag)
        except OutputError:
            storage.write_bytes(storage.join(self.work, _LIFTED), b"", self.flush)
            return
        with suppress(OutputError):  # the output is whole by now, whatever is left of the working folder
            self._flush_folders([self.work])
            storage.remove(self.work)
            self._flush_folders([self.root, storage.parent(self.root)] if self._created else [self.root])

    def restore(self) -> None:
        """Puts the folder back as it was before any run that did not finish."""
        if _flagged(self.root):
            self._undo()
        storage.remove(self.work)

    def discard(self) -> None:
        """Removes every trace of this run, as far as the storage allows."""
        with suppress(OutputError, CheckpointError):
            self.restore()
            if self._created and not storage.listdir(self.root):
                storage.remove(self.root)

    def _exists(self) -> bool:
        found = storage.exists(self.root)
        if found and not storage.is_dir(self.root):
            raise OutputError(f"{self.root} exists and is not a folder")
        return found

    def _displaced(self, abandoned: Iterable[str] = ()) -> Displaced:
        return displaced(self.root, self._names, self._parts(self.root), {WORK, *abandoned})

    def _spare(self, sources: Iterable[str], doomed: set[str]) -> None:
        real = str if storage.is_remote(self.root) else os.path.realpath
        root = real(self.root).rstrip("/") + "/"
        for path in sources:
            for spelled in (real(path), storage.join(real(storage.parent(path)), storage.basename(path))):
                if spelled.startswith(root) and within(spelled[len(root) :], doomed):
                    raise OutputError(
                        f"writing to {self.root} would replace {path}, which is part of the source; choose "
                        "another folder"
                    )

    def _must_write_in_place(self) -> bool:
        if storage.is_remote(self.root):  # where a rename is a copy
            return not self._displaced().old
        probe = storage.join(self.work, "probe")
        storage.remove(probe + "d")
        storage.makedirs(probe)
        try:
            storage.rename(probe, probe + "d")
        except OutputError as error:
            if replaced := self._displaced().old:
                raise OutputError(
                    f"{error}. Without renames, {listing(replaced, 4)} in {self.root} cannot be kept until the "
                    "replacement is whole; remove them first, or choose another folder"
                ) from error
            return True
        return False

    def _move(self, names: Sequence[str], source: str, target: str) -> None:
        """In order, but for the many files of a store, which go together between the markers."""

        def move(name: str) -> None:
            if "/" in name:
                storage.makedirs(storage.parent(storage.inside(target, name)))
            storage.rename(storage.inside(source, name), storage.inside(target, name))

        for together, run in groupby(names, lambda n: storage.is_remote(source) and n not in self._markers):
            for batch in [list(run)] if together else ([name] for name in run):
                storage.map_io(move, batch)

    def _undo(self) -> None:
        """A move on a store may have been copied but not removed, so a name can be in both places."""
        old, new = _read_flag(self.root)
        aside, staged = storage.join(self.work, _OLD), storage.join(self.work, _NEW)

        def having(folder: str, names: Sequence[str]) -> list[str]:
            return list(
                compress(names, storage.map_io(lambda n: storage.exists(storage.inside(folder, n)), names))
            )

        up = having(self.root, new[::-1])
        if old or storage.exists(aside):
            still_staged = set(having(staged, up))
            self._move([name for name in up if name not in still_staged], self.root, staged)
            up = list(still_staged.difference(old))
        for name in up:
            storage.remove(storage.inside(self.root, name))
        self._move(having(aside, old[::-1]), aside, self.root)
        storage.remove(self._flag)
        storage.remove(aside)

    def _write_flag(self, old: Sequence[str], new: Sequence[str]) -> None:
        storage.remove(storage.join(self.work, _LIFTED))
        storage.write_bytes(self._flag, jsonfile.dumps({"old": old, "new": new}), self.flush)
        self._flush_folders([self.work, self.root])

    def _folders(self) -> list[str]:
        """Every folder of the staged tree."""
        folders = {""}
        for name in self._names:
            while (name := name.rpartition("/")[0]) not in folders:
                folders.add(name)
        return [storage.join(self.staging, name) if name else self.staging for name in sorted(folders)]

    def _flush_folders(self, folders: Iterable[str]) -> None:
        for folder in folders if self.flush else ():
            storage.flush_folder(folder)


def _made(folder: str, last_try: bool) -> bool:
    try:
        storage.makedirs(folder)
    except OutputError as error:
        if last_try or not isinstance(error.__cause__, (FileNotFoundError, FileExistsError)):
            raise
        return False
    return True
