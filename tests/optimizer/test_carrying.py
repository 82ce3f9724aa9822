"""What goes with the tensors: types, settings, the run's position and files, and what is said of the rest."""

import json
import shutil

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.formats import torchzip
from tests.optimizer.helpers import (
    BUCKETS,
    CASES,
    NEURON,
    TRAINER,
    ZERO,
    carried,
    config,
    expected,
    source,
    state,
)
from tests.support.folders import BF16, assert_same, damage, edit_json, load, read_json, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def masters(name):
    return {key.removesuffix(":master"): x for key, x in expected(name).items() if key.endswith(":master")}


def common(folder):
    return torchzip.read(str(next(folder.glob("iter_*/common.pt"))))


def test_masters_stand_in_for_the_weights_where_there_is_no_other_place(cli, tmp_path, out):
    assert not carried(BUCKETS, out).warnings
    assert_same(load(out), masters(BUCKETS))
    assert read_json(out / "config.json")["dtype"] == "float32"
    said = cli.convert(out, tmp_path / "narrow", "--optimizer", "--dtype", "bf16").err
    assert "narrowed to bfloat16" in said
    assert_same(load(tmp_path / "narrow"), load(CASES[BUCKETS] / "hf"))
    assert cli("verify", out, tmp_path / "narrow", "--optimizer").status == 1


def test_a_cast_for_megatron_keeps_the_masters(out):
    assert not carried(ZERO, out, "megatron", dtype="bf16").warnings
    assert {x.dtype for x in npar.open_checkpoint(out).values()} == {BF16}
    assert_same(state(out, ["exp_avg", "exp_avg_sq", "master"]), expected(ZERO))


def test_megatrons_run_comes_back_from_every_other_trainer(tmp_path, out):
    here = tmp_path / "hf"
    carried(BUCKETS, here)
    for layout in ("neuron", "deepspeed", "dcp"):
        npar.convert(here, here := tmp_path / layout, layout, optimizer=True)
    report = npar.convert(here, out, npar.Megatron(pp=2), optimizer=True)
    ours, theirs = common(out), common(source(BUCKETS))
    assert ours["opt_param_scheduler"] == theirs["opt_param_scheduler"]
    assert (ours["iteration"], ours["args"].state["consumed_train_samples"]) == (3, 36)
    assert npar.verify(source(BUCKETS), out, config(BUCKETS))
    assert npar.verify(source(BUCKETS), out, config(BUCKETS), optimizer=True)
    flags = "--lr 0.01 --min-lr 0.001 --weight-decay 0.1 --adam-eps 1e-08 --adam-beta1 0.9 --adam-beta2 0.95"
    assert flags in report.notes[-2] and "--bf16" in report.notes[-2] and "--finetune" not in report.notes[-2]
    assert "random-number streams are not carried" in report.notes[-1]


def test_the_trainers_schedule_is_counted_in_samples_for_megatron(out):
    carried(TRAINER, out, "megatron")
    assert common(out)["opt_param_scheduler"] == {
        "max_lr": 0.01, "min_lr": 0.0, "lr_warmup_steps": 0, "lr_decay_steps": 20, "lr_decay_style": "linear",
        "num_steps": 12,
    }  # fmt: skip


def test_a_source_that_counts_no_samples_takes_the_batch_size(cli, tmp_path, out):
    run = shutil.copytree(source(TRAINER), tmp_path / "run")
    (run / "training_args.bin").unlink()
    assert "--global-batch-size" in npar.convert(run, tmp_path / "a", "megatron", optimizer=True).warnings[0]
    said = cli.convert(run, out, "--to", "megatron", "--optimizer", "--global-batch-size", "8").err
    assert "warning" not in said and common(out)["opt_param_scheduler"]["num_steps"] == 24


def test_a_weight_that_changes_its_group_is_named(tmp_path, out):
    warnings = " ".join(carried(NEURON, out).warnings)
    assert (
        "q_norm.weight" in warnings
        and "another weight_decay" in warnings
        and "input_layernorm" not in warnings
    )
    assert "its schedule has come to 0.007:" in warnings
    assert not npar.convert(out, tmp_path / "back", npar.Neuron(tp=2), optimizer=True).warnings
    assert "dp=2" in npar.inspect(tmp_path / "back").optimizer.form


def test_frozen_weights_stay_frozen(tmp_path, out):
    name = "zero3-llama-tied-frozen-w3"
    assert "get zeros" in carried(name, out, "megatron").warnings[0]
    npar.convert(out, tmp_path / "hf", optimizer=True)
    assert_same(state(tmp_path / "hf", ["exp_avg", "exp_avg_sq", "master"]), expected(name))


def test_without_the_option_only_the_weights_go(cli, tmp_path, out):
    carried(TRAINER, tmp_path / "trained")
    assert "carried only with convert's --optimizer" in cli.convert(tmp_path / "trained", out).err
    assert sorted(snapshot(out)) == ["config.json", "generation_config.json", "model.safetensors"]
    cli.refuses(out, tmp_path / "none", "--optimizer", naming=["has no optimizer"])
    assert npar.inspect(out).optimizer is None and npar.open_checkpoint(out).step is None


@pytest.mark.parametrize("first", [npar.Neuron(dp=3), "hf", "megatron", "dcp", "deepspeed"])
@pytest.mark.parametrize("second", [{"optimizer": True}, {}])
def test_overwriting_leaves_no_state_of_the_old_weights(first, second, tmp_path, out):
    carried(BUCKETS, out, first)
    layout = npar.Neuron(dp=2) if isinstance(first, npar.Neuron) else first
    for folder in (out, tmp_path / "fresh"):
        npar.convert(source(TRAINER), folder, layout, overwrite=True, **second)
    assert snapshot(out) == snapshot(tmp_path / "fresh")


