"""Saving with no process group, and so with no torch."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import HuggingFace, Megatron, Neuron, Rank
from neuronpar.jobs import save_shard
from tests.live.helpers import NORM, K, config_of, converted, files_of, ranks_of

TP2 = Neuron(tp=2, xser=False)
CASES = [
    ("llama", HuggingFace(), None),
    ("llama", Neuron(tp=2, pp=2), None),
    ("llama", Neuron(tp=4, fuse_qkv=True, xser=False), HuggingFace(max_file_size="10kB")),
    ("llama", Megatron(tp=4, pp=2), None),
    ("llama", Megatron(tp=2), HuggingFace(format="pytorch")),
    ("llama", TP2, Megatron(pp=2)),
    ("qwen3_moe", Megatron(tp=2, ep=2, etp=1, format="torch"), None),
    ("deepseek_v3", Megatron(pp=2, ep=2), None),
    ("deepseek_v3", Megatron(pp=2, ep=2), HuggingFace()),
]


def save_rank(src, dst, layout, rank, change=lambda shard: None, **options):
    shard = npar.load_shard(src, layout, rank)
    change(shard)
    return npar.save_shard(shard, dst, layout, rank, config=config_of(src), fsync=False, **options)


@pytest.fixture(scope="module")
def llama(tiny_checkpoint):
    return tiny_checkpoint()


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize(("family", "layout", "to"), CASES, ids=str)
def test_the_last_rank_completes_what_convert_writes(tiny_checkpoint, tmp_path, family, layout, to):
    options = {"num_nextn_predict_layers": 0} if family == "deepseek_v3" else {"tie_word_embeddings": True}
    src, dst = tiny_checkpoint(family, **options), tmp_path / "saved"
    *others, last = ranks_of(layout, src)[::-1]
    for rank in others:
        saved = save_rank(src, dst, layout, rank, to=to)
        assert not saved.complete and last in saved.waiting_for and rank not in saved.waiting_for
        assert [path.name for path in dst.iterdir()] == [".neuronpar-partial"]
        if to is None:
            assert not list(dst.rglob("*.safetensors")), "a rank writes its own files, and nothing twice"
    assert save_rank(src, dst, layout, last, to=to).complete
    assert files_of(dst) == converted(src, tmp_path / "converted", to or layout)


def test_ranks_may_come_at_once(llama, tmp_path):
    layout, dst = Neuron(tp=4, pp=2, xser=False), tmp_path / "saved"
    with ThreadPoolExecutor(8) as pool:
        saves = pool.map(
            lambda r: save_rank(llama, dst, layout, r, to="hf", dtype="fp32"), ranks_of(layout, llama)
        )
    assert sum(saved.complete for saved in saves) == 1
    assert files_of(dst) == converted(llama, tmp_path / "converted", "hf", dtype="fp32")


def test_unrelated_processes_finish_their_background_saves_without_torch(llama, tmp_path):
    script = (
        "import sys, neuronpar as npar; src, dst, tp = sys.argv[1:]; at = npar.Neuron(tp=2), npar.Rank(int(tp))\n"
        "npar.save_shard(npar.load_shard(src, *at), dst, *at, config=src, async_save=True, fsync=False)\n"
        "assert 'torch' not in sys.modules"
    )
    processes = [
        subprocess.Popen([sys.executable, "-c", script, llama, tmp_path / "saved", tp]) for tp in "01"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert files_of(tmp_path / "saved") == converted(llama, tmp_path / "converted", Neuron(tp=2))


def test_an_asynchronous_save_returns_with_its_own_copy(llama, tmp_path, monkeypatch, caplog):
    go, save_together = threading.Event(), save_shard.save_together
    monkeypatch.setattr(save_shard, "save_together", lambda *args: go.wait(20) and save_together(*args))
    shard = npar.load_shard(llama)
    future = npar.save_shard(shard, tmp_path / "saved", config=llama, async_save=True)
    shard[K][:] = 0
    assert not (tmp_path / "saved").exists()
    go.set()
    assert future.result().complete and npar.verify(llama, tmp_path / "saved")
    with pytest.raises(npar.OutputError, match="already exists"):
        npar.save_shard(shard, tmp_path / "saved", config=llama, async_save=True).result()


def test_padding_is_not_saved(llama, tmp_path):
    def spoil(shard):
        shard["output_layer.weight"][96:] = 7

    layout = Megatron(format="torch")
    save_rank(llama, tmp_path / "saved", layout, Rank(), spoil)
    assert files_of(tmp_path / "saved") == converted(llama, tmp_path / "converted", layout)


def test_the_old_checkpoint_lasts_until_the_new_one_is_whole(llama, tiny_checkpoint):
    old, dst = tiny_checkpoint(seed=1), tiny_checkpoint(seed=1, layout=TP2)
    with pytest.raises(npar.OutputError, match="overwrite"):
        save_rank(llama, dst, TP2, Rank(0))
    save_rank(llama, dst, TP2, Rank(0), overwrite=True)
    assert npar.verify(old, dst)
    save_rank(llama, dst, TP2, Rank(1), overwrite=True)
    assert npar.verify(llama, dst)


def test_drifted_replicas_are_refused(llama, tmp_path):
    def drift(shard):
        shard[NORM][3] += 1

    dst = tmp_path / "saved"
    save_rank(llama, dst, TP2, Rank(0))
    with pytest.raises(npar.SyncError, match=f"{NORM}: its copies differ"):
        save_rank(llama, dst, TP2, Rank(1), drift)
    assert not list(dst.iterdir())
    save_rank(llama, dst, TP2, Rank(0), check_replicas=False)
    assert save_rank(llama, dst, TP2, Rank(1), drift, check_replicas=False).complete


def test_an_abandoned_save_is_not_joined(llama, tiny_checkpoint, tmp_path):
    dst = tmp_path / "saved"
    save_rank(tiny_checkpoint(seed=1), dst, TP2, Rank(0), save_id=1)
    with pytest.raises(npar.CheckpointError, match="did not finish"):
        npar.open_checkpoint(dst)
    with pytest.raises(npar.OutputError, match="save_id 1 against 2"):
        save_rank(llama, dst, TP2, Rank(1), save_id=2)
    assert not save_rank(llama, dst, TP2, Rank(1), save_id=2, overwrite=True).complete
    assert not save_rank(llama, dst, TP2, Rank(1), save_id=2).complete  # a rank may try again
    assert save_rank(llama, dst, TP2, Rank(0), save_id=2).complete
    assert npar.verify(llama, dst)


def test_ranks_that_leave_their_group_aside_must_name_the_save(llama, tmp_path):
    with pytest.raises(TypeError, match="pass a save_id"):
        save_rank(llama, tmp_path / "shards", TP2, Rank(0), collective=False)
    assert not save_rank(llama, tmp_path / "shards", TP2, Rank(0), collective=False, save_id=7).complete
    assert save_rank(llama, tmp_path / "whole", HuggingFace(), Rank(), collective=False).complete


def test_the_config_states_the_type_that_was_saved(llama, tmp_path):
    npar.save_shard(npar.load_shard(llama, dtype="fp32"), tmp_path / "saved", config=llama)
    assert config_of(tmp_path / "saved")["dtype"] == "float32"


def test_what_does_not_fit_leaves_nothing(llama, tmp_path):
    dst = tmp_path / "saved"
    with pytest.raises(npar.LayoutError, match=f"missing: {NORM}\n.*unexpected: lora"):
        save_rank(llama, dst, TP2, Rank(0), lambda shard: shard.update(lora=shard.pop(NORM)))
    with pytest.raises(TypeError, match="config="):
        npar.save_shard({"x": np.ones(1)}, dst, TP2, Rank(0))
    assert not dst.exists()
