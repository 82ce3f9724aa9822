"""What `inspect --check` finds of the files that only a trainer needs to resume."""

import os
import shutil
import warnings

import pytest

import neuronpar as npar
from tests.optimizer.helpers import TRAINER, carried, source


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("spoil", [os.remove, halve])
@pytest.mark.parametrize(
    "name",
    ["__0_1.distcp", "optimizer_0/__0_1.distcp", "optimizer_0/.metadata", "pytorch_model_fsdp_0/.metadata"],
)
def test_each_index_of_a_distributed_checkpoint_and_its_files(out, name, spoil):
    carried(TRAINER, out, "dcp")
    assert not npar.inspect(out, check=True).faults
    spoil(out / name)
    with warnings.catch_warnings(record=True):
        assert str(out / name) in npar.inspect(out, check=True).faults


@pytest.mark.parametrize("size", [0, 700])
def test_a_schedule_that_is_cut_short(cli, tmp_path, out, size):
    run = shutil.copytree(source(TRAINER), tmp_path / "run")
    assert cli("inspect", run, "--check").status == 0
    os.truncate(run / "scheduler.pt", size)
    result = cli("inspect", run, "--check")
    assert result.status == 1 and "scheduler.pt" in result.out
    assert "cut short" in cli.convert(run, out, "--optimizer").err


@pytest.mark.parametrize("layout", ["dcp", "deepspeed"])
@pytest.mark.parametrize(
    "name", ["scheduler.pt", "trainer_state.json", "neuronpar_run/transformers/trainer_state.json"]
)
def test_either_copy_of_a_trainers_file(cli, out, layout, name):
    carried(TRAINER, out, layout)
    assert cli("inspect", out, "--check").status == 0
    halve(out / name)
    result = cli("inspect", out, "--check")
    assert result.status == 1 and str(out / name) in result.out + result.err
