import os

import pytest
from hypothesis import settings

os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("PJRT_DEVICE", "CPU")

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.s3"]


@pytest.fixture
def cli(capsys):
    from tests.support.folders import Command

    return Command(capsys)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
