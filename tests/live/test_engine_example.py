import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.torchrun import ENVIRON, free_port, torchrun

pytest.importorskip("torch", minversion="2.4")
pytestmark = pytest.mark.torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "sync_to_engine.py"


def received_by_an_engine(capfd, *flags):
    address = f"127.0.0.1:{free_port()}"
    with subprocess.Popen([sys.executable, EXAMPLE, "trainer", address], env=os.environ | ENVIRON) as trainer:
        try:
            torchrun(2, EXAMPLE, "engine", address, *flags)
            assert trainer.wait(60) == 0
        finally:
            trainer.kill()
    steps = re.findall(r"received (\d+) bytes; equal to the checkpoint: (\w+)", capfd.readouterr().out)
    assert [equal for _, equal in steps] == ["False", "True"]
    return int(steps[-1][0])


def test_an_engine_gets_the_weights_either_way_and_only_its_share_in_place(capfd):
    assert received_by_an_engine(capfd, "--in-place") < 0.6 * received_by_an_engine(capfd)
