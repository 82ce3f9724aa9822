"""Storage on a mounted file system."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from neuronpar.errors import CheckpointError, OutputError, ReadFailure
from neuronpar.plan.stores import File

Kind = Literal["file", "folder", "other"]

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def _unreadable(path: str, error: OSError) -> ReadFailure:
    return ReadFailure(f"cannot read {path}: {error.strerror or error}")


@contextmanager
def _writing(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot {action}: {error.strerror or error}") from error


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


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


def _read(file: File, descriptor: int, start: int, size: int) -> bytes:
    data = os.pread(descriptor, size, start)
    while len(data) < size:
        at = start + len(data)
        if not (more := os.pread(descriptor, size - len(data), at)):
            raise CheckpointError(
                f"{file.name} shrank while it was read: it had {file.size} bytes, and now has none at byte {at}"
            )
        data += more
    return data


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
        try:
            with _closing(os.open(file.name, os.O_RDONLY)) as descriptor:
                return [_read(file, descriptor, offset, size) for offset, size in ranges]
        except OSError as error:
            raise _unreadable(file.name, error) from error

    def stamp(self, path: str) -> str:
        status = _stat_file(path)
        return f"{status.st_size}:{status.st_mtime_ns}"

    def makedirs(self, path: str) -> None:
        with _writing(f"create the folder {path}"):
            os.makedirs(path, exist_ok=True)

    def sink(self, path: str, size: int) -> str:
        return path

    def write_bytes(self, path: str, data: bytes, flush: bool) -> None:
        with _writing(f"write {path}"):
            if os.path.lexists(path):
                os.unlink(path)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                with _closing(descriptor):
                    rest = memoryview(data)
                    while rest:
                        rest = rest[os.write(descriptor, rest) :]
                    if flush:
                        _fsync(descriptor)
            except OSError:
                with suppress(OSError):  # a marker file that failed must not be taken for one that did not
                    os.unlink(path)
                raise

    def remove(self, path: str) -> None:
        with _writing(f"remove {path}"):
            if os.path.isdir(path) and not os.path.islink(path):
                import shutil

                shutil.rmtree(path)
            elif os.path.lexists(path):
                os.unlink(path)

    def rename(self, old: str, new: str) -> None:
        with _writing(f"rename {old} to {new}"):
            os.replace(old, new)

    def flush_folder(self, path: str) -> None:
        with (
            _writing(f"flush the folder {path}"),
            _closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as folder,
        ):
            _fsync(folder)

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
