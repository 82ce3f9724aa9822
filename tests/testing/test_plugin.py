import json
import os
import subprocess
import sys

import pytest

import neuronpar
from neuronpar.models import families

USERS_SUITE = """
import os
import accelerate, pytest, torch.distributed as dist
from neuronpar import NeuronPartialState

def start():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

def test_makes_a_mess():
    start()
    os.environ["NEURON_CC_FLAGS"] = "-O3"
    assert NeuronPartialState().backend == "gloo"

def test_finds_none():
    assert not dist.is_initialized()
    assert "NEURON_CC_FLAGS" not in os.environ
    assert NeuronPartialState().backend is None

def test_pretends(pretend_world):
    NeuronPartialState()
    for size in (4, 64):
        pretend_world(size, rank=size - 1)
        assert (NeuronPartialState().num_processes, dist.get_rank()) == (size, size - 1)
    with pytest.raises(ValueError, match="no rank 2"):
        pretend_world(2, rank=2)

class TestWiderFixture:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def group(cls):
        start()
        NeuronPartialState()

    @pytest.mark.parametrize("turn", range(2))
    def test_keeps_its_group_and_state(self, turn, pretend_world):
        assert dist.is_initialized() and accelerate.PartialState._shared_state["backend"] == "gloo"
        with pytest.raises(ValueError, match="exists already"):
            pretend_world(2)
"""


def run_suite(folder, text, *options):
    (folder / "test_user.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "neuronpar", *options]
    environ = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True).stdout


@pytest.mark.torch
def test_each_test_starts_clean(tmp_path):
    pytest.importorskip("accelerate")
    assert "5 passed" in run_suite(tmp_path, USERS_SUITE)


def test_it_imports_nothing_heavy_and_cleaning_can_be_turned_off(tmp_path):
    suite = """
import os, sys
AT_START = {name for name in sys.modules if name.startswith("neuronpar")}

def test_start_up():
    assert AT_START == {"neuronpar", "neuronpar.testing", "neuronpar.testing.plugin"}
    assert not {"torch", "numpy", "accelerate", "neuronpar._core"} & set(sys.modules)
    os.environ["NEURON_CC_FLAGS"] = "-O3"

def test_left_alone():
    assert os.environ["NEURON_CC_FLAGS"] == "-O3"
"""
    assert "2 passed" in run_suite(tmp_path, suite, "-o", "neuronpar_clean_state=false")


@pytest.mark.parametrize("model_type", sorted(families()))
def test_there_is_a_tiny_checkpoint_of_every_architecture(model_type, tiny_checkpoint):
    folder = tiny_checkpoint(model_type, vocab_size=96)
    assert json.loads((folder / "config.json").read_text())["vocab_size"] == 96
    assert (folder / "model.safetensors").stat().st_size < 1 << 20


def test_weights_are_compared_across_layouts(tiny_checkpoint, assert_same_weights):
    sharded = tiny_checkpoint(layout=neuronpar.Neuron(tp=2, pp=2))
    assert (sharded / "shards").is_dir()
    assert_same_weights(tiny_checkpoint(), sharded)
    with pytest.raises(AssertionError, match=r"different weights(.|\n)*embed_tokens"):
        assert_same_weights(tiny_checkpoint(seed=1), sharded)


@pytest.mark.torch
def test_ranks_are_a_fixture_too(run_on_ranks):
    pytest.importorskip("torch")
    assert run_on_ranks(os.getenv, 2, "RANK") == ["0", "1"]


def test_common_slips_are_explained(tiny_checkpoint, run_on_ranks):
    assert (tiny_checkpoint(layout="neuron") / "shards").is_dir()
    with pytest.raises(TypeError, match=r"layout=Neuron\(tp=2\)"):
        tiny_checkpoint(tp=2)
    with pytest.raises(TypeError, match="a function and then the number"):
        run_on_ranks(2, print)


def test_by_default_only_tests_that_use_neuronpar_are_cleaned_up_after(tmp_path):
    suite = """
import os

def test_hands_on():
    os.environ["NEURON_CC_FLAGS"] = "-O3"

def test_uses_a_fixture(tiny_checkpoint):
    assert os.environ["NEURON_CC_FLAGS"] == "-O3"
    os.environ["NEURON_CC_FLAGS"] = "-O1"

def test_receives():
    assert os.environ["NEURON_CC_FLAGS"] == "-O3"
"""
    assert "3 passed" in run_suite(tmp_path, suite)
    assert "2 failed" in run_suite(tmp_path, suite, "-o", "neuronpar_clean_state=true")
