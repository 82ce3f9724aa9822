"""What a write may remove from its destination, and what it says about the rest."""

import errno
import itertools
import os
import threading

import pytest

import neuronpar as npar
from neuronpar import storage
from neuronpar.checkpoint.destination import Destination
from tests.jobs.test_destination_model import TP2, Killed, failing
from tests.support.folders import assert_same, edit_json, load, save_file, save_parts, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return {name: name.encode() for name in names}


def test_only_the_old_checkpoint_goes_and_is_listed(cli, tiny_checkpoint):
    new, old = tiny_checkpoint(), tiny_checkpoint(seed=1)
    plant(new, "tokenizer.json")
    save_parts(old, {"first.safetensors": load(old)})
    plant(old, "special_tokens_map.json")
    mine = plant(
        old,
        "model_ema.safetensors",
        "model.safetensors.bak",
        "vocab.py",
        "reward.model",
        "tokenizer_corpus/a",
    )
    going = ["config.json", "first.safetensors", "model.safetensors.index.json", "special_tokens_map.json"]
    assert ", ".join(going) in cli.convert(new, old, "--overwrite", "--dry-run").err
    assert sorted(npar.convert(new, old, overwrite=True).replaced) == going
    assert snapshot(old) == snapshot(new) | mine


def test_optimizer_state_stays_with_a_warning(cli, tiny_checkpoint):
    old = tiny_checkpoint(seed=1, layout=npar.Neuron(tp=4))
    mine = plant(old, "shards/optim/dp_rank_00_tp_rank_00_pp_rank_00.pt")
    result = cli.convert(tiny_checkpoint(), old, "--overwrite", "--to", "neuron", "--tp", 2)
    assert "the optimizer state of other weights, in shards/optim" in result.err
    assert snapshot(old) == snapshot(tiny_checkpoint(layout=npar.Neuron(tp=2))) | mine


