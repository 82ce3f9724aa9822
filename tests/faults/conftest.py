"""Each test here runs in a process that has shim.c preloaded."""

import os
import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
_SERVER = """
import importlib, pickle, sys, traceback
while sys.stdin.buffer.peek(1):
    module, name, arguments = pickle.load(sys.stdin.buffer)
    try:
        getattr(importlib.import_module(module), name)(**arguments)
        outcome = None
    except BaseException:
        outcome = traceback.format_exc()
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.flush()
"""


@pytest.fixture(scope="package", autouse=True)
def preloaded(tmp_path_factory):
    if platform.libc_ver()[0] != "glibc" or not shutil.which("cc"):
        pytest.skip("needs glibc and a C compiler")
    shim = tmp_path_factory.mktemp("shim") / "shim.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-O1", "-Wall", HERE / "shim.c", "-o", shim, "-ldl"], check=True
    )
    with subprocess.Popen(
        [sys.executable, "-c", _SERVER],
        cwd=HERE.parents[1],
        env={**os.environ, "LD_PRELOAD": str(shim)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as server:
        yield server


def pytest_pyfunc_call(pyfuncitem):
    function, server = pyfuncitem.function, pyfuncitem.funcargs["preloaded"]
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    pickle.dump(
        (function.__module__, function.__name__, {n: pyfuncitem.funcargs[n] for n in names}), server.stdin
    )
    server.stdin.flush()
    if failure := pickle.load(server.stdout):
        pytest.fail(failure, pytrace=False)
    return True
