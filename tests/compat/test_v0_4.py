"""The 0.4 classes with no Neuron stack, on the installed transformers. tests/upstream has the comparisons."""

import copy
import dataclasses
import json
import logging
import os
import pickle
import sys
from importlib import import_module

import pytest

import neuronpar
from neuronpar.testing import clean_state
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.torch

from neuronpar.compat.optimum_neuron.v0_4 import (  # noqa: E402
    NeuronAcceleratorState,
    NeuronPartialState,
    NeuronTrainingArguments,
    TrainingNeuronConfig,
)
from tests.support.neuron_stack import NeuronStack  # noqa: E402


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NEURON_CC_FLAGS", raising=False)


def sizes(config):
    return config.tensor_parallel_size, config.pipeline_parallel_size, config.data_parallel_size


def test_a_lone_process_needs_no_group():
    args = NeuronTrainingArguments()
    assert (args.output_dir, args.world_size, args.device.type) == ("trainer_output", 1, "cpu")
    assert args.should_log and not args.trn_config.sequence_parallel_enabled
    assert not torch.distributed.is_initialized()
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        TrainingNeuronConfig(2)


@pytest.mark.parametrize("on_neuron", [False, True])
def test_the_first_config_decides_the_sizes_within_the_world(on_neuron, pretend_world, monkeypatch, caplog):
    NeuronStack(monkeypatch, 4) if on_neuron else pretend_world(4)
    with pytest.raises(neuronpar.LayoutError, match="1, 2 or 4"):
        TrainingNeuronConfig(3)
    assert sizes(TrainingNeuronConfig(2)) == sizes(TrainingNeuronConfig()) == (2, 1, 2)
    assert caplog.text == ""
    assert sizes(TrainingNeuronConfig(4)) == (2, 1, 2)
    assert "tensor_parallel_size=4 becomes 2" in caplog.text


def test_a_size_above_the_world_is_capped_and_clean_state_forgets_it(pretend_world):
    pretend_world(2)
    with clean_state():
        assert sizes(TrainingNeuronConfig(8)) == (2, 1, 1)
    assert sizes(TrainingNeuronConfig(pipeline_parallel_size=2)) == (1, 2, 1)


@pytest.mark.parametrize("generation", ["config", "optimum_neuron.v0_3", "optimum_neuron.v0_4"])
def test_a_config_of_any_generation_loads_its_ranks_share(generation, pretend_world, tiny_checkpoint):
    cls = import_module(f"neuronpar.compat.{generation}").TrainingNeuronConfig
    folder, layout = tiny_checkpoint(), neuronpar.Neuron(tp=2, pp=2, fuse_qkv=True)
    pretend_world(8, rank=5)
    config = cls(2, pipeline_parallel_size=2, fuse_qkv=True)
    assert (config.layout, config.rank, config.data_parallel_size) == (layout, neuronpar.Rank(tp=1, pp=1), 2)
    assert "lm_head.weight" in neuronpar.load_shard(folder, config.layout, config.rank)


def test_the_config_loads_what_it_saved_and_what_earlier_releases_did(pretend_world, tmp_path):
    pretend_world(4)
    config = TrainingNeuronConfig(2, True, checkpoint_dir="here", transpose_nki_inputs=False)
    assert config.to_dict()["data_parallel_size"] == 2
    assert "data_parallel_size" not in dataclasses.asdict(config)
    config.save_pretrained("saved")
    assert TrainingNeuronConfig.from_pretrained("saved") == config

    earlier = dataclasses.asdict(neuronpar.TrainingNeuronConfig(2, fuse_qkv=True))
    (tmp_path / "trn_config.json").write_text(json.dumps(earlier))
    assert TrainingNeuronConfig.from_pretrained(tmp_path) == TrainingNeuronConfig(2, fuse_qkv=True)


def test_the_parser_takes_what_transformers_5_dropped(pretend_world):
    pretend_world(16, rank=3)
    line = (
        "--output_dir out --warmup_ratio 0.1 --logging_dir logs --overwrite_output_dir --no_zero_1 "
        "--tensor_parallel_size 4 --pipeline_parallel_size 2 --per_device_train_batch_size 2 "
        '--gradient_accumulation_steps 3 --lr_scheduler_kwargs {"power":"2"} --report_to none --save_steps 20'
    )
    parser = transformers.HfArgumentParser(NeuronTrainingArguments)
    (args,) = parser.parse_args_into_dataclasses(line.split())
    assert (args.get_warmup_steps(95), args.logging_dir, args.report_to) == (10, "logs", [])
    assert (args.world_size, args.train_batch_size, args.trn_config.pipeline_parallel_num_microbatches) == (
        2,
        12,
        6,
    )
    assert args.lr_scheduler_kwargs == {"power": 2}
    assert type(args.save_steps) is int
    assert not args.optimizer_use_master_weights
    assert "--metrics_window_size" in parser.format_help()