def test_an_adapter_does_not_take_the_place_of_a_model(cli, tiny_checkpoint, tmp_path):
    model, adapter = tiny_checkpoint(), tmp_path / "adapter"
    before = snapshot(model)
    adapter.mkdir()
    save_file({"a.lora_A.weight": load(model)["lm_head.weight"]}, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "keeps model.safetensors, which loaders" in cli.convert(adapter, model, "--overwrite").err
    assert snapshot(model).items() >= before.items()


def test_a_users_file_where_a_folder_must_go(cli, tiny_checkpoint, out):
    mine = plant(out, "shards")
    result = cli("convert", tiny_checkpoint(), out, "--to", "neuron", "--overwrite")
    assert result.status == 2 and "in the way" in result.err and snapshot(out) == mine


@pytest.mark.parametrize("inner", ["", "iter_0000007"])
@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_a_run_converted_onto_itself_keeps_its_tracker(cli, tiny_checkpoint, inner, to):
    run = tiny_checkpoint(layout=npar.Megatron())
    (run / "release").rename(run / "iter_0000007")
    (run / "latest_checkpointed_iteration.txt").write_text("7")
    (run / "config.json").unlink()
    before = snapshot(run)
    result = cli("convert", run / inner, run, "--overwrite", "--to", to)
    assert result.status == 2 and "part of the source" in result.err
    assert snapshot(run) == before


@pytest.mark.parametrize("stale", ["", '{"old": 1}'])
def test_a_finished_output_with_a_stale_side_file_is_not_resumed(cli, tiny_checkpoint, out, stale):
    model = tiny_checkpoint()
    (model / "tokenizer.json").write_text('{"new": 1}')
    cli.convert(model, out)
    assert "already holds" in cli.convert(model, out, "--resume").out
    (out / "tokenizer.json").write_text(stale)
    assert "already holds" not in cli.convert(model, out, "--resume", "--overwrite").out
    assert snapshot(out) == snapshot(model)


def test_a_dry_run_sees_that_it_could_not_write(cli, tiny_checkpoint, tmp_path, monkeypatch):
    model = tiny_checkpoint()
    monkeypatch.setattr(os, "access", lambda path, mode: path != str(tmp_path))  # root may write anywhere
    cli.refuses(model, tmp_path / "new/out", "--dry-run", naming=["read-only"])


@pytest.mark.parametrize("layout", [npar.HuggingFace(), TP2], ids=str)
def test_a_save_never_joins_one_that_was_killed_while_it_published(tiny_checkpoint, tmp_path, layout):
    steps = [tiny_checkpoint(seed=seed, num_hidden_layers=1) for seed in range(3)]
    *others, last = layout.ranks(None)

    def save(step, rank, folder):
        shard = npar.load_shard(steps[step], layout, rank)
        options = {"to": "hf", "overwrite": True, "fsync": False, "check_replicas": False}
        return npar.save_shard(shard, folder, layout, rank, steps[step], **options)

    for nth in itertools.count(1):
        folder = tiny_checkpoint(seed=0, num_hidden_layers=1)
        for rank in others:
            save(1, rank, folder)
        try:
            with failing(nth, Killed(), lasting=True):
                save(1, last, folder)
            break
        except Killed:
            pass
        assert [save(2, rank, folder).complete for rank in (*others, last)][-1]
        assert npar.verify(steps[2], folder)
    assert nth > 10


def test_the_last_of_a_processs_background_saves_wins(tiny_checkpoint, out, monkeypatch):
    first, second, go, publish = (
        tiny_checkpoint(seed=1),
        tiny_checkpoint(),
        threading.Event(),
        Destination.locked,
    )
    calls = itertools.count()
    monkeypatch.setattr(
        Destination, "locked", lambda *a, **k: (next(calls) or go.wait(0.5), publish(*a, **k))[1]
    )
    options = {"config": first, "async_save": True, "overwrite": True}
    futures = [npar.save_shard(npar.load_shard(step), out, **options) for step in (first, second)]
    assert all(future.result().complete for future in futures)
    assert_same(load(out), load(second))


def test_ranks_with_no_group_are_told_to_name_their_save(tiny_checkpoint, out):
    model, at = tiny_checkpoint(), (TP2, npar.Rank(0))
    with pytest.warns(npar.CheckpointWarning, match="save_id"):
        npar.save_shard(npar.load_shard(model, *at), out, *at, model)
    assert not npar.save_shard(
        npar.load_shard(model, *at), out, *at, model, save_id=1, overwrite=True
    ).warnings


def test_after_a_killed_save_the_advice_is_for_a_save(cli, tiny_checkpoint, monkeypatch):
    old, folder, rename = tiny_checkpoint(seed=1), tiny_checkpoint(seed=1), storage.rename
    model, moved = tiny_checkpoint(), []

    def die_after_one(source, target):
        if moved:
            raise Killed
        rename(source, target)
        moved.extend([source] if "/old/" in target else [])

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(storage, "rename", die_after_one)
        npar.save_shard(npar.load_shard(model), folder, config=model, overwrite=True)
    with pytest.raises(
        npar.CheckpointError, match=r"a save that did not finish.*neuronpar recover"
    ) as raised:
        npar.load_into(npar.load_shard(model), folder)
    assert "--resume" not in str(raised.value)
    cli.ok("recover", folder)
    assert snapshot(folder) == snapshot(old)


def test_a_store_that_cannot_delete_one_old_file_keeps_the_old_checkpoint(tiny_checkpoint, bucket, line):
    old, new, url = tiny_checkpoint(seed=1), tiny_checkpoint(), f"{bucket}/out"
    npar.convert(old, url, TP2)
    stuck = "out/shards/model/dp_rank_00_tp_rank_01_pp_rank_00.pt"
    line.fault = lambda method, path: 403 if method == "DELETE" and path.endswith(stuck) else None
    with pytest.raises(npar.OutputError, match="cannot remove"):
        npar.convert(new, url, TP2, overwrite=True)
    assert npar.verify(old, url)


def test_a_rank_waits_for_a_folder_that_it_cannot_see_yet(out, monkeypatch):
    makedirs, failures = os.makedirs, iter([errno.EEXIST, errno.ENOENT])

    def late(path, **options):
        if code := next(failures, None):
            raise OSError(code, os.strerror(code))
        makedirs(path, **options)

    monkeypatch.setattr(os, "makedirs", late)
    destination = Destination(str(out), ["shards/model/a"], (), overwrite=False, flush=False)
    destination.attach(in_place=False, patient=True)
    assert os.path.isdir(destination.path("shards/model"))


def test_the_weight_file_that_the_config_names(cli, tiny_checkpoint, out):
    model, true = tiny_checkpoint(seed=1), load(tiny_checkpoint())
    save_file(true, model / "final.safetensors")
    edit_json(model / "config.json", transformers_weights="final.safetensors")
    assert "model.safetensors" in cli.convert(model, out).err
    assert_same(load(out), true)
    assert "transformers_weights" not in (out / "config.json").read_text()


def test_files_named_like_a_tokenizers_stay_in_a_folder_with_no_model(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    plant(model, "tokenizer.json")
    planted = plant(out, "vocab.txt", "merges.txt")
    assert "keeps merges.txt, vocab.txt" in cli.convert(model, out, "--overwrite").err
    assert planted.items() <= snapshot(out).items()


def test_a_config_that_outlives_its_weights_is_named(cli, tiny_checkpoint, tmp_path):
    old = tiny_checkpoint()
    save_file({"w": load(old)["model.norm.weight"]}, tmp_path / "bare.safetensors")
    result = cli.convert(tmp_path / "bare.safetensors", old, "--overwrite")
    assert "warning: the new weights have no config.json, and the old one stays" in result.err


def test_resuming_over_another_jobs_output_says_so(cli, tiny_checkpoint, out):
    cli.convert(tiny_checkpoint(), out)
    with pytest.raises(npar.OutputError, match=r"would write other files.*--overwrite"):
        npar.convert(tiny_checkpoint(seed=1), out, resume=True)
