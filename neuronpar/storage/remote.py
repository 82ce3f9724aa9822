"""Storage behind an fsspec URL. Credentials and endpoints come from fsspec's and the store's own settings."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from neuronpar.errors import CheckpointError, NeuronparError, OutputError, ReadFailure
from neuronpar.plan.stores import Writer
from neuronpar.storage.local import Kind
from neuronpar.storage.overlap import THREADS, map_io
from neuronpar.storage.ranged import REQUEST_SIZE, RangedReader

_COPY_SECONDS = 300
_SLOWEST_COPY = 5e6  # bytes a second
_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)


@contextmanager
def reported(failure: type[NeuronparError], action: str) -> Iterator[None]:
    """Turns a driver's error into a `failure` that says "cannot `action`" and why. Drivers retry by themselves."""
    try:
        yield
    except (NeuronparError, MemoryError):
        raise
    except Exception as error:
        raise failure(f"cannot {action}: {type(error).__name__}: {error}") from error


def connect(url: str) -> Any:
    """The file system of a URL. fsspec keeps one connection for each store and process."""
    if "::" in url:
        raise CheckpointError(f"{url} is a chain of URLs, which is not supported; name the store directly")
    try:
        from fsspec.config import conf
        from fsspec.core import url_to_fs

        options: dict[str, Any] = {"use_listings_cache": False}  # other processes write there too
        if url.startswith("s3://"):  # botocore would keep requests to ten at a time
            own = conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 2 * THREADS, **own}
        return url_to_fs(url, **options)[0]
    except ImportError as error:
        raise CheckpointError(
            f"{url} needs fsspec and its driver for that store ({error}); for s3://, install neuronpar[s3]"
        ) from error
    except Exception as error:
        raise CheckpointError(f"cannot open {url}: {error}") from error


def file_info(url: str, info: dict[str, Any] | None) -> dict[str, Any]:
    """`info`, if it is that of a file."""
    if info is None:
        raise CheckpointError(f"{url} is missing")
    if info["type"] != "file" or info.get("size") is None:
        raise CheckpointError(f"{url} is not a regular file of known size")
    return info


def _stamp(info: dict[str, Any]) -> str:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    return f"{info['size']}:{version}"


class Remote:
    """Any fsspec file system. Only calls on single paths are used: the others read brackets as patterns."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    def path(self, url: str) -> str:
        return str(self.fs._strip_protocol(url)).rstrip("/")

    def _look(self, url: str, call: Callable[[str], Any]) -> Any:
        """The answer to a question about a path, or None if there is no such path."""
        with reported(ReadFailure, f"read {url}"), suppress(FileNotFoundError, NotADirectoryError):
            return call(self.path(url))
        return None

    def _below(self, url: str, names: list[str] | None) -> Iterator[str]:
        prefix = self.path(url) + "/"
        for name in names or ():
            # A key is any text, so one can pose as a way out of its folder.
            if name.startswith(prefix) and not {"", ".", ".."} & set(name[len(prefix) :].split("/")):
                yield name[len(prefix) :]

    def kind(self, url: str) -> Kind | None:
        info = self._look(url, self.fs.info)
        if info is None:
            return None
        if info["type"] == "directory":
            return "folder"
        return "file" if info["type"] == "file" else "other"

    def listdir(self, url: str) -> list[str]:
        names = self._look(url, partial(self.fs.ls, detail=False)) or ()
        return list(set(self._below(url, [name.rstrip("/") for name in names])))

    def walk(self, url: str) -> Iterator[str]:
        return self._below(url, self._look(url, self.fs.find))

    def open_store(self, url: str) -> RangedReader:
        def fetch(start: int, end: int) -> Any:
            with reported(ReadFailure, f"read {url}"):
                return self.fs.cat_file(self.path(url), start=start, end=end)

        info = file_info(url, self._look(url, self.fs.info))
        return RangedReader(url, info["size"], fetch, lambda: self.stamp(url) != _stamp(info))

    def stamp(self, url: str) -> str:
        return _stamp(file_info(url, self._look(url, self.fs.info)))

    def makedirs(self, url: str) -> None:
        with reported(OutputError, f"create the folder {url}"):
            self.fs.makedirs(self.path(url), exist_ok=True)

    def sink(self, url: str, size: int) -> Callable[[], Writer]:
        return partial(_Stream, self, url)

    def write_bytes(self, url: str, data: bytes, flush: bool) -> None:
        with reported(OutputError, f"write {url}"):
            self.fs.pipe_file(self.path(url), data)

    def _remove_file(self, path: str) -> None:
        # A try of the driver's may have worked unheard.
        with reported(OutputError, f"remove {self.fs.unstrip_protocol(path)}"), suppress(FileNotFoundError):
            self.fs.rm_file(path)

    def remove(self, url: str) -> None:
        map_io(self._remove_file, self._look(url, self.fs.find) or [])
        self.remove_folders(url)

    def remove_folders(self, url: str) -> None:
        """Removes an emptied tree, on the stores that have folders."""
        left = self._look(url, partial(self.fs.find, withdirs=True)) or []
        for folder in sorted({self.path(url), *left}, reverse=True):
            with suppress(OSError):
                self.fs.rmdir(folder)

    def rename(self, old: str, new: str) -> None:
        """Copies within the store, then removes. Each file appears whole, but a folder not all at once."""
        if self.kind(old) != "folder":
            moves = [(old, new)]
        else:
            moves = [(f"{old.rstrip('/')}/{name}", f"{new.rstrip('/')}/{name}") for name in self.walk(old)]
            for folder in {target.rpartition("/")[0] for _, target in moves}:
                self.makedirs(folder)

        def copy(move: tuple[str, str]) -> None:
            with reported(OutputError, f"rename {move[0]} to {move[1]}"):
                self.copy(*map(self.path, move))

        if self.path(old) != self.path(new):
            map_io(copy, moves)
            self.remove(old)

    def copy(self, old: str, new: str) -> None:
        """Returns once the copy is whole. Azure's driver returns while it is pending, and it is empty till then."""
        size = self.fs.info(old)["size"]
        try:
            self.fs.cp_file(old, new)
        except NotImplementedError:  # as in Google's zonal buckets
            with self.fs.open(old, "rb") as source, self.fs.open(new, "wb") as target:
                shutil.copyfileobj(source, target, REQUEST_SIZE)
        deadline = time.monotonic() + _COPY_SECONDS + size / _SLOWEST_COPY
        while (copied := self.fs.info(new)["size"]) != size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the store has copied {copied} of {size} bytes, so the original stays")
            time.sleep(0.2)

    def flush_folder(self, url: str) -> None:
        """An object is durable once its upload returns."""

    def free_space(self, url: str) -> None:
        return None


class _Stream:
    """Writes through the driver's own file, which buffers, uploads and retries as that store needs."""

    def __init__(self, remote: Remote, url: str) -> None:
        self.name = url
        self._remote = remote
        with reported(OutputError, f"write {url}"):
            self._file = remote.fs.open(remote.path(url), "wb")

    def write(self, data: memoryview) -> None:
        with reported(OutputError, f"write {self.name}"):
            self._file.write(data)

    def close(self) -> None:
        try:
            with reported(OutputError, f"write {self.name}"):
                self._file.close()
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        from fsspec.spec import AbstractBufferedFile

        with suppress(Exception):  # the failure that led here is the one to report
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # or it would be committed when collected
                self._file.discard()
            else:
                self._file.close()
        with suppress(Exception):
            self._remote.fs.rm_file(self._remote.path(self.name))
