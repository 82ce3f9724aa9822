import copy
import dataclasses
import json
import os
import pickle
from pathlib import Path

import pytest

import neuronpar
from tests.support.vectors import check_vector, plain_fields, vectors

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.torch

from neuronpar import NeuronPartialState, NeuronTrainingArguments  # noqa: E402
from tests.support.neuron_stack import NeuronStack  # noqa: E402

READ_BACK = (
    "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps",
    "pipeline_parallel_num_microbatches", "dp_size", "world_size", "place_model_on_device",
)  # fmt: skip


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NEURON_CC_FLAGS", raising=False)


def replay(given):
    os.environ.update(given.get("env", {}))
    for entry in given.get("output_dir_entries", ()):
        Path("out").mkdir(exist_ok=True)
        Path("out", entry).mkdir() if entry.endswith("/") else Path("out", entry).touch()
    args = getattr(neuronpar, given.get("class", "NeuronTrainingArguments"))(
        output_dir="out", **given["kwargs"]
    )
    with args.world_size_as_dp_size():
        inside = args.world_size
    return {name: getattr(args, name) for name in READ_BACK} | {
        "world_size_as_dp_size": inside,
        "trn_config": plain_fields(args.trn_config),
        "env": {
            "ACCELERATE_USE_AMP": os.environ["ACCELERATE_USE_AMP"],
            "NEURON_CC_FLAGS": os.environ["NEURON_CC_FLAGS"].split(),
        },
    }


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
@pytest.mark.parametrize("on_neuron", [False, True], ids=["torch", "neuron"])
@pytest.mark.parametrize("case", vectors("training_args"))
def test_vector(case, on_neuron, monkeypatch, pretend_world):
    given = case["input"]
    if on_neuron:
        NeuronStack(monkeypatch, given["world_size"], state=given.get("state"))
    else:
        pretend_world(given["world_size"])
    check_vector(case, replay)


def test_the_parser_takes_old_and_new_options(pretend_world):
    pretend_world(16, rank=3)
    line = (
        "--output_dir out --tensor_parallel_size 4 --pipeline_parallel_size 2 --zero_1 --no_use_xser --bf16 "
        "--use_autocast --neuron_cc_optlevel 2 --kv_size_multiplier 2 --overwrite_output_dir "
        "--metrics_window_size 7 --learning_rate 0.5"
    )
    parser = transformers.HfArgumentParser(NeuronTrainingArguments)
    (args,) = parser.parse_args_into_dataclasses(line.split())
    assert (args.dp_size, args.process_index, args.learning_rate, args.metrics_window_size) == (2, 3, 0.5, 7)
    config = args.trn_config
    assert (config.use_xser, config.kv_size_multiplier) == (False, 2)
    assert config.pipeline_parallel_use_zero1_optimizer
    assert args.half_precision_backend == "amp"
    assert os.environ["NEURON_CC_FLAGS"] == "-O2 --model-type=transformer --auto-cast=none"
    assert "--pipeline_parallel_num_microbatches" in parser.format_help()
    with pytest.raises(SystemExit):
        parser.parse_args_into_dataclasses(["--half_precision_backend", "apex"])


def test_the_bases_positional_order_is_kept():
    def positional(cls):
        return [field.name for field in dataclasses.fields(cls) if field.init and not field.kw_only]

    base = positional(transformers.TrainingArguments)
    ours = positional(NeuronTrainingArguments)
    assert ours[: len(base)] == base
    assert [name for name in ours[len(base) :] if name != "half_precision_backend"][:3] == [
        "skip_cache_push", "zero_1", "tensor_parallel_size",
    ]  # fmt: skip


def test_copies_and_json(pretend_world):
    pretend_world(4)
    args = NeuronTrainingArguments("out", tensor_parallel_size=2)
    assert isinstance(args.distributed_state, NeuronPartialState)
    for other in (pickle.loads(pickle.dumps(args)), copy.deepcopy(args)):
        assert (other.trn_config, other.dp_size) == (args.trn_config, 2)
    saved = json.loads(args.to_json_string())
    assert saved["tensor_parallel_size"] == 2
    assert "trn_config" not in saved


