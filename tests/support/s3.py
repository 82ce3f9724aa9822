"""An S3 server on loopback, and settings that point every client at it and nowhere else."""

import http.client
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from tests.support.torchrun import free_port

_numbers = itertools.count()


def _wait_for(port, server):
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port), timeout=1).close()
        except OSError:
            time.sleep(0.05)
        else:
            return
    pytest.fail("moto's server did not start")


class _Relay(BaseHTTPRequestHandler):
    """Passes a request on to moto, unless the server's `fault` gives a status, "drop" or "cut" for it.

    A status may come as (status, code, message). With "unheard", moto acts and the client gets NoSuchUpload.
    """

    protocol_version = "HTTP/1.1"

    def relay(self):
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == "drop":
            return
        if not isinstance(fault, (int, tuple)):
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as moto:
                moto.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                response = moto.getresponse()
                status, headers, answer = response.status, dict(response.getheaders()), response.read()
        if fault == "unheard":
            fault = (404, "NoSuchUpload", "there is no such upload")
        if isinstance(fault, (int, tuple)):
            status, code, message = fault if isinstance(fault, tuple) else (fault, "Down", "the line is down")
            answer = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
            answer = b"" if self.command == "HEAD" else answer
            headers = {"Content-Length": len(answer)}
        self.server.log.append((self.command, self.path, len(body) or len(answer)))
        self.send_response_only(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer[: len(answer) // 2] if fault == "cut" else answer)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay


class _Line(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.behind, self.log, self.fault = behind, [], lambda method, path: None


def _forget_clients():
    from s3fs import S3FileSystem

    S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def s3_server():
    """Starts moto's server, and gives a boto3 client of it. Child processes inherit the settings."""
    if not all(map(find_spec, ("moto", "flask", "s3fs"))):
        pytest.skip("needs moto, flask and s3fs")
    import boto3

    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    settings = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        from fsspec.config import conf

        patch.setitem(conf, "s3", {"endpoint_url": endpoint})
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            _forget_clients()
            _wait_for(port, server)
            yield boto3.client("s3", endpoint_url=endpoint)
        finally:
            _forget_clients()
            server.kill()
            server.wait()


@pytest.fixture
def bucket(s3_server):
    """The URL of a new, empty bucket."""
    name = f"bucket-{next(_numbers)}"
    s3_server.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def line(s3_server, monkeypatch):
    """Stands between s3fs and the server, with a `log` of (method, path, bytes) and a `fault` to set."""
    from fsspec.config import conf

    with _Line(int(s3_server.meta.endpoint_url.rpartition(":")[2])) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(conf, "s3", {"endpoint_url": f"http://127.0.0.1:{server.server_port}"})
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")  # the pauses of five take seconds
        _forget_clients()
        yield server
        _forget_clients()
        server.shutdown()
