"""Neuron layouts that cannot work, and shard folders that are incomplete, mixed or of another generation."""

import shutil

import numpy as np
import pytest

import neuronpar as npar
from tests.support import reference
from tests.support.folders import assert_same, edit_json, edit_weights, flip_in_torch_file, load, load_torch

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def name(tp=0, pp=0):
    return f"dp_rank_00_tp_rank_{tp:02}_pp_rank_{pp:02}.pt"


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint(num_attention_heads=8)


@pytest.fixture
def shard(model, tmp_path):
    def shard(**options):
        npar.convert(model, tmp_path / "shards", to=npar.Neuron(**{"xser": False, **options}), fsync=False)
        (tmp_path / "shards/neuronpar.json").unlink(missing_ok=True)  # as if upstream had written it
        return tmp_path / "shards"

    return shard


@pytest.mark.parametrize(
    ("order", "kv", "queries"),
    [("tiled", [0, 1, 0, 1], [0, 4, 2, 6]), ("blocked", [0, 0, 1, 1], [0, 2, 4, 6])],
)
def test_tp_above_the_kv_head_count(model, shard, order, kv, queries):
    shards, full, at = shard(tp=4, kv_order=order), load(model), "model.layers.0.self_attn."
    for rank in range(4):
        state = load_torch(shards / "shards/model" / name(rank))
        rows = slice(4 * queries[rank], 4 * queries[rank] + 8)
        assert np.array_equal(state[at + "qkv_proj.weight_q"], full[at + "q_proj.weight"][rows])
        assert np.array_equal(state[at + "o_proj.weight"], full[at + "o_proj.weight"][:, rows])
        assert np.array_equal(state[at + "qkv_proj.weight_v"], full[at + "v_proj.weight"][4 * kv[rank] :][:4])


@pytest.mark.parametrize("order", ["tiled", "blocked"])
def test_replication_order_is_found(model, shard, order):
    shards = shard(tp=4, kv_order=order, format="nxd")
    assert npar.inspect(shards).layout.kv_order == order
    assert npar.verify(shards, model)


def test_an_order_that_cannot_be_told_is_asked_for(cli, model, shard, out):
    full = edit_weights(
        model, {n: x * 0 + 1 for n, x in load(model).items() if "k_proj" in n or "v_proj" in n}
    )
    shards = shard(tp=4, kv_order="blocked", format="nxd")
    cli.refuses(shards, out, naming=["--source-kv-order"])
    cli.convert(shards, out, "--kv-order", "blocked")
    assert_same(load(out), full)


@pytest.mark.parametrize(
    ("family", "sizes", "options", "naming"),
    [
        (
            "llama",
            {"num_attention_heads": 14, "head_dim": 2},
            ["--tp", 4],
            ["14", "tp=4", "tp can be 1 or 2"],
        ),
        ("llama", {"intermediate_size": 50}, ["--tp", 4], ["intermediate_size=50", "tp can be 1 or 2"]),
        ("llama", {}, ["--tp", 4, "--kv-size-multiplier", 3], ["kv_size_multiplier=3", "can be 2"]),
        ("llama", {}, ["--pp", 3], ["2 layers", "at most 2"]),
        ("llama", {}, ["--tp", 0], ["tp", "at least 1"]),
        ("granite", {}, ["--pp", 2], ["granite", "pp"]),
        ("mixtral", {"num_local_experts": 6}, ["--ep", 4], ["6 experts", "1, 2, 3 or 6"]),
        ("deepseek_v3", {}, [], ["deepseek_v3", "kv_up"]),
    ],
)
def test_sizes_that_do_not_divide(cli, tiny_checkpoint, out, family, sizes, options, naming):
    cli.refuses(tiny_checkpoint(family, **sizes), out, "--to", "neuron", *options, naming=naming)


def test_vocabulary_that_does_not_divide(cli, tiny_checkpoint, out):
    model = tiny_checkpoint(vocab_size=103, num_attention_heads=8)
    cli.refuses(model, out, "--to", "neuron", "--tp", 8, naming=["vocab_size=103", "104"])


@pytest.mark.parametrize(
    ("pp", "vpp", "expected"),
    [(4, 1, [[0, 1], [2, 3], [4, 5, 6], [7, 8, 9]]), (2, 2, [[0, 1, 4, 5, 6], [2, 3, 7, 8, 9]])],
)
def test_uneven_or_virtual_pipeline(tiny_checkpoint, out, pp, vpp, expected):
    model = tiny_checkpoint(num_hidden_layers=10)
    npar.convert(model, out, to=npar.Neuron(pp=pp, vpp=vpp, xser=False), fsync=False)
    states = [load_torch(out / "shards/model" / name(pp=stage)) for stage in range(pp)]
    assert [[int(key.split(".")[2]) for key in state if "o_proj" in key] for state in states] == expected
    assert npar.inspect(out).layout.vpp == vpp
    assert npar.verify(out, model)


