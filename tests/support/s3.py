"""An S3 server on loopback, and settings that point every client at it and nowhere else."""

import itertools
import os
import socket
import subprocess
import sys
import time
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
