"""A destination folder, from the first check to the moment that its new content counts.

New files are staged in a hidden folder inside it and then moved up, markers last. Where nothing can be
renamed they are written in place. While the folder holds a mixture, a flag file says so and lists what
to undo, so that neuronpar refuses to read the folder and the next run can put it back as it was.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from neuronpar import storage
from neuronpar.checkpoint import manifest
from neuronpar.errors import CheckpointError, OutputError, listing
from neuronpar.formats import jsonfile
from neuronpar.layouts import LAYOUTS
from neuronpar.storage import side_files

WORK = ".neuronpar-partial"
_FLAG = "unfinished.json"
_LIFTED = "finished"  # cancels the flag where no file can be removed
_NEW, _OLD = "new", "old"


def _flagged(root: str) -> bool:
    work = storage.join(root, WORK)
    return storage.exists(storage.join(work, _FLAG)) and not storage.exists(storage.join(work, _LIFTED))


def require_finished(path: str) -> None:
    if _flagged(path):
        raise unfinished(path)


def unfinished(path: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is the output of a run that did not finish; run that again, with --resume to keep what it finished"
    )


def _top(name: str) -> str:
    return name.partition("/")[0]


class Destination:
    """`names` are the files to come, relative to `root`, and `markers` those to appear last, in order.

    With `beside`, the new files replace only what matches those patterns, and the rest of the folder is
    not in their way: this is how shards are consolidated next to themselves.
    """

    def __init__(
        self,
        root: str,
        names: Iterable[str],
        markers: Sequence[str],
        *,
        overwrite: bool,
        flush: bool,
        beside: Sequence[str] | None = None,
    ) -> None:
        if re.match(r"[a-z][a-z0-9]+:/(?!/)", root):
            raise OutputError(
                f"{root} looks like a URL that has lost a slash, as in pathlib; give it as a string with ://"
            )
        self.root = root if storage.is_remote(root) else os.path.abspath(root)
        self.work = storage.join(self.root, WORK)
        self.flush = flush
        self._names = list(names)
        last = [_top(name) for name in markers]
        self._entries = list(dict.fromkeys(reversed([*map(_top, self._names), *last])))[::-1]
        self._overwrite = overwrite
        self._beside = beside
        self._flag = storage.join(self.work, _FLAG)
        self._created = not storage.exists(self.root)
        self.staging = storage.join(self.work, _NEW)

    def check(self, sources: Iterable[str]) -> None:
        """Refuses to replace anything without `overwrite`, and the source's own files even with it."""
        if not self._exists():
            return
        abandoned = self._read_flag()[1] if _flagged(self.root) else ()
        replaced = [name for name in self._replaced() if name not in abandoned]
        self._spare(sources, [*replaced, *abandoned])
        # A file system's own folder is all that a freshly mounted disk holds.
        present = [
            name for name in storage.listdir(self.root) if name not in (WORK, "lost+found", *abandoned)
        ]
        if (in_the_way := present if self._beside is None else replaced) and not self._overwrite:
            raise OutputError(
                f"{self.root} already exists and holds {listing(in_the_way, 4)}; choose another folder, or pass "
                "--overwrite (overwrite=True in Python)"
            )

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Creates the folder, and keeps other runs on this machine out of it, or with `wait` in line."""
        if not self._exists():
            storage.makedirs(self.root)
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
        if _flagged(self.root) and (not keep or storage.exists(storage.join(self.work, _OLD))):
            self._undo()
        if not keep:
            storage.remove(self.work)
        storage.makedirs(self.work)
        if _flagged(self.root) or self._must_write_in_place():
            self._write_flag((), self._entries)
        self.attach()
        for folder in self._folders():
            storage.makedirs(folder)

    def is_finished(self) -> bool:
        """False while the folder holds a mixture."""
        return not _flagged(self.root)

    def attach(self) -> None:
        """Finds where `prepare`, in this process or another, has put `staging`."""
        self.staging = self.root if _flagged(self.root) else storage.join(self.work, _NEW)

    def path(self, name: str) -> str:
        return storage.join(self.staging, name)

    def publish(self) -> None:
        """Makes the staged files the folder's content, or leaves it as it was."""
        self._flush_folders(self._folders())
        if self.staging != self.root:
            replaced = self._replaced()
            storage.makedirs(storage.join(self.work, _OLD))
            try:
                self._write_flag(replaced, self._entries)
                for old, new in self._moves(replaced, self._entries):
                    storage.rename(old, new)
                self._flush_folders([self.root])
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

    def discard(self) -> None:
        """Removes every trace of this run, as far as the storage allows."""
        with suppress(OutputError, CheckpointError):
            if _flagged(self.root):
                self._undo()
            storage.remove(self.work)
            if self._created and not storage.listdir(self.root):
                storage.remove(self.root)

    def _exists(self) -> bool:
        found = storage.exists(self.root)
        if found and not storage.is_dir(self.root):
            raise OutputError(f"{self.root} exists and is not a folder")
        return found

    def _replaced(self) -> list[str]:
        """What the new content displaces: the same names, and the parts of any earlier checkpoint."""
        names = [name for name in storage.listdir(self.root) if name in self._entries or self._is_stale(name)]
        # The old markers go first, as the new ones come last.
        return sorted(names, key=lambda name: -self._entries.index(name) if name in self._entries else 1)

    def _is_stale(self, name: str) -> bool:
        if self._beside is not None:
            return side_files.matches(name, self._beside)
        if side_files.matches(name, side_files.LOADED):
            # Two tokenizers' files must not mix, but one that nothing replaces is the user's to keep.
            return any("tokenizer" in entry for entry in self._entries)
        path = storage.join(self.root, name)
        owners = (layout for layout in LAYOUTS.values() if side_files.matches(name, layout.owned))
        owned = any(not storage.is_dir(path) or layout.locate(path) for layout in owners)
        return owned or name in (manifest.MANIFEST, manifest.EXTRAS)

    def _spare(self, sources: Iterable[str], doomed: Collection[str]) -> None:
        if not doomed:
            return
        real = str if storage.is_remote(self.root) else os.path.realpath
        root = real(self.root).rstrip("/") + "/"
        for path in sources:
            for spelled in (real(path), storage.join(real(storage.parent(path)), storage.basename(path))):
                if spelled.startswith(root) and _top(spelled[len(root) :]) in doomed:
                    raise OutputError(
                        f"writing to {self.root} would replace {path}, which is part of the source; choose "
                        "another folder"
                    )

    def _must_write_in_place(self) -> bool:
        if storage.is_remote(self.root):  # where a rename is a copy
            return not self._replaced()
        probe = storage.join(self.work, "probe")
        storage.remove(probe + "d")
        storage.makedirs(probe)
        try:
            storage.rename(probe, probe + "d")
        except OutputError as error:
            if replaced := self._replaced():
                raise OutputError(
                    f"{error}. Without renames, {listing(replaced, 4)} in {self.root} cannot be kept until the "
                    "replacement is whole; remove them first, or choose another folder"
                ) from error
            return True
        return False

    def _moves(self, old: Sequence[str], new: Sequence[str]) -> list[tuple[str, str]]:
        aside, staged = storage.join(self.work, _OLD), storage.join(self.work, _NEW)
        return [(storage.inside(self.root, name), storage.inside(aside, name)) for name in old] + [
            (storage.inside(staged, name), storage.inside(self.root, name)) for name in new
        ]

    def _undo(self) -> None:
        old, new = self._read_flag()
        if storage.exists(storage.join(self.work, _OLD)) or old:
            for source, target in reversed(self._moves(old, new)):
                if storage.exists(target) and not storage.exists(source):
                    storage.rename(target, source)
        else:
            for name in reversed(new):
                storage.remove(storage.inside(self.root, name))
        storage.remove(self._flag)
        storage.remove(storage.join(self.work, _OLD))

    def _write_flag(self, old: Sequence[str], new: Sequence[str]) -> None:
        storage.remove(storage.join(self.work, _LIFTED))
        storage.write_bytes(self._flag, jsonfile.dumps({"old": old, "new": new}), self.flush)
        self._flush_folders([self.work, self.root])

    def _read_flag(self) -> tuple[list[str], list[str]]:
        try:
            flag = jsonfile.read(self._flag)
        except CheckpointError:  # cut short, so nothing was done after it
            return [], []
        return list(map(str, flag.get("old", ()))), list(map(str, flag.get("new", ())))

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
