"""Storage on a mounted file system."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

from neuronpar.errors import CheckpointError, OutputError, ReadFailure
from neuronpar.plan.stores import File

Kind = Literal["file", "folder", "other"]

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def _unreadable(path: str, error: OSError) -> ReadFailure:
    return ReadFailure(f"cannot read {path}: {error.strerror or error}")


def _unwritable(action: str, error: OSError) -> OutputError:
    return OutputError(f"cannot {action}: {error.strerror or error}")


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise _unreadable(path, error) from error


def _stat_file(path: str) -> os.stat_result:
    status = _stat(path)
    if status is None:
        if os.path.islink(path):
            raise CheckpointError(f"{path} is a link to {os.readlink(path)}, which is missing")
        raise CheckpointError(f"{path} is missing")
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointError(f"{path} is not a regular file")
    return status


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


class Local:
    """The functions of `neuronpar.storage` say what each method does."""

    def kind(self, path: str) -> Kind | None:
        status = _stat(path)
        if status is None:
            return "other" if os.path.islink(path) else None
        if stat.S_ISDIR(status.st_mode):
            return "folder"
        return "file" if stat.S_ISREG(status.st_mode) else "other"

    def listdir(self, path: str) -> list[str]:
        try:
            return os.listdir(path)
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise _unreadable(path, error) from error

    def walk(self, path: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[str]:
        status = _stat(path)
        if status is None or not stat.S_ISDIR(status.st_mode):
            return
        identity = (status.st_dev, status.st_ino)
        if identity in above:  # a link back up the tree
            return
        try:
            with os.scandir(path) as scan:
                entries = [(entry.name, entry.is_dir()) for entry in scan]
        except OSError as error:
            raise _unreadable(path, error) from error
        for name, is_folder in entries:
            if is_folder:
                for below in self.walk(os.path.join(path, name), (*above, identity)):
                    yield f"{name}/{below}"
            else:
                yield name

    def open_store(self, path: str) -> File:
        return File.of(path, _stat_file(path))

    def read_ranges(self, file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        results = []
        try:
            descriptor = os.open(file.name, os.O_RDONLY)
            try:
                for offset, size in ranges:
                    data = os.pread(descriptor, size, offset)
                    if len(data) < size:
                        data = self._read_rest(file, descriptor, offset, size, data)
                    results.append(data)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(file.name, error) from error
        return results

    def _read_rest(self, file: File, descriptor: int, offset: int, size: int, first: bytes) -> bytes:
        data = bytearray(first)
        while len(data) < size:
            more = os.pread(descriptor, size - len(data), offset + len(data))
            if not more:
                raise CheckpointError(
                    f"{file.name} shrank while it was read: it had {file.size} bytes, "
                    f"and now has none at byte {offset + len(data)}"
                )
            data += more
        return bytes(data)

    def stamp(self, path: str) -> str:
        status = _stat_file(path)
        return f"{status.st_size}:{status.st_mtime_ns}"

    def makedirs(self, path: str) -> None:
        try:
            os.makedirs(path, exist_ok=True)
        except OSError as error:
            raise _unwritable(f"create the folder {path}", error) from error

    def sink(self, path: str, size: int) -> str:
        return path

    def write_bytes(self, path: str, data: bytes, flush: bool) -> None:
        try:
            if os.path.lexists(path):
                os.unlink(path)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            raise _unwritable(f"write {path}", error) from error
        try:
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
                if flush:
                    _fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            with suppress(OSError):  # a marker file that failed must not be taken for one that did not
                os.unlink(path)
            raise _unwritable(f"write {path}", error) from error

    def remove(self, path: str) -> None:
        try:
            if os.path.isdir(path) and not os.path.islink(path):
                import shutil

                shutil.rmtree(path)
            elif os.path.lexists(path):
                os.unlink(path)
        except OSError as error:
            raise _unwritable(f"remove {path}", error) from error

    def rename(self, old: str, new: str) -> None:
        try:
            os.replace(old, new)
        except OSError as error:
            raise _unwritable(f"rename {old} to {new}", error) from error

    def flush_folder(self, path: str) -> None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                _fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unwritable(f"flush the folder {path}", error) from error

    def free_space(self, path: str) -> int | None:
        path = os.path.abspath(path)
        while not os.path.exists(path):
            path = os.path.dirname(path)
        try:
            status = os.statvfs(path)
        except OSError:
            return None
        # Mounts of object stores often report no blocks at all.
        return status.f_bavail * status.f_frsize if status.f_blocks else None
