"""Against the real torch-xla, on its CPU device. docs/migration.md has the commands for its environment."""

import json
import os
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch_xla")
pytestmark = pytest.mark.torch

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from torch_xla.utils import serialization  # noqa: E402

import neuronpar  # noqa: E402
from tests.support.torchrun import torchrun  # noqa: E402


def describe_states(folder):
    args = neuronpar.NeuronTrainingArguments(str(folder), bf16=True, neuron_cc_optlevel=1)
    state = neuronpar.NeuronAcceleratorState("bf16", trn_config=args.trn_config, _from_accelerator=True)
    state.wait_for_everyone()
    return {
        "kind": [state.backend, state.distributed_type.value, args.device.type],
        "numbers": [state.num_processes, state.process_index, state.local_process_index, args.dp_size],
        "sum": torch.arange(4, device=state.device).sum().item(),
        "variables": [os.environ["NEURON_CC_FLAGS"], os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"]],
        "group": torch.distributed.get_backend() if torch.distributed.is_initialized() else None,
    }


EXPECTED = {
    "kind": ["xla", "XLA", "xla"],
    "numbers": [1, 0, 0, 1],
    "sum": 6,
    "variables": ["-O1 --model-type=transformer", "1"],
}


def test_the_states_alone(tmp_path):
    assert describe_states(tmp_path) == EXPECTED | {"group": None}


def test_the_states_start_an_xla_group_under_torchrun(tmp_path):
    torchrun(1, "-m", __name__, tmp_path)
    assert json.loads((tmp_path / "states.json").read_text()) == EXPECTED | {"group": "xla"}


def test_torch_xla_loads_our_xser_files(tiny_checkpoint):
    whole = load_file(tiny_checkpoint() / "model.safetensors")
    shards = sorted(tiny_checkpoint(layout=neuronpar.Neuron(tp=2)).glob("shards/model/*_pp_rank_00.pt"))
    assert len(shards) == 2
    for rank, path in enumerate(shards):
        loaded = serialization.load(str(path))
        for name, axis in [("model.embed_tokens.weight", 0), ("model.layers.1.mlp.down_proj.weight", 1)]:
            assert loaded[name].dtype == torch.bfloat16
            assert torch.equal(loaded[name], whole[name].chunk(2, axis)[rank])
        plain = tiny_checkpoint(layout=neuronpar.Neuron(tp=2, xser=False)) / "shards/model" / path.name
        torch.testing.assert_close(loaded, torch.load(plain), rtol=0, atol=0)


if __name__ == "__main__":
    Path(sys.argv[1], "states.json").write_text(json.dumps(describe_states(sys.argv[1])))
