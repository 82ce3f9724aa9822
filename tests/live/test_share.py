"""A rank opens only what holds its share, and gets what it would from the whole checkpoint."""

import json
from dataclasses import replace
from functools import partial

import pytest

import neuronpar as npar
from neuronpar import HuggingFace, Megatron, Neuron, Rank
from neuronpar.checkpoint.open import open_contents
from neuronpar.jobs import load_shard
from neuronpar.layouts import room
from neuronpar.live.share import share_of
from neuronpar.testing import tiny_checkpoint
from tests.live.helpers import assert_same, blank, ranks_of
from tests.support.reference import ROOT

DEEPSEEK = ROOT / "bridge/deepseekv3-mtp-tp2-ep2"
SOURCES = [
    Neuron(tp=4, pp=2),
    Neuron(tp=2, pp=2, xser=False),
    Megatron(tp=2),
    Megatron(tp=2, pp=2, vpp=2, format="torch"),
    HuggingFace(max_file_size=3000),
    npar.DCP(),
]


@pytest.mark.parametrize("stored", SOURCES, ids=str)
@pytest.mark.parametrize(
    ("family", "config", "layout"),
    [
        ("llama", {"tie_word_embeddings": True}, Neuron(tp=2, pp=4)),
        ("qwen3", {}, Megatron(tp=4, pp=2)),  # whose last ranks have only padding of the vocabulary
        ("qwen3_moe", {}, Megatron(tp=2, pp=2, ep=2)),
    ],
)
def test_every_rank_gets_the_same_as_from_all_headers(tmp_path, monkeypatch, stored, family, config, layout):
    model = tiny_checkpoint(tmp_path, family, layout=stored, num_hidden_layers=4, **config)
    shards = {rank: npar.load_shard(model, layout, rank) for rank in ranks_of(layout, model)}
    for rank, shard in shards.items():
        npar.load_into(filled := blank(shard), model, layout, rank)
        assert_same(filled, shard)
    monkeypatch.setattr(load_shard, "share_of", lambda *_: None)
    for rank, shard in shards.items():
        assert_same(shard, npar.load_shard(model, layout, rank))


@pytest.mark.parametrize(
    ("stored", "most"),
    [
        (Neuron(tp=4, pp=4), 0.2),
        (HuggingFace(max_file_size=3000), 0.35),
        (Megatron(tp=4, pp=4, format="torch"), 0.55),
    ],
    ids=str,
)
def test_other_ranks_files_stay_shut(tmp_path, opened, stored, most):
    model = tiny_checkpoint(tmp_path, layout=stored, num_hidden_layers=8)
    opened.clear()
    npar.load_shard(model, Neuron(tp=4, pp=4), Rank(tp=1, pp=2))
    assert len(opened) < most * sum(path.is_file() for path in model.rglob("*"))


def test_many_experts_are_found_in_rank_folders_that_stay_shut(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(room, "_QUICK", 0)
    layout = Megatron(pp=2, ep=16, format="torch")
    model = tiny_checkpoint(tmp_path, "qwen3_moe", layout=layout, num_experts=256)
    opened.clear()
    shard = npar.load_shard(model, layout, Rank(pp=1, ep=3))
    assert sum("mp_rank" in path for path in opened) == 17  # each has a replica of the dense weights
    monkeypatch.setattr(load_shard, "share_of", lambda *_: None)
    assert_same(shard, npar.load_shard(model, layout, Rank(pp=1, ep=3)))


@pytest.mark.parametrize(
    "stored", [*SOURCES[2:3], Megatron(pp=2, ep=2, format="torch"), *SOURCES[-2:]], ids=str
)
def test_prediction_layers_are_part_of_the_last_stages_share(tmp_path, monkeypatch, stored):
    if isinstance(stored, Megatron):
        stored = replace(stored, prediction_layers=True)
    npar.convert(DEEPSEEK / "hf", tmp_path / "stored", stored, fsync=False)
    layout = Megatron(tp=2, pp=2, ep=2, prediction_layers=True)
    shards = {
        rank: npar.load_shard(tmp_path / "stored", layout, rank) for rank in ranks_of(layout, DEEPSEEK / "hf")
    }
    assert all(("mtp.layers.0.enorm.weight" in shard) == bool(rank.pp) for rank, shard in shards.items())
    assert open_contents(tmp_path / "stored", share=partial(share_of, layout, Rank(pp=1))).share.extras
    monkeypatch.setattr(load_shard, "share_of", lambda *_: None)
    for rank, shard in shards.items():
        assert_same(shard, npar.load_shard(DEEPSEEK / "hf", layout, rank))


def test_a_fault_in_the_share_is_still_refused(tmp_path):
    model = tiny_checkpoint(tmp_path, layout=HuggingFace(max_file_size=3000), num_hidden_layers=4)
    index = json.loads((model / "model.safetensors.index.json").read_text())
    (model / index["weight_map"]["model.layers.3.mlp.up_proj.weight"]).unlink()
    assert npar.load_shard(model, Neuron(pp=2), Rank(pp=0))
    with pytest.raises(npar.CheckpointError, match=r"files that are missing: .*Finish the download"):
        npar.load_shard(model, Neuron(pp=2), Rank(pp=1))