def test_the_world_size_flag_takes_only_booleans_and_survives_an_exception(pretend_world):
    pretend_world(4)
    args = NeuronTrainingArguments("out", tensor_parallel_size=4)
    with pytest.raises(ValueError, match="True or False"), args.world_size_as_dp_size():
        args.world_size_should_behave_as_dp_size = 1
    assert args.world_size == 4


def test_it_chains_to_another_subclass_as_trls_configs_need():
    @dataclasses.dataclass
    class TaskConfig(transformers.TrainingArguments):
        beta: float = 0.1

        def __post_init__(self):
            self.beta *= 2
            super().__post_init__()

    @dataclasses.dataclass
    class NeuronTaskConfig(NeuronTrainingArguments, TaskConfig):
        neuron_cc_flags_model_type = None

    args = NeuronTaskConfig("out", beta=1.0, zero_1=True)
    assert (args.beta, args.trn_config.pipeline_parallel_use_zero1_optimizer) == (2.0, True)
    assert "NEURON_CC_FLAGS" not in os.environ
    assert transformers.training_args.PartialState is NeuronPartialState.__base__


def test_flags_are_set_once_and_before_the_process_group(monkeypatch, tmp_path):
    (wrapper := tmp_path / "optimum/neuron/cache").mkdir(parents=True)
    monkeypatch.setattr(
        "neuronpar.compat.optimum_neuron.environment.locations", {"optimum.neuron.cache": [wrapper]}.get
    )
    path = os.environ["PATH"]
    stack = NeuronStack(monkeypatch, 2, state={"distributed_initialized": False, "torchrun": True})
    for _ in range(2):
        NeuronTrainingArguments("out", neuron_cc_optlevel=1, bf16=True, half_precision_backend="amp")
    flags = "-O1 --model-type=transformer --auto-cast=none"
    assert stack.flags_at_start == os.environ["NEURON_CC_FLAGS"] == flags
    assert [call[0] for call in stack.calls] == ["init_process_group", "initialize_model_parallel"]
    assert (os.environ["PATH"], os.environ["MALLOC_ARENA_MAX"]) == (f"{wrapper}:{path}", "64")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--optlevel=2 --x", "-O1 --x --model-type=transformer --auto-cast=none"),
        ("-O 3 --model-type unet -O2", "-O1 --model-type=transformer --auto-cast=none"),
        (
            "--auto-cast-type=bf16 --auto-cast matmult --cache_dir=/a-O2",
            "--auto-cast-type=bf16 --cache_dir=/a-O2 -O1 --model-type=transformer --auto-cast=none",
        ),
    ],
)
def test_flags_are_replaced_in_any_spelling_and_others_are_kept(before, after, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", before)
    NeuronTrainingArguments("out", neuron_cc_optlevel=1, bf16=True, use_autocast=True)
    assert os.environ["NEURON_CC_FLAGS"] == after


def test_what_the_first_release_pickled_still_loads():
    """neuronpar 0.1.0 wrote the file, as rank 1 of 4 on transformers 5. A training_args.bin holds the like."""
    saved = pickle.loads(Path(__file__).with_name("written_by_0.1.0.pickle").read_bytes())
    args, config = saved["arguments"], saved["config"]
    assert (type(args), type(args.distributed_state)) == (NeuronTrainingArguments, NeuronPartialState)
    assert (args.learning_rate, args.half_precision_backend, args.process_index, args.dp_size) == (
        0.5,
        "amp",
        1,
        2,
    )
    assert type(saved["seq2seq"]) is neuronpar.Seq2SeqNeuronTrainingArguments
    assert type(config) is type(args.trn_config) is neuronpar.TrainingNeuronConfig
    assert (config.layout.tp, config.parallelize_embeddings, config.transpose_nki_inputs) == (2, False, False)
    assert saved["enums"] == (
        neuronpar.NeuronDistributedType.MODEL_PARALLELISM,
        neuronpar.AutocastBackend.AMP,
    )