def test_a_record_says_nothing_of_a_later_step(tmp_path, out):
    carried(BUCKETS, out, "megatron")
    edit_json(out / "neuronpar_run/run.json", step=2, samples=99)
    assert npar.inspect(out).optimizer.samples == 36
    edit_json(out / "neuronpar_run/run.json", step=3, groups=7)
    with pytest.raises(npar.CheckpointError, match=r"run\.json is damaged"):
        npar.open_checkpoint(out, state="exp_avg")


def test_verify_finds_one_bit_of_a_moment(cli, tmp_path, out):
    carried(TRAINER, out, "deepspeed")
    damage(out, expected(TRAINER)["model.layers.1.mlp.up_proj.weight:exp_avg_sq"][3])
    result = cli("verify", source(TRAINER), out, "--optimizer")
    assert result.status == 1 and "up_proj.weight:exp_avg_sq: 1 element differs by up to" in result.out
    assert "first at [3, 0]" in result.out
    cli.ok("verify", source(TRAINER), out)


def test_replicas_files_that_traded_places_fail_the_proof(cli, tmp_path, out):
    carried(BUCKETS, run := tmp_path / "run", npar.Neuron(dp=2, xser=False))
    first, second = sorted((run / "shards/optim").iterdir())
    first.rename(tmp_path / "spare"), second.rename(first), (tmp_path / "spare").rename(second)
    cli.refuses(run, out, "--optimizer", naming=["do not round to their weights"])
    second.unlink()
    cli.refuses(run, out, "--optimizer", naming=["rows of the state", "not copied"])


def test_inspect_shows_the_state(cli):
    shown = cli.ok("inspect", source(BUCKETS), "--config", config(BUCKETS)).out
    assert "dp_reshardable optimizer, at step 3 after 36 samples: exp_avg, exp_avg_sq, master" in shown
    report = json.loads(cli.ok("inspect", source(ZERO), "--json").out)
    assert not any("--optimizer" in why for why in report["left_out"].values())
    assert report["optimizer"]["form"] == "ZeRO stage 2 on 3 ranks" and report["layout"]["name"] == "hf"


def test_a_state_is_read_in_part_and_masters_must_exist():
    name = "model.layers.0.self_attn.q_proj.weight"
    opened = npar.open_checkpoint(source(NEURON), state="exp_avg")
    np.testing.assert_array_equal(opened[name][3:9, 2], expected(NEURON)[f"{name}:exp_avg"][3:9, 2])
    with pytest.raises(npar.CheckpointError, match="no masters, only weights in bfloat16"):
        npar.open_checkpoint(source(NEURON), state="master")
    with pytest.raises(ValueError, match="state must be one of"):
        npar.open_checkpoint(source(NEURON), state="momentum")


def test_an_interrupted_conversion_resumes(out, tmp_path):
    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        carried(BUCKETS, out, "megatron", progress=stop)
    carried(BUCKETS, out, "megatron", resume=True)
    carried(BUCKETS, tmp_path / "fresh", "megatron")
    assert snapshot(out) == snapshot(tmp_path / "fresh")


TITANS = [name for name in CASES if "titan" in name]


@pytest.mark.skipif(not TITANS, reason="needs NEURONPAR_REFERENCE")
@pytest.mark.parametrize("name", TITANS or [None])
def test_torchtitan_gets_the_keys_that_it_saved(name, out):
    from neuronpar.formats import distcp

    carried(name, out, npar.open_checkpoint(source(name), config(name)).layout)
    ours, theirs = distcp.read(str(out)), distcp.read(str(source(name)))
    assert {key: one.shape for key, one in ours.tensors.items()} == {
        k: x.shape for k, x in theirs.tensors.items()
    }
    for key in {*theirs.objects} - {"dataloader"}:
        assert ours.object(key) == theirs.object(key), key


@pytest.mark.parametrize("kind", ["exp_avg", "exp_avg_sq"])
def test_a_universal_folder_that_lacks_one_moment_is_refused(kind, tmp_path, out):
    carried(ZERO, out, "deepspeed")
    next(out.glob(f"*/zero/model.norm.weight/{kind}.pt")).unlink()
    with pytest.raises(npar.CheckpointError, match=r"model\.norm\.weight"):
        npar.convert(out, tmp_path / "hf", optimizer=True)


def test_a_finished_run_gives_its_last_checkpoint_for_an_optimizer(tmp_path, out):
    run = shutil.copytree(config(TRAINER), tmp_path / "run")
    shutil.copytree(source(TRAINER), run / "checkpoint-3")
    assert "reading checkpoint-3" in npar.convert(run, out, optimizer=True).notes[0]
    assert npar.verify(out, source(TRAINER), optimizer=True)


def test_two_indexes_of_the_same_files_are_one_checkpoint(out):
    npar.convert(source(NEURON), out, "dcp", config=config(NEURON), optimizer=True)
    assert not any("not read" in note for note in npar.inspect(out).notes)
    shutil.copytree(out / "pytorch_model_fsdp_0", out / "pytorch_model_fsdp_1")
    (note,) = (note for note in npar.inspect(out).notes if "not read" in note)
    assert "pytorch_model_fsdp_1" in note