@pytest.mark.parametrize(("release", "count"), [("release_0", 67), ("release_1", 69), ("arguments", 73)])
def test_copies_and_json(release, count, pretend_world):
    cls = import_module(f"neuronpar.compat.optimum_neuron.v0_4.{release}").NeuronTrainingArguments
    pretend_world(8)
    args = cls("out", tensor_parallel_size=2, pipeline_parallel_size=2, gradient_accumulation_steps=4)
    for other in (pickle.loads(pickle.dumps(args)), copy.deepcopy(args), dataclasses.replace(args)):
        assert type(other) is cls
        assert (other, other.trn_config, other.train_batch_size) == (args, args.trn_config, 8)
    assert dataclasses.replace(args, fuse_qkv=True).trn_config.fuse_qkv
    saved = json.loads(args.to_json_string())
    assert (len(saved), saved["optim"]) == (count, "adamw_torch")
    assert cls(**saved) == args


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"eval_strategy": "epoch"}, RuntimeError, "cannot evaluate"),
        ({"warmup_steps": 0.1}, ValueError, "use warmup_ratio"),
        ({"pipeline_parallel_num_microbatches": 0}, ValueError, "can be 1, 2 or 4"),
        ({"pipeline_parallel_num_microbatches": -2}, ValueError, "can be 1, 2 or 4"),
    ],
)
def test_a_refusal_says_what_would_work_and_settles_no_sizes(options, error, advice, pretend_world):
    pretend_world(2)
    with pytest.raises(error, match=advice):
        NeuronTrainingArguments(pipeline_parallel_size=2, per_device_train_batch_size=4, **options)
    assert sizes(TrainingNeuronConfig()) == (1, 1, 2)


def test_tokens_are_averaged_only_over_several_copies(pretend_world):
    assert not NeuronTrainingArguments(average_tokens_across_devices=True).average_tokens_across_devices
    pretend_world(2)
    assert NeuronTrainingArguments(average_tokens_across_devices=True).average_tokens_across_devices


def test_a_config_of_transformers_can_follow_it_as_in_neuron_sft_config():
    @dataclasses.dataclass
    class TaskConfig(transformers.TrainingArguments):
        model_init_kwargs: dict | None = None

        def __post_init__(self):
            raise AssertionError("upstream does not run this")

    @dataclasses.dataclass
    class NeuronTaskConfig(NeuronTrainingArguments, TaskConfig):
        pass

    args = NeuronTaskConfig("out", hub_token="secret", model_init_kwargs={"dtype": torch.bfloat16})
    saved = args.to_dict()
    assert (saved["hub_token"], saved["model_init_kwargs"]) == ("<HUB_TOKEN>", {"dtype": "bfloat16"})
    assert args.model_init_kwargs["dtype"] is torch.bfloat16
    assert (args.optim, args.per_device_train_batch_size, args.device.type) == ("adamw_torch", 1, "cpu")


def test_on_xla_the_arguments_set_no_flag_and_the_state_stays_xla(monkeypatch):
    stack = NeuronStack(monkeypatch, 8, state={"distributed_initialized": False, "torchrun": True})
    args = NeuronTrainingArguments(tensor_parallel_size=4, bf16=True, use_autocast=True)
    assert stack.calls[0] == ["init_process_group", {"backend": "xla"}]
    assert (args.device.type, os.environ["ACCELERATE_USE_AMP"]) == ("xla", "true")
    assert sys.modules["accelerate.state"].is_torch_xla_available(check_is_tpu=True)
    state = NeuronAcceleratorState("bf16", trn_config=args.trn_config, _from_accelerator=True)
    assert state.distributed_type is accelerate.DistributedType.XLA
    assert "NEURON_CC_FLAGS" not in os.environ


def describe_rank():
    NeuronPartialState().wait_for_everyone()
    args = NeuronTrainingArguments(
        pipeline_parallel_size=2, log_level_replica="error", accelerator_config={"use_configured_state": True}
    )
    accelerate.accelerator.AcceleratorState = NeuronAcceleratorState
    accelerator = accelerate.Accelerator()
    return (
        (args.process_index, args.should_save, args.should_log, args.disable_tqdm),
        logging.getLogger("optimum").level,
        accelerator.state.trn_config.rank.pp,
        accelerator.gather(torch.tensor([args.process_index])).tolist(),
    )


def test_the_last_stage_logs_and_an_accelerator_runs_over_gloo():
    assert run_on_ranks(describe_rank, 2) == [
        ((0, True, False, True), logging.ERROR, 0, [0, 1]),
        ((1, False, True, False), logging.INFO, 1, [0, 1]),
    ]
