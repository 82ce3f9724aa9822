"""What S3 needs beyond fsspec's common calls: reads of one version, and multipart uploads."""

from __future__ import annotations

import asyncio
import io
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from s3fs.utils import FileExpired

from neuronpar.errors import CheckpointError, OutputError, ReadFailure
from neuronpar.plan.stores import Writer
from neuronpar.storage.ranged import RangedReader
from neuronpar.storage.remote import Remote, file_info, reported

MIN_PART = 5 << 20
MAX_PART = 5 << 30
MAX_PARTS = 10_000
_MARK = "neuronpar-upload"  # the metadata by which an upload knows its own object

# Parts that all uploads together may have in the background. Past that, a writer waits for its own.
_background = threading.BoundedSemaphore(4)


def part_size(size: int) -> int:
    return max(MIN_PART, -(-size // MAX_PARTS))


class S3(Remote):
    def _look(self, url: str, call: Callable[[str], Any]) -> Any:
        """The answer to HEAD has no body to say why it was refused, so the same is asked again with GET."""
        try:
            return super()._look(url, call)
        except CheckpointError as error:
            answer = getattr(error.__cause__ and error.__cause__.__cause__, "response", None) or {}
            if answer.get("Error", {}).get("Code") in ("400", "403"):
                bucket, key, _ = self.fs.split_path(url)
                if key:
                    super()._look(url, lambda _: self.fs.cat_file(f"{bucket}/{key}", start=0, end=1))
            raise

    def copy(self, old: str, new: str) -> None:
        """S3 answers when it has finished."""
        self.fs.cp_file(old, new)

    def open_store(self, url: str) -> RangedReader:
        file = self._look(url, partial(self.fs.open, cache_type="none"))

        def fetch(start: int, end: int) -> Any:
            with reported(ReadFailure, f"read {url}"):
                try:
                    return file._fetch_range(start, end)  # unlike seek and read, safe on many threads
                except FileExpired as error:
                    raise CheckpointError(f"{url} was replaced while it was read") from error

        return RangedReader(url, file_info(url, file and file.details)["size"], fetch)

    def makedirs(self, url: str) -> None:
        """S3 has no folders, and a mistyped bucket should be reported, not created."""

    def remove_folders(self, url: str) -> None:
        """S3 has none, and the bucket stays."""

    def sink(self, url: str, size: int) -> Callable[[], Writer]:
        if part_size(size) > MAX_PART:
            raise OutputError(f"{url} would have {size} bytes, and S3 takes at most {MAX_PART * MAX_PARTS}")
        return partial(_Upload, self, url, size)

    def write_bytes(self, url: str, data: bytes, flush: bool) -> None:
        upload = _Upload(self, url, len(data))
        try:
            upload.write(memoryview(data))
        except BaseException:
            upload.abort()
            raise
        upload.close()


class _Upload:
    """The object appears, or is replaced, only when `close` succeeds."""

    # s3fs's own file sends one part at a time, which is slower: see docs/scale.md.

    def __init__(self, store: S3, url: str, size: int) -> None:
        self.name = url
        self._fs = store.fs
        bucket, key, _ = store.fs.split_path(store.path(url))
        self._object = {"Bucket": bucket, "Key": key, **store.fs.req_kw}
        self._part_size = part_size(size)
        self._buffer = io.BytesIO()
        self._upload: dict[str, str] = {}  # its id, once there is one
        self._mark = os.urandom(8).hex()
        self._sending: deque[Future[Any]] = deque()
        self._parts: list[dict[str, Any]] = []  # those that have arrived

    def _start(self, method: str, **arguments: Any) -> Future[Any]:
        call = self._fs._call_s3(method, **self._object, **self._upload, **arguments)
        return asyncio.run_coroutine_threadsafe(call, self._fs.loop)

    def _result(self, request: Future[Any]) -> Any:
        with reported(OutputError, f"write {self.name}"):
            return request.result()

    def _take(self) -> bytes:
        """Empties the buffer. `getvalue` hands over its memory without a copy."""
        buffer, self._buffer = self._buffer, io.BytesIO()
        return buffer.getvalue()

    def _send_part(self, last: bool) -> None:
        if not self._upload:
            started = self._result(self._start("create_multipart_upload", Metadata={_MARK: self._mark}))
            self._upload = {"UploadId": started["UploadId"]}
        number = len(self._parts) + len(self._sending) + 1
        self._sending.append(request := self._start("upload_part", PartNumber=number, Body=self._take()))
        if not last and _background.acquire(blocking=False):
            request.add_done_callback(lambda _: _background.release())
        else:
            wait([request])
        while self._sending and (last or self._sending[0].done()):
            etag = self._result(self._sending[0])["ETag"]
            self._parts.append({"PartNumber": len(self._parts) + 1, "ETag": etag})
            self._sending.popleft()

    def write(self, data: memoryview) -> None:
        data = data.cast("B")
        while data:
            if self._buffer.tell() == self._part_size:
                self._send_part(last=False)
            data = data[self._buffer.write(data[: self._part_size - self._buffer.tell()]) :]

    def close(self) -> None:
        try:
            if self._upload:
                self._send_part(last=True)
                self._complete()
            else:
                self._result(self._start("put_object", Body=self._take()))
        except BaseException:
            self.abort()
            raise

    def _complete(self) -> None:
        """If an answer is lost, the client asks again, and some stores then deny that there is such an upload."""
        try:
            self._result(self._start("complete_multipart_upload", MultipartUpload={"Parts": self._parts}))
        except OutputError:
            with suppress(Exception):  # the first failure is the one to report
                found = self._fs.call_s3("head_object", **self._object)["Metadata"]
                if self._mark in found.values():
                    return
            raise

    def abort(self) -> None:
        self._take()
        wait(self._sending)  # a part that lands after the abort would stay, and be billed
        if self._upload:
            with suppress(OutputError):  # the failure that led here is the one to report
                self._result(self._start("abort_multipart_upload"))
