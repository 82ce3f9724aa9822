import copy
import dataclasses
import json
import math
import pickle
from unittest import mock

import pytest

import neuronpar
from tests.support.ranks import run_on_ranks
from tests.support.vectors import check_vector, plain_fields, vectors

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

from neuronpar import TrainingNeuronConfig  # noqa: E402
from tests.support.neuron_stack import NeuronStack  # noqa: E402


def replay(given, stack=None):
    config = TrainingNeuronConfig(*given.get("args", ()), **given["kwargs"])
    if "state" in given:
        return {"calls": stack.calls}
    if "call" not in given:
        return {
            "fields": plain_fields(config),
            "checkpoint_dir_is_path": hasattr(config.checkpoint_dir, "parent"),
            "should_parallelize": config.should_parallelize,
        }
    result = getattr(config, given["call"]["method"])(*given["call"]["args"])
    if isinstance(result, dict):
        del result["optimum_neuron_version"], result["neuronxcc_version"]
    return {"result": result}


def fitting_world(given):
    names = [field.name for field in dataclasses.fields(TrainingNeuronConfig)]
    values = dict(zip(names, given.get("args", ()), strict=False)) | given["kwargs"]
    sizes = [values.get(f"{axis}_parallel_size") for axis in ("tensor", "pipeline")]
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)


@pytest.mark.parametrize("case", vectors("config"))
def test_vector_on_the_neuron_stack(case, monkeypatch):
    stack = NeuronStack(monkeypatch, fitting_world(case["input"]), state=case["input"].get("state"))
    check_vector(case, lambda given: replay(given, stack))


@pytest.mark.parametrize("case", vectors("config", lambda given: "state" not in given))
def test_vector_on_torch_distributed(case, pretend_world):
    pretend_world(fitting_world(case["input"]))
    check_vector(case, replay)


def test_only_a_config_that_parallelizes_needs_a_process_group():
    config = TrainingNeuronConfig()
    assert (config.data_parallel_size, config.data_parallel_rank) == (1, 0)
    assert not config.model_parallelism_enabled
    assert not torch.distributed.is_initialized()
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 6"):
        TrainingNeuronConfig(2, pipeline_parallel_size=3)


@pytest.mark.parametrize("on_neuron", [False, True])
def test_a_world_that_does_not_divide_is_refused(on_neuron, pretend_world, monkeypatch):
    NeuronStack(monkeypatch, 12) if on_neuron else pretend_world(12)
    with pytest.raises(neuronpar.LayoutError, match=r"12 processes.*multiple of 8.*1, 2, 3, 4, 6 or 12"):
        TrainingNeuronConfig(4, pipeline_parallel_size=2)


def test_groups_follow_nxds_order(pretend_world):
    # NxD reshapes the ranks to [pp, dp, tp].
    pretend_world(32, rank=21)
    config = TrainingNeuronConfig(8, pipeline_parallel_size=2)
    members = {
        a: torch.distributed.get_process_group_ranks(config.process_group(a)) for a in ("tp", "pp", "dp")
    }
    assert members == {"tp": list(range(16, 24)), "pp": [5, 21], "dp": [21, 29]}
    assert (config.data_parallel_size, config.data_parallel_rank) == (2, 0)
    assert dataclasses.replace(config).process_group("tp") is config.process_group("tp")
    with pytest.raises(ValueError, match="'tp', 'pp' or 'dp'"):
        config.process_group("ep")


def gather_over_groups():
    seen = []
    for tp, pp in [(2, 2), (2, 1), (1, 2), (1, 1)]:
        config = TrainingNeuronConfig(tp, pipeline_parallel_size=pp)
        for axis in ("tp", "pp", "dp"):
            group = config.process_group(axis)
            ranks = [None] * group.size()
            torch.distributed.all_gather_object(ranks, torch.distributed.get_rank(), group=group)
            seen.append(ranks)
    return seen


def test_groups_carry_data_on_gloo():
    assert run_on_ranks(gather_over_groups, 4)[2] == [
        *([2, 3], [0, 2], [2]),
        *([2, 3], [2], [0, 2]),
        *([2], [0, 2], [2, 3]),
        *([2], [2], [0, 1, 2, 3]),
    ]


def test_groups_that_nxd_has_are_used_only_at_their_own_sizes(monkeypatch):
    NeuronStack(monkeypatch, 8)
    assert TrainingNeuronConfig(4).process_group("dp") == "NxD's data-parallel group"
    other = TrainingNeuronConfig(2)
    with pytest.raises(neuronpar.LayoutError, match=r"config has tp=2.*earlier with tp=4"):
        other.process_group("dp")


def test_it_gives_its_layout_and_this_processs_rank(pretend_world):
    assert (TrainingNeuronConfig().layout, TrainingNeuronConfig().rank) == (
        neuronpar.Neuron(),
        neuronpar.Rank(),
    )
    pretend_world(32, rank=29)
    config = TrainingNeuronConfig(
        8, kv_size_multiplier=4, pipeline_parallel_size=2, virtual_pipeline_parallel_size=3, use_xser=False,
        fuse_qkv=True,
    )  # fmt: skip
    assert config.layout == neuronpar.Neuron(
        tp=8, pp=2, vpp=3, fuse_qkv=True, kv_size_multiplier=4, xser=False
    )
    assert (config.rank, config.data_parallel_rank) == (neuronpar.Rank(tp=5, pp=1), 1)


