"""The swapped config, arguments and states beside the stock ones, on seeded random inputs."""

import dataclasses
import inspect
import logging
import os
import pickle
import re
import subprocess
import sys
from contextlib import contextmanager
from enum import Enum
from importlib import import_module
from random import Random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import TorchDynamoPlugin
from standins import world
from transformers import HfArgumentParser

import neuronpar
from neuronpar.testing import clean_state

RELEASE = os.environ["NEURONPAR_UPSTREAM"]
EARLY = RELEASE < "0.4"
ARGUMENTS = "training_args" if EARLY else "trainers.training_args"
MODULE_OF = {
    "TrainingNeuronConfig": "models.training.config",
    "NeuronTrainingArguments": ARGUMENTS,
    "NeuronPartialState": "accelerate.state",
    "NeuronAcceleratorState": "accelerate.state",
    **({"Seq2SeqNeuronTrainingArguments": ARGUMENTS} if EARLY else {}),
}
OUR_ARGUMENTS = {
    "0.2.2": "arguments",
    "0.3.0": "optimum_neuron.v0_3",
    "0.4.0": "optimum_neuron.v0_4.release_0",
    "0.4.1": "optimum_neuron.v0_4.release_1",
}.get(RELEASE, "optimum_neuron.v0_4.arguments")


def find(name):
    """The class that upstream has under this name now."""
    if name in MODULE_OF:
        return getattr(import_module(f"optimum.neuron.{MODULE_OF[name]}"), name)
    return getattr(import_module("optimum.neuron"), name)


@pytest.fixture(autouse=True)
def stock(world, monkeypatch, tmp_path):
    """Imports the originals, in an empty folder, and has the group of one pass for an xla group."""
    monkeypatch.setattr(dist, "get_backend", lambda group=None: "xla")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", torch.cuda.is_bf16_supported)
    monkeypatch.chdir(tmp_path)
    find("NeuronSFTConfig")
    classes = {name: find(name) for name in MODULE_OF}
    assert all(cls.__module__.startswith("optimum.neuron") for cls in classes.values())
    with mock.patch.dict(os.environ):
        yield classes


@contextmanager
def process(place, torchrun):
    """A new process at this place. Under `torchrun` it has yet to start its group."""
    world.become(**place)
    backend = import_module("torch_xla.distributed.xla_backend")
    with clean_state(), mock.patch.dict(os.environ), pytest.MonkeyPatch.context() as patch:
        AcceleratorState._reset_state(reset_partial_state=True)
        logging.getLogger("optimum").setLevel(logging.WARNING)

        def start(**options):
            world.calls.append(("init_process_group", options))
            patch.setattr(dist, "is_initialized", lambda: True)
            patch.setattr(backend, "ProcessGroupXla", dist.ProcessGroup)

        if torchrun:
            patch.setenv("TORCHELASTIC_RUN_ID", "test")
            patch.setattr(dist, "is_initialized", lambda: False)
            patch.setattr(dist, "init_process_group", start)
        yield


def outcome(observe, case):
    """What `observe` sees and what it does to the process, or else the type of its error."""
    with process(case.place, case.torchrun):
        before = dict(os.environ)
        try:
            seen = observe(case)
        except neuronpar.LayoutError:
            return "RuntimeError"  # NxD's, for sizes that do not divide the world
        except (ValueError, RuntimeError, AssertionError, KeyError) as error:
            return type(error).__name__
        changed = {name: value for name, value in os.environ.items() if before.get(name) != value}
        # The originals add the same flags and folder again and again.
        for name, separator in (("NEURON_CC_FLAGS", None), ("PATH", os.pathsep)):
            changed[name] = set(os.environ.get(name, "").split(separator))
        return seen | {
            "environment": changed,
            "calls": [(call[0], *map(plain, call[1:])) for call in world.calls],
            "log level": logging.getLogger("optimum").level,
        }


def compare(observe, cases):
    theirs = [outcome(observe, case) for case in cases]
    with neuronpar.patch():
        for case, expected in zip(cases, theirs, strict=True):
            assert outcome(observe, case) == expected, case
    refused = sum(isinstance(one, str) for one in theirs)
    assert 0 < refused < len(cases) / 2, "the inputs should be mostly good, and some bad"