@pytest.mark.parametrize("format", ["optimum", "nxd"])
@pytest.mark.parametrize("gone", [[(1, 1)], [(3, 0), (3, 1)], [(tp, 1) for tp in range(4)]])
def test_incomplete_rank_set(cli, shard, out, format, gone):
    shards = shard(tp=4, pp=2, format=format)
    for rank in gone:
        next(shards.rglob(name(*rank))).unlink()
    whole_stage = format == "nxd" and len(gone) == 4
    cli.refuses(shards, out, naming=["pp_rank_01" if whole_stage else name(*gone[0])])


def test_a_rank_from_another_step(cli, tiny_checkpoint, model, shard, out):
    shards = shard(tp=2)
    other = tiny_checkpoint(num_attention_heads=8, seed=1, layout=npar.Neuron(tp=2, xser=False))
    shutil.copy(other / "shards/model" / name(1), shards / "shards/model")
    cli.refuses(shards, out, naming=["layernorm.weight", name(0), name(1)])
    assert "replicas" in {difference.kind for difference in npar.verify(shards, model).differences}


def test_copies_of_a_kv_head_that_differ(cli, shard, out):
    shards = shard(tp=4)
    flip_in_torch_file(shards / "shards/model" / name(3), "data/2")
    cli.refuses(shards, out, naming=["model.layers.0.self_attn.k_proj.weight", name(1), name(3)])


@pytest.mark.parametrize(
    ("gone", "naming"),
    [
        ("done", ["did not finish"]),
        ("mp_metadata_pp_rank_1.json", ["mp_metadata_pp_rank_1.json"]),
        (f"model/{name(1)}.tensors/tensor_2.pt", ["tensor_2.pt"]),
    ],
)
def test_a_missing_file_is_named(cli, shard, out, gone, naming):
    shards = shard(tp=2, pp=2, xser=True)
    (shards / "shards" / gone).unlink()
    cli.refuses(shards, out, naming=naming)


def test_upstreams_pipeline_files_are_not_read_without_their_metadata(cli, tmp_path, out):
    shards = shutil.copytree(reference.ROOT / "neuron/llama-tp2-pp2-tied/sharded", tmp_path / "shards")
    for path in (*shards.glob("shards/*.json"), shards / "trn_config.json"):
        path.unlink()
    cli.refuses(shards, out, naming=["mp_metadata_pp_rank_0.json"])


def test_a_config_with_other_heads_of_the_same_total_size_is_refused(cli, shard, out):
    shards = shard(tp=4)
    edit_json(shards / "config.json", num_attention_heads=4, num_key_value_heads=1)
    cli.refuses(shards, out, naming=["(8, 2)", "num_attention_heads=4"])


@pytest.mark.parametrize(
    "pattern",
    [
        "tensor_parallel_shards/tp_rank_{:02}_pp_rank_00/checkpoint.pt",
        "step_7/model/dp_rank_00_ep_rank_00_tp_rank_{:02}_pp_rank_00.pt",
    ],
)
def test_file_generations_and_rank_100(tiny_checkpoint, tmp_path, pattern):
    sizes = dict.fromkeys(
        ["num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"], 101
    )
    sizes |= {"head_dim": 1, "hidden_size": 2, "num_hidden_layers": 1}
    shards = tiny_checkpoint(layout=npar.Neuron(tp=101, format="nxd", xser=False), **sizes)
    for rank in range(101):
        path = tmp_path / "old" / pattern.format(rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        (shards / "model" / name(rank)).rename(path)
    assert npar.verify(tmp_path / "old", tiny_checkpoint(**sizes))


def test_optimizer_state(cli, shard, out):
    shards = shard(tp=2)
    (shards / "shards/optim").mkdir()
    (shards / "shards/optim" / name()).write_text("never read")
    assert "a run needs it to resume" in cli.convert(shards, out, "--to", "neuron", "--tp", 4).err


@pytest.mark.parametrize("format", ["optimum", "nxd"])
def test_a_known_kv_order_is_not_overridden(cli, tiny_checkpoint, out, format):
    shards = tiny_checkpoint(layout=npar.Neuron(tp=4, format=format))
    assert "mispaired is ignored" in cli.convert(shards, out, "--source-kv-order", "mispaired").err
    assert_same(load(out), load(tiny_checkpoint()))


def test_options_that_change_nothing_are_pointed_out(cli, tiny_checkpoint, out):
    err = cli.convert(
        tiny_checkpoint(), out, "--to=neuron", "--tp=2", "--fuse-qkv", "--kv-size-multiplier=2"
    ).err
    assert "fuse_qkv changes nothing" in err and "kv_size_multiplier changes nothing" in err