def test_on_the_neuron_stack_the_rank_is_nxds(monkeypatch):
    NeuronStack(monkeypatch, 8, rank=5)
    assert TrainingNeuronConfig(4, pipeline_parallel_size=2).rank == neuronpar.Rank(tp=2, pp=1)


@pytest.mark.parametrize(
    ("sizes", "advice"),
    [
        ({"tensor_parallel_size": 8}, "tp can be 1, 2, 4, 7, 14 or 28"),
        ({"tensor_parallel_size": 14, "kv_size_multiplier": 2}, "kv_size_multiplier can be 7"),
        ({"pipeline_parallel_size": 8}, "can be at most 4"),
    ],
)
def test_check_names_the_sizes_that_would_work(sizes, advice, pretend_world):
    model = pytest.importorskip("transformers").Qwen2Config(
        num_attention_heads=28, num_key_value_heads=4, num_hidden_layers=4, hidden_size=3584,
        intermediate_size=28 * 64, vocab_size=28 * 1024,
    )  # fmt: skip
    pretend_world(56)
    TrainingNeuronConfig(14, pipeline_parallel_size=2).check(model)
    with pytest.raises(neuronpar.LayoutError, match=advice):
        TrainingNeuronConfig(**sizes).check(model)


def test_copies_are_equal_and_set_nothing_up(monkeypatch):
    stack = NeuronStack(monkeypatch, 8)
    config = TrainingNeuronConfig(8, checkpoint_dir="here")
    stack.calls.clear()
    stack.has_groups = False
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    assert stack.calls == []
    assert dataclasses.replace(config, use_xser=False) != config
    assert len(stack.calls) == 1
    with pytest.raises(TypeError):
        hash(config)


def test_the_later_keyword_is_kept_but_is_no_field(tmp_path):
    config = TrainingNeuronConfig(transpose_nki_inputs=False, checkpoint_dir="here")
    assert TrainingNeuronConfig().transpose_nki_inputs is True
    assert "transpose_nki_inputs" not in dataclasses.asdict(config)
    config.save_pretrained(tmp_path / "new")
    loaded = TrainingNeuronConfig.from_pretrained(tmp_path / "new")
    assert (loaded, loaded.transpose_nki_inputs) == (config, False)
    assert json.loads((tmp_path / "new/neuron_config.json").read_text())["checkpoint_dir"] == "here"


def test_a_dataclass_can_extend_it():
    @dataclasses.dataclass
    class Mine(TrainingNeuronConfig):
        extra: int = 0

        def __post_init__(self):
            super().__post_init__()
            self.extra += 1

    assert Mine(extra=1, checkpoint_dir="a/b").extra == 2


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"optimum_neuron_version": "0.0"}, ValueError),
        ({"neuronxcc_version": "0.0"}, RuntimeError),
        ({"_serialized_key": "NxDNeuronConfig"}, AssertionError),
    ],
)
def test_a_dict_from_elsewhere_is_refused(change, error, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0")
    saved = TrainingNeuronConfig().to_dict()
    assert TrainingNeuronConfig.from_dict(saved) == TrainingNeuronConfig()
    with pytest.raises(error):
        TrainingNeuronConfig.from_dict(saved | change)
    with pytest.raises(ValueError, match="has no"):
        TrainingNeuronConfig.from_dict({key: saved[key] for key in saved.keys() - change.keys()})


def test_a_missing_or_damaged_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        TrainingNeuronConfig.from_pretrained(tmp_path)
    (tmp_path / "neuron_config.json").write_text("{")
    with pytest.raises(OSError, match="not JSON"):
        TrainingNeuronConfig.from_pretrained(tmp_path)


def test_push_to_hub_uploads_the_file(monkeypatch):
    hub = mock.create_autospec(pytest.importorskip("huggingface_hub").HfApi)
    monkeypatch.setattr("huggingface_hub.HfApi", hub)
    sent = {}
    hub().upload_file.side_effect = lambda **call: sent.update(call, text=call["path_or_fileobj"].read_text())
    TrainingNeuronConfig(use_xser=False).push_to_hub("me/model", private=True)
    hub().create_repo.assert_called_once_with("me/model", private=True, exist_ok=True)
    assert (sent["path_in_repo"], json.loads(sent["text"])["use_xser"]) == ("neuron_config.json", False)


def test_from_pretrained_reads_a_checkpoints_trn_config(tiny_checkpoint, pretend_world):
    folder = tiny_checkpoint(layout=neuronpar.Neuron(tp=2, xser=False))
    with pretend_world(4):
        assert neuronpar.TrainingNeuronConfig.from_pretrained(folder).layout == neuronpar.Neuron(
            tp=2, xser=False
        )