def plain(value):
    """Comparable between two runs, and between classes of the same name."""
    if dataclasses.is_dataclass(value):
        return type(value).__name__, plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return type(value).__name__, value.value
    if isinstance(value, str):
        return re.sub(r"\w{3}\d\d_\d\d-\d\d-\d\d", "TIME", value)
    return type(value).__name__, value


def draw(rng, good, bad=None):
    """Some of the good options and, now and then, one that is refused."""
    options = {name: rng.choice(values) for name, values in good.items() if rng.random() < 0.4}
    if bad and rng.random() < 0.25:
        options |= rng.choice(bad)
    return options


def somewhere(rng, has_groups=None):
    sizes = {axis: rng.choice([1, 1, 2, 4]) for axis in ("tp", "pp", "dp")}
    ranks = {f"{axis}_rank": rng.choice([0, size - 1]) for axis, size in sizes.items()}
    torchrun = rng.random() < 0.4
    has_groups = not torchrun and (rng.random() < 0.5 if has_groups is None else has_groups)
    return SimpleNamespace(
        place=sizes | ranks | {"has_groups": has_groups},
        torchrun=torchrun,
        sizes={"tensor_parallel_size": sizes["tp"], "pipeline_parallel_size": sizes["pp"]},
    )


def switches(cls, without=()):
    """Both values for each of the class's own boolean fields."""
    fields = [one for one in dataclasses.fields(cls) if isinstance(one.default, bool)]
    return {one.name: [False, True] for one in fields if one.name not in without}


def test_each_class_is_swapped_for_this_releases_own_and_restored(stock):
    registry = import_module("optimum.neuron.configuration_utils")._NEURON_CONFIG_FOR_KEY
    with neuronpar.patch() as report:
        for name, module in MODULE_OF.items():
            assert f"optimum.neuron.{module}.{name}" in report.swapped
            assert find(name).__module__.startswith("neuronpar.")
        assert find("NeuronTrainingArguments").__module__ == f"neuronpar.compat.{OUR_ARGUMENTS}"
        assert import_module("optimum.neuron").NeuronTrainingArguments is find("NeuronTrainingArguments")
        assert issubclass(find("NeuronSFTConfig"), find("NeuronTrainingArguments"))
        assert registry["TrainingNeuronConfig"] is find("TrainingNeuronConfig")
    assert {name: find(name) for name in MODULE_OF} == stock
    assert issubclass(find("NeuronSFTConfig"), stock["NeuronTrainingArguments"])


@pytest.mark.parametrize("name", MODULE_OF)
def test_parameters_and_defaults_are_the_originals(name, stock):
    def parameters(cls):
        found = inspect.signature(cls).parameters.values()
        # 0.2.2's arguments are the top-level ones, which take some later options by keyword.
        return [(p.name, p.kind, p.default) for p in found if RELEASE != "0.2.2" or p.kind != p.KEYWORD_ONLY]

    with neuronpar.patch():
        assert parameters(find(name)) == parameters(stock[name])


def test_the_command_line_is_the_originals(stock):
    def options(cls):
        return {
            flag: (
                action.type and action.type.__name__,
                action.default,
                action.nargs,
                list(action.choices or ()),
            )
            for action in HfArgumentParser(cls)._actions
            for flag in action.option_strings
        }

    with neuronpar.patch():
        ours, theirs = options(find("NeuronTrainingArguments")), options(stock["NeuronTrainingArguments"])
    assert {flag: ours[flag] for flag in (theirs if RELEASE == "0.2.2" else ours)} == theirs


def test_config(stock):
    rng = Random(0)
    good = switches(stock["TrainingNeuronConfig"]) | {
        "kv_size_multiplier": [None, 1, 2],
        "virtual_pipeline_parallel_size": [1, 2],
        "pipeline_parallel_num_microbatches": [-1, 4],
        "checkpoint_dir": [None, "a/b"],
    }
    if not EARLY:  # which takes the sizes of the groups, whatever it is given
        good |= {"tensor_parallel_size": [1, 2, 3, 128], "pipeline_parallel_size": [1, 2]}
    cases = [somewhere(rng) for _ in range(100)]
    for case in cases:
        case.options = case.sizes | draw(
            rng, good, [{"tensor_parallel_size": 0}, {"pipeline_parallel_size": -1}]
        )
        case.heads = rng.choice([1, 2, 8])

    def observe(case):
        config = find("TrainingNeuronConfig")(**case.options)
        return {
            "config": plain(config),
            "file": list(dataclasses.asdict(config)),
            "parallel": config.should_parallelize if EARLY else config.model_parallelism_enabled,
            "multiplier": config.kv_size_multiplier == 2 or config.auto_kv_size_multiplier(case.heads),
            "keys": config.checkpoint_dir or sorted(config.to_dict()),
            "a default one after it": plain(find("TrainingNeuronConfig")()),
            "replaced": plain(dataclasses.replace(config, use_xser=False)),
        }

    compare(observe, cases)


