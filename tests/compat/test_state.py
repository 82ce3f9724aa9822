import os
import sys
import time
from enum import Enum
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.torch

from neuronpar import (  # noqa: E402
    AutocastBackend,
    NeuronAcceleratorState,
    NeuronDistributedType,
    NeuronPartialState,
    TrainingNeuronConfig,
)
from tests.support.neuron_stack import NeuronStack  # noqa: E402

DistributedType = accelerate.DistributedType
set_up = partial(NeuronAcceleratorState, _from_accelerator=True)


def describe(state):
    numbers = state.num_processes, state.process_index, state.local_process_index
    return state.backend, state.distributed_type, state.device.type, *numbers


def test_a_lone_process_has_a_device_and_shares_accelerates_state():
    state = NeuronPartialState(cpu=True)
    assert describe(state) == describe(accelerate.PartialState()) == (None, "NO", "cpu", 1, 0, 0)
    state.wait_for_everyone()
    assert not torch.distributed.is_initialized()


def test_an_existing_group_is_used_whatever_its_back_end(pretend_world):
    pretend_world(6, rank=4)
    assert describe(NeuronPartialState()) == ("fake", "MULTI_CPU", "cpu", 6, 4, 4)


def test_an_existing_group_is_used_beside_torch_xla_too(pretend_world, monkeypatch):
    pretend_world(6, rank=4)
    monkeypatch.delenv("USE_TORCH_XLA")
    stack = NeuronStack(monkeypatch, 1)
    assert describe(NeuronPartialState()) == ("fake", "MULTI_CPU", "cpu", 6, 4, 4)
    assert stack.calls == []


def test_on_xla_it_makes_upstreams_calls(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    stack = NeuronStack(monkeypatch, 64, rank=33, state={"distributed_initialized": False, "torchrun": True})
    state = NeuronPartialState(cpu=True)
    assert describe(state) == ("xla", DistributedType.XLA, "xla", 64, 33, 1)
    state.wait_for_everyone()
    assert stack.calls == [
        ["init_process_group", {"backend": "xla", "init_method": "xla://"}],
        ["rendezvous", "accelerate.utils.wait_for_everyone"],
    ]
    assert accelerate.state.is_torch_xla_available(check_is_tpu=True)


@pytest.mark.parametrize("options", [{"backend": "nccl"}, {"_use_sagemaker_dp": True}])
def test_a_refused_back_end_leaves_no_state(options):
    with pytest.raises(ValueError):
        NeuronPartialState(**options)
    assert accelerate.PartialState._shared_state == {}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"_from_accelerator": True, "autocast_backend": "apex"},
        {"_from_accelerator": True, "mixed_precision": "fp8"},
    ],
)
def test_a_refused_first_call_does_not_count_as_the_setup(options, monkeypatch):
    monkeypatch.setattr("neuronpar.compat.state.is_fp8_available", lambda: False)
    with pytest.raises(ValueError):
        NeuronAcceleratorState(**options)
    assert set_up(mixed_precision="BF16").mixed_precision == "bf16"


def test_the_first_setup_decides(monkeypatch):
    NeuronStack(monkeypatch, 8)
    config = TrainingNeuronConfig(4)
    set_up("bf16", trn_config=config, autocast_backend="amp")
    state = NeuronAcceleratorState(trn_config=TrainingNeuronConfig())
    assert state.trn_config is config
    assert state.autocast_backend is AutocastBackend.AMP
    assert state.distributed_type is NeuronDistributedType.MODEL_PARALLELISM
    assert NeuronPartialState().distributed_type is NeuronDistributedType.MODEL_PARALLELISM
    assert state.deepspeed_plugin is state.ipex_plugin is None
    assert os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"] == "1"
    assert os.environ["NEURON_CC_FLAGS"].endswith("--auto-cast=none")
    for change in ({"mixed_precision": "no"}, {"autocast_backend": "xla"}, {"cpu": True}):
        with pytest.raises(ValueError):
            NeuronAcceleratorState(**change)
    state.deepspeed_plugin = None
    with pytest.raises(ValueError, match="DeepSpeed"):
        state.deepspeed_plugin = object()


def test_the_arguments_can_turn_stochastic_rounding_off(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    from neuronpar import NeuronTrainingArguments

    NeuronStack(monkeypatch, 2)
    NeuronTrainingArguments(str(tmp_path), bf16=True, stochastic_rounding_enabled=False)
    assert set_up("bf16").distributed_type is DistributedType.XLA
    assert os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"] == "0"


def test_upstreams_own_enum_members_are_returned_once_it_is_imported(monkeypatch, pretend_world):
    theirs = SimpleNamespace(
        NeuronDistributedType=Enum("Theirs", {"MODEL_PARALLELISM": "MODEL_PARALLELISM"}, type=str),
        AutocastBackend=Enum("Theirs", {"XLA": "xla", "AMP": "amp"}, type=str),
    )
    monkeypatch.setitem(sys.modules, "optimum.neuron.accelerate.utils.dataclasses", theirs)
    pretend_world(2)
    state = set_up(trn_config=TrainingNeuronConfig(2), autocast_backend=theirs.AutocastBackend.AMP)
    assert state.distributed_type is theirs.NeuronDistributedType.MODEL_PARALLELISM
    assert state.autocast_backend is theirs.AutocastBackend.AMP


def step_as_neuron_accelerator_does(folder):
    accelerate.accelerator.AcceleratorState = NeuronAcceleratorState
    accelerator = accelerate.Accelerator()
    with NeuronPartialState().local_main_process_first():
        if accelerator.is_main_process:
            time.sleep(0.2)
            (folder / "ready").touch()
        ready = (folder / "ready").exists()
    model = accelerator.prepare(torch.nn.Linear(1, 1, bias=False))
    accelerator.backward(model(torch.tensor([1.0 + 2 * accelerator.process_index])).sum())
    return describe(accelerator.state), ready, model.module.weight.grad.item()


def test_a_real_accelerator_runs_on_it_over_gloo(tmp_path):
    assert run_on_ranks(step_as_neuron_accelerator_does, 2, tmp_path) == [
        (("gloo", "MULTI_CPU", "cpu", 2, rank, rank), True, 2.0) for rank in range(2)
    ]
