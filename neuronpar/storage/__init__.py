"""Every file access of the project. A path is a str: a local path or an fsspec URL.

Failures to read are `CheckpointError`s, failures to write are `OutputError`s, and both name the path.
No file stays open between calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from os.path import join
from typing import TYPE_CHECKING, cast

from neuronpar.errors import CheckpointError
from neuronpar.plan.stores import File, Reader, Writer
from neuronpar.storage import hub_view
from neuronpar.storage.local import Local
from neuronpar.storage.overlap import map_io, stop_if_abandoned
from neuronpar.storage.paths import basename, inside, is_remote, parent

if TYPE_CHECKING:
    from neuronpar.storage.remote import Remote

__all__ = [
    "basename",
    "exists",
    "flush_folder",
    "free_space",
    "inside",
    "is_dir",
    "is_file",
    "is_remote",
    "join",
    "listdir",
    "makedirs",
    "map_io",
    "open_store",
    "parent",
    "read_bytes",
    "read_range",
    "read_ranges",
    "remove",
    "rename",
    "require_ranges",
    "sink",
    "stamp",
    "walk",
    "write_bytes",
]

_LOCAL = Local()


def _backend(path: str) -> Local | Remote:
    stop_if_abandoned()
    if not is_remote(path):
        return _LOCAL
    if path.startswith(hub_view.SCHEME):
        return cast("Remote", hub_view.of(path))  # which only reads
    from neuronpar.storage.remote import Remote, connect

    fs = connect(path)
    if not hasattr(fs, "call_s3"):
        return Remote(fs)
    from neuronpar.storage.s3 import S3

    return S3(fs)


def exists(path: str) -> bool:
    """Whether anything has this name. A dangling link does; it is neither a file nor a folder."""
    return _backend(path).kind(path) is not None


def is_dir(path: str) -> bool:
    return _backend(path).kind(path) == "folder"


def is_file(path: str) -> bool:
    return _backend(path).kind(path) == "file"


def listdir(path: str) -> list[str]:
    """The sorted names in a folder, or none if there is no such folder."""
    return sorted(_backend(path).listdir(path))


def walk(path: str) -> list[str]:
    """The sorted names of all files below a folder, relative to it."""
    return sorted(_backend(path).walk(path))


def open_store(path: str) -> File | Reader:
    return _backend(path).open_store(path)


def require_ranges(store: File | Reader, ranges: Iterable[tuple[int, int]]) -> None:
    for offset, size in ranges:
        if offset < 0 or size < 0 or offset + size > store.size:
            raise CheckpointError(
                f"{store.name} is truncated or damaged: it has {store.size} bytes, "
                f"and {size} are needed from byte {offset} on"
            )


def read_ranges(store: File | Reader, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Reads each (offset, size), in as few requests as suit the store."""
    stop_if_abandoned()
    require_ranges(store, ranges)
    try:
        if isinstance(store, File):
            return _LOCAL.read_ranges(store, ranges)
        from neuronpar.storage import ranged

        return ranged.read_ranges(store, ranges)
    except MemoryError:
        total = sum(size for _, size in ranges)
        raise CheckpointError(f"{store.name}: there is no memory to read {total} bytes of it") from None


def read_range(store: File | Reader, offset: int, size: int) -> bytes:
    return read_ranges(store, ((offset, size),))[0]


def read_bytes(path: str, limit: int) -> bytes:
    """A whole file, unless it has more than `limit` bytes."""
    store = open_store(path)
    if store.size > limit:
        raise CheckpointError(f"{path} has {store.size} bytes, and the limit for such a file is {limit}")
    return read_range(store, 0, store.size)


def stamp(path: str) -> str:
    """Text that changes when the file does: its size, and its modification time or ETag."""
    return _backend(path).stamp(path)


def makedirs(path: str) -> None:
    _backend(path).makedirs(path)


def sink(path: str, size: int) -> str | Callable[[], Writer]:
    """What the engine writes to. `size`, the file's final size, lets an upload choose its part size."""
    return _backend(path).sink(path, size)


def write_bytes(path: str, data: bytes, flush: bool = False) -> None:
    """Writes a new file from front to back. A file or link of that name is replaced, not written through."""
    _backend(path).write_bytes(path, data, flush)


def remove(path: str) -> None:
    """Removes a file, a link or a tree, if there is one."""
    _backend(path).remove(path)


def rename(old: str, new: str) -> None:
    """Moves a file, replacing one at `new`, or a folder."""
    if (is_remote(old) or is_remote(new)) and old.partition("://")[0] != new.partition("://")[0]:
        raise ValueError(f"cannot rename {old} to {new}, which is on another store")
    _backend(old).rename(old, new)


def flush_folder(path: str) -> None:
    """Makes the folder's entries durable, where the file system has such a notion."""
    _backend(path).flush_folder(path)


def free_space(path: str) -> int | None:
    """The bytes free for a path, which need not exist yet; None where that is unknown."""
    return _backend(path).free_space(path)