def test_the_config_has_the_layout_and_rank_of_the_process(world):
    world.become(tp=4, tp_rank=3, pp=2, pp_rank=1, dp=2)
    with neuronpar.patch():
        config = find("TrainingNeuronConfig")(4, pipeline_parallel_size=2, fuse_qkv=True)
    assert config.layout == neuronpar.Neuron(tp=4, pp=2, fuse_qkv=True)
    assert config.rank == neuronpar.Rank(tp=3, pp=1)


GOOD_ARGUMENTS = {
    "output_dir": ["out", "~/out", "resumed"],
    "resume_from_checkpoint": [None, "elsewhere"],
    "per_device_train_batch_size": [2, 4, 8],
    "gradient_accumulation_steps": [1, 3],
    "pipeline_parallel_num_microbatches": [-1, 1, 2],
    "kv_size_multiplier": [None, 2],
    "num_local_ranks_per_step": [1, 4],
    "lr_scheduler_type": ["cosine", "constant"],
    "lr_scheduler_kwargs": ['{"num_cycles": "0.5", "nested": {"on": "true"}}', {"a": 1}],
    "gradient_checkpointing_kwargs": ['{"use_reentrant": "False"}'],
    "accelerator_config": [{"split_batches": True}, '{"even_batches": "false"}', "accelerator.json"],
    "warmup_ratio": [0.0, 0.13, 1.0],
    "warmup_steps": [0, 7],
    "log_level": ["debug", "error", "passive"],
    "log_level_replica": ["warning", "passive"],
    "logging_dir": ["~/logs"],
    "logging_strategy": ["no", "epoch", "steps"],
    "logging_steps": [0.5, 1.0, 20.0],
    "save_strategy": ["no", "epoch", "steps"],
    "save_steps": [0.25, 30.0],
    "run_name": ["mine"],
    "disable_tqdm": [False, True],
    "optim": ["sgd", "adamw_torch"],
    "report_to": ["all", "none", ["none"], [], "tensorboard", ["wandb", "mlflow"]],
    "bf16": [False, True],
    "gradient_checkpointing": [False, True],
}
BAD_ARGUMENTS = [
    {"tensor_parallel_size": 0},
    {"logging_strategy": "steps", "logging_steps": 0},
    {"logging_strategy": "steps", "logging_steps": 2.5},
    {"save_strategy": "steps", "save_steps": 2.5},
    {"save_strategy": "often"},
    {"lr_scheduler_type": "reduce_lr_on_plateau"},
    {"optim": "guess"},
    {"warmup_ratio": 1.5},
    {"warmup_steps": -1},
    {"warmup_steps": 0.5},
    {"dataloader_prefetch_factor": 2},
    {"accelerator_config": {"use_configured_state": True}},
    {"accelerator_config": dict},
    {"pipeline_parallel_num_microbatches": 5},
    *([{"fp16": True}, {"fsdp": "full_shard"}, {"neuron_cc_optlevel": 4}] if EARLY else []),
    *([] if EARLY else [{"do_eval": True}, {"eval_strategy": "steps"}, {"log_level": "loud"}]),
]
MEMBERS = (
    "world_size", "train_batch_size", "process_index", "local_process_index", "should_save", "should_log",
    "device", "framework", "default_optim", "trn_config",
    *(("dp_size", "place_model_on_device") if EARLY else ()),
)  # fmt: skip


