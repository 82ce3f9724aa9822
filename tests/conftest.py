import gc
import os
import re

import pytest
from hypothesis import settings

from neuronpar import storage

os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("PJRT_DEVICE", "CPU")
# Idle threads of torch and NumPy would spin on the cores that other tests are waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.s3"]


def _expected(report):
    """Where NEURONPAR_SKIPS is set, a skip is a failure unless that pattern is found in its name or reason."""
    allowed = os.environ.get("NEURONPAR_SKIPS")
    if (
        report.skipped
        and allowed is not None
        and not re.search(allowed or "$^", f"{report.nodeid} {report.longrepr}")
    ):
        report.outcome, report.longrepr = "failed", f"This skip was not expected: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _expected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _expected((yield))


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks all that has been imported


@pytest.fixture
def cli(capsys):
    from tests.support.folders import Command

    return Command(capsys)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def opened(monkeypatch):
    """The paths of the files of weights that have been opened."""
    names, open_store = set(), storage.open_store
    monkeypatch.setattr(storage, "open_store", lambda path: names.add(path) or open_store(path))
    return names
