"""What S3 needs beyond fsspec's common calls: reads of one version, and multipart uploads."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsspec.asyn import sync

from neuronpar.errors import CheckpointError, OutputError
from neuronpar.plan.stores import Writer
from neuronpar.storage.remote import Remote
from neuronpar.storage.retry import attempt

MIN_PART = 5 << 20
MAX_PART = 5 << 30
MAX_PARTS = 10_000

# Parts that all uploads together may have in the background. Past that, a writer sends its own.
_background = threading.BoundedSemaphore(4)


def part_size(number: int, size: int | None) -> int:
    """The size of part `number`, counted from 1, of an object of `size` bytes."""
    if size is None:  # doubling every thousand parts reaches 4.8 TiB
        return MIN_PART << (number - 1) // 1000
    return max(MIN_PART, -(-size // MAX_PARTS))


class S3(Remote):
    def call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, _, key = path.partition("/")
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **self.fs.req_kw, **arguments)

    def fetch(self, path: str, version: str, offset: int, buffer: memoryview) -> int:
        response = self.call("get_object", path, Range=f"bytes={offset}-{offset + len(buffer) - 1}")
        body = response["Body"]

        async def drain() -> int:
            try:
                if response.get("ETag", version).strip('"') != version.strip('"'):
                    raise CheckpointError(f"s3://{path} was replaced while it was read")
                if response["ContentLength"] > len(buffer):
                    raise NotImplementedError("the server does not honour requests for a range of bytes")
                count = 0
                while data := await body.read(1 << 20):
                    buffer[count : count + len(data)] = data
                    count += len(data)
                return count
            finally:
                body.close()

        return int(sync(self.fs.loop, drain))

    def makedirs(self, url: str) -> None:
        """S3 has no folders, and a mistyped bucket should be reported, not created."""

    def remove_folders(self, url: str) -> None:
        """S3 has none, and the bucket stays."""

    def sink(self, url: str, size: int | None) -> Callable[[], Writer]:
        if part_size(1, size) > MAX_PART:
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
    """Holds one part at a time. The object appears, or is replaced, only when `close` succeeds."""

    def __init__(self, store: S3, url: str, size: int | None) -> None:
        self.name = url
        self._store = store
        self._size = size
        self._buffer = io.BytesIO()
        self._upload_id: str | None = None
        self._etags: list[str] = []
        self._threads: list[threading.Thread] = []
        self._failure: BaseException | None = None

    def _call(self, method: str, **arguments: Any) -> Any:
        call = partial(self._store.call, method, self._store.path(self.name), **arguments)
        return attempt(call, OutputError, f"write {self.name}")

    def write(self, data: memoryview) -> None:
        data = data.cast("B")
        while data:
            room = part_size(len(self._etags) + 1, self._size) - self._buffer.tell()
            if room:
                self._buffer.write(data[:room])
                data = data[room:]
            else:
                self._start_part()

    def _take(self) -> bytes:
        """Empties the buffer. `getvalue` hands over its memory without a copy."""
        buffer, self._buffer = self._buffer, io.BytesIO()
        return buffer.getvalue()

    def _start_part(self) -> None:
        if self._failure:
            raise self._failure
        if len(self._etags) == MAX_PARTS:
            raise OutputError(f"{self.name} needs more than the {MAX_PARTS} parts that S3 allows")
        if self._upload_id is None:
            self._upload_id = self._call("create_multipart_upload")["UploadId"]
        self._etags.append("")
        part = len(self._etags), self._take()
        if _background.acquire(blocking=False):
            thread = threading.Thread(target=self._send_in_background, args=part, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                _background.release()
            else:
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                return
        self._send(*part)

    def _send(self, number: int, body: bytes) -> None:
        response = self._call("upload_part", UploadId=self._upload_id, PartNumber=number, Body=body)
        self._etags[number - 1] = response["ETag"]

    def _send_in_background(self, number: int, body: bytes) -> None:
        try:
            self._send(number, body)
        except BaseException as error:
            self._failure = error
        finally:
            _background.release()

    def _wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        if self._upload_id is None:
            self._call("put_object", Body=self._take())
            return
        try:
            self._start_part()
            self._wait()
            if self._failure:
                raise self._failure
            parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(self._etags, 1)]
            self._call(
                "complete_multipart_upload", UploadId=self._upload_id, MultipartUpload={"Parts": parts}
            )
        except BaseException:
            self.abort()
            raise
        self._upload_id = None

    def abort(self) -> None:
        self._buffer = io.BytesIO()
        self._wait()  # a part that lands after the abort would stay, and be billed
        if self._upload_id is not None:
            upload_id, self._upload_id = self._upload_id, None
            with suppress(OutputError):  # the failure that led here is the one to report
                self._call("abort_multipart_upload", UploadId=upload_id)