@pytest.mark.parametrize(
    "name", ["NeuronTrainingArguments", "Seq2SeqNeuronTrainingArguments" if EARLY else "NeuronSFTConfig"]
)
def test_arguments(name, stock, tmp_path):
    for step in (2, 10):
        (tmp_path / f"resumed/checkpoint-{step}").mkdir(parents=True)
    (tmp_path / "accelerator.json").write_text('{"non_blocking": true}')
    rng = Random(name)
    if EARLY:
        mixin = import_module(f"optimum.neuron.{ARGUMENTS}").NeuronTrainingArgumentsMixin
        good = switches(mixin) | {"half_precision_backend": ["xla", "amp"], "neuron_cc_optlevel": [1, 3]}
    else:
        good = switches(stock["NeuronTrainingArguments"], ("do_eval", "average_tokens_across_devices"))
    cases = [somewhere(rng, has_groups=None if EARLY else True) for _ in range(100)]
    for case in cases:
        case.options = case.sizes | draw(rng, good | GOOD_ARGUMENTS, BAD_ARGUMENTS)
        case.options["per_device_eval_batch_size"] = 8
        case.configured = not EARLY and not case.torchrun and rng.random() < 0.2
    names = [one.name for one in dataclasses.fields(find(name))]

    def observe(case):
        options = pickle.loads(pickle.dumps(case.options))
        if case.configured:
            find("NeuronPartialState")()
            options["accelerator_config"] = {"use_configured_state": True}
        args = find(name)(**options)
        saved, sanitized = args.to_dict(), args.to_sanitized_dict()
        return {
            **{name: plain(getattr(args, name)) for name in (*names, *MEMBERS)},
            "saved": plain({name: saved[name] for name in names if name in saved}),
            "sanitized": plain({name: sanitized[name] for name in names if name in sanitized}),
            "the rest of it": sorted(sanitized.keys() - saved.keys()),
            "level": args.get_process_log_level(),
            "warm-up": args.get_warmup_steps(101),
            "state": type(args.distributed_state).__name__,
            "states kept": bool(PartialState._shared_state),
        }

    compare(observe, cases)


STATE = (
    "backend", "device", "debug", "distributed_type", "num_processes", "process_index", "local_process_index",
    "fork_launched", "is_main_process",
)  # fmt: skip


def test_states():
    rng = Random(0)
    good = {"mixed_precision": ["no", "bf16", "BF16"], "trn_config": [True]}
    bad = [{"mixed_precision": "fp8"}, {"_from_accelerator": False}]
    if EARLY:
        good["autocast_backend"] = ["xla", "amp"]
        bad.append({"autocast_backend": "apex"})
    if RELEASE != "0.2.2":
        bad += [{"_use_sagemaker_dp": False}, {"_use_sagemaker_dp": True}]
    variables = {
        "ACCELERATE_USE_AMP": ["true"],
        "ACCELERATE_MIXED_PRECISION": ["bf16"],
        "ACCELERATE_DEBUG_MODE": ["1"],
        "FORK_LAUNCHED": ["1"],
        "NEURON_CC_FLAGS": ["--auto-cast=all -O1"],
        "OPTIMUM_NEURON_COMMON_FLAGS_MODEL_TYPE": ["transformer"],
    }
    cases = [somewhere(rng) for _ in range(100)]
    for case in cases:
        case.options = {"_from_accelerator": True} | draw(rng, good, bad)
        if RELEASE == "0.2.2" or rng.random() < 0.5:
            case.options["dynamo_plugin"] = TorchDynamoPlugin()
        case.variables = draw(rng, variables)
        case.later = draw(rng, {}, [{"mixed_precision": "bf16"}, {"cpu": True}])

    def observe(case):
        os.environ.update(case.variables)
        options = dict(case.options)
        if "trn_config" in options:
            options["trn_config"] = find("TrainingNeuronConfig")(**case.sizes)
        state = find("NeuronAcceleratorState")(**options)
        partial = find("NeuronPartialState")()
        partial.wait_for_everyone()
        autocast = {"autocast_backend": state.autocast_backend} if EARLY else {}
        again = find("NeuronAcceleratorState")(**case.later, **autocast)
        own = ("mixed_precision", "trn_config", "dynamo_plugin", "deepspeed_plugin", "ipex_plugin", *autocast)
        return {
            "partial": {name: plain(getattr(partial, name)) for name in STATE},
            "accelerator": {name: plain(getattr(again, name)) for name in (*STATE, *own)},
            "has autocast": hasattr(state, "autocast_backend"),
        }

    compare(observe, cases)


def test_its_own_accelerator_runs_on_the_swapped_classes(world):
    world.become(tp=2, tp_rank=1, dp=4, dp_rank=1)
    with neuronpar.patch():
        args = find("NeuronTrainingArguments")("out", tensor_parallel_size=2)
        autocast = (
            {"mixed_precision": "bf16", "autocast_backend": "amp"}
            if EARLY
            else {"mixed_precision_config": "AUTOCAST_BF16"}
        )
        accelerator = find("NeuronAccelerator")(trn_config=args.trn_config, **autocast)
        theirs = import_module("optimum.neuron.accelerate.accelerator")
        assert type(accelerator.state) is find("NeuronAcceleratorState")
        assert accelerator.state.trn_config is args.trn_config
        kind = theirs.NeuronDistributedType.MODEL_PARALLELISM if EARLY else theirs.DistributedType.XLA
        assert accelerator.distributed_type is kind
        assert (accelerator.process_index, accelerator.autocast_handler.enabled) == (3, True)
        assert list(accelerator.prepare_data_loader(torch.utils.data.DataLoader(range(8))).sampler) == [1, 5]


SFT_FIELDS = """
import dataclasses, pickle, sys
import torch.distributed as dist
from standins import world
import neuronpar

neuronpar.patch()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.get_backend = lambda group=None: "xla"
world.become(tp=2, dp=2)
from optimum.neuron import NeuronSFTConfig

args = NeuronSFTConfig("out", tensor_parallel_size=2, packing=True, logging_dir="logs")
fields = [one.name for one in dataclasses.fields(args) if not one.kw_only]
with open(sys.argv[1], "wb") as file:
    pickle.dump((fields, args.to_dict(), type(args.trn_config).__module__), file)
"""


def test_sft_config_is_the_same_whether_patch_comes_before_its_import_or_after(world):
    def make():
        return find("NeuronSFTConfig")("out", tensor_parallel_size=2, packing=True, logging_dir="logs")

    world.become(tp=2, dp=2)
    original = make()
    with neuronpar.patch():
        after = make()
        assert pickle.loads(pickle.dumps(after)).trn_config == after.trn_config
        saved = after.to_dict()
    subprocess.run([sys.executable, "-c", SFT_FIELDS, "before.pickle"], check=True)
    with open("before.pickle", "rb") as file:
        fields, saved_before, config_module = pickle.load(file)
    assert config_module == type(after.trn_config).__module__ != type(original.trn_config).__module__
    assert fields == [one.name for one in dataclasses.fields(original)]
    assert {name: saved_before[name] for name in saved} == saved == original.to_dict()


def test_arguments_that_the_original_pickled_load_as_ours(world):
    world.become(tp=2, dp=4)
    original = find("NeuronTrainingArguments")("out", tensor_parallel_size=2)
    pickled, expected = pickle.dumps(original), (original.train_batch_size, original.learning_rate)
    with neuronpar.patch():
        args = pickle.loads(pickled)
        assert (args.train_batch_size, args.learning_rate) == expected
        assert (args.trn_config.layout.tp, args.trn_config.data_parallel_size) == (2, 4)


@pytest.mark.releases("0.4")
@pytest.mark.parametrize(
    ("place", "options", "error"),
    [
        ({"tp": 2, "has_groups": False}, {"tensor_parallel_size": 2}, AssertionError),
        ({"dp": 2}, {"average_tokens_across_devices": True}, AttributeError),
        ({"pp": 2}, {"pipeline_parallel_size": 2, "per_device_train_batch_size": 4}, ValueError),
    ],
)
def test_arguments_that_only_the_original_fails_on(place, options, error, world):
    world.become(**place)
    with pytest.raises(error):
        find("NeuronTrainingArguments")("out", **options)
    with neuronpar.patch():
        args = find("NeuronTrainingArguments")("out", **options)
    assert {name: getattr(args, name) for name in options} == options


@pytest.mark.releases("0.4")
def test_only_the_swapped_config_loads_what_it_saved():
    def round_trip():
        config = find("TrainingNeuronConfig")(use_xser=False)
        return type(config).from_dict(config.to_dict()) == config

    with pytest.raises(TypeError, match="data_parallel_size"):
        round_trip()
    with neuronpar.patch():
        assert round_trip()
