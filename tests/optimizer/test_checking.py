"""What `inspect --check` finds in an optimizer, and in the files that only a trainer needs to resume."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.formats import torchzip
from tests.optimizer.helpers import CASES, TRAINER, ZERO, carried, expected, source
from tests.support import reference
from tests.support.folders import edit_json, load_file, save_file

NEURON = npar.Neuron(tp=2, dp=2, padded_vocab_size=68)
WITH_VERLS_OPTIMIZER = [name for name in CASES if name.startswith("verl")]
pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("spoil", [os.remove, halve])
@pytest.mark.parametrize(
    "name",
    ["__0_1.distcp", "optimizer_0/__0_1.distcp", "optimizer_0/.metadata", "pytorch_model_fsdp_0/.metadata"],
)
def test_each_index_of_a_distributed_checkpoint_and_its_files(out, name, spoil):
    carried(TRAINER, out, "dcp")
    assert not npar.inspect(out, check=True).faults
    spoil(out / name)
    assert str(out / name) in npar.inspect(out, check=True).faults


@pytest.mark.parametrize("size", [0, 700])
def test_a_schedule_that_is_cut_short(cli, tmp_path, out, size):
    run = shutil.copytree(source(TRAINER), tmp_path / "run")
    assert cli("inspect", run, "--check").status == 0
    os.truncate(run / "scheduler.pt", size)
    result = cli("inspect", run, "--check")
    assert result.status == 1 and "scheduler.pt" in result.out
    assert "cut short" in cli.convert(run, out, "--optimizer").err


@pytest.mark.parametrize("layout", ["dcp", "deepspeed"])
@pytest.mark.parametrize(
    "name", ["scheduler.pt", "trainer_state.json", "neuronpar_run/transformers/trainer_state.json"]
)
def test_either_copy_of_a_trainers_file(cli, out, layout, name):
    carried(TRAINER, out, layout)
    assert cli("inspect", out, "--check").status == 0
    halve(out / name)
    result = cli("inspect", out, "--check")
    assert result.status == 1 and str(out / name) in result.out + result.err


def check(path, **options):
    return npar.inspect(path, check=True, **options)


def overwrite(view, value):
    """Changes a stored tensor's first element, which leaves the CRC of its archive stale."""
    with open(view.store.name, "r+b") as file:
        file.seek(view.offset)
        file.write(np.float32(value).tobytes())


@pytest.mark.parametrize(
    ("layout", "pattern", "spoil"),
    [
        ("hf", "scheduler.pt", os.remove),
        ("hf", "trainer_state.json", os.remove),
        ("dcp", "scheduler.pt", os.remove),
        ("deepspeed", "latest_universal", lambda path: os.truncate(path, 0)),
        (npar.Megatron(), "iter_*/common.pt", os.remove),
        *(
            (NEURON, pattern, spoil)
            for spoil in (os.remove, halve)
            for pattern in (
                "shards/model/*tp_rank_01*.info.pt",
                "shards/optim/dp_rank_01_tp_rank_01*.info.pt",
                "shards/optim/dp_rank_01_tp_rank_01*.tensors/tensor_3.pt",  # a step
            )
        ),
    ],
)
def test_files_that_only_the_trainer_reads(out, layout, pattern, spoil):
    carried(TRAINER, out, layout)
    assert not check(out).faults
    (path,) = out.glob(pattern)
    spoil(path)
    assert check(out).faults == [str(path)]


def test_a_universal_checkpoint_without_its_model_states(cli, out, tmp_path):
    carried(TRAINER, out, "deepspeed")
    next(out.glob("*/mp_rank_00_model_states.pt")).unlink()
    cli.refuses(out, tmp_path / "next", naming=["lacks mp_rank_00_model_states.pt"])


def test_a_deleted_optimizer_is_noted(out):
    carried(TRAINER, out)
    (out / "optimizer.pt").unlink()
    report = check(out)
    assert not report.faults and any("cannot be resumed" in note for note in report.notes)
    with pytest.raises(npar.CheckpointError, match="has no optimizer"):
        npar.inspect(out, optimizer=True)


@pytest.mark.parametrize(("name", "size"), [("generation_config.json", 10), ("tokenizer.json", 1 << 20)])
def test_a_side_file_that_is_cut_short(cli, tiny_checkpoint, tmp_path, out, name, size):
    model = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    (model / name).write_text(f'{{"text": "{"x" * size}"}}\n')
    assert not check(model).faults and not cli.convert(model, out, "--dry-run").err
    halve(model / name)
    assert check(model).faults == [str(model / name)]
    assert str(model / name) in cli.convert(model, out).err


@pytest.mark.parametrize("layout", ["hf", "dcp", "deepspeed", NEURON, npar.Megatron(tp=2)], ids=str)
def test_the_optimizers_values_in_every_layout(out, layout):
    carried(TRAINER, out, layout)
    report = npar.inspect(out, optimizer=True)
    assert not report.faults
    for name, values in expected(TRAINER).items():
        found = report.health[name]
        assert (found.least, found.most, report.tensors[name].shape) == (
            values.min(),
            values.max(),
            values.shape,
        )
        assert found.norm == pytest.approx(np.linalg.norm(values.astype(float)))


def test_a_moment_that_is_not_finite(cli, out, monkeypatch):
    monkeypatch.setenv("NEURONPAR_IGNORE_CRC", "1")
    carried(TRAINER, out)
    saved = torchzip.read(str(out / "optimizer.pt"))
    overwrite(saved["state"][0]["exp_avg_sq"], np.inf)
    assert cli("inspect", out, "--check").status == 0
    result = cli("inspect", out, "--optimizer")
    assert (
        result.status == 1
        and "model.embed_tokens.weight:exp_avg_sq: 1 infinity, first at [0, 0]" in result.out
    )


def test_a_master_that_is_not_its_weights(out, monkeypatch):
    monkeypatch.setenv("NEURONPAR_IGNORE_CRC", "1")
    carried(TRAINER, out, npar.Neuron(xser=False))
    (path,) = out.glob("shards/optim/*.pt")
    overwrite(torchzip.read(str(path))["sharded_master_weights"][0], 7)
    report = check(out, optimizer=True)
    assert report.faults == ["the optimizer's state"] and "do not round" in report.warnings[0]


@pytest.fixture
def set_steps(monkeypatch):
    monkeypatch.setenv("NEURONPAR_IGNORE_CRC", "1")
    return overwrite_steps


def overwrite_steps(paths, step):
    for path in paths:
        saved = torchzip.read(str(path))
        for state in saved.get("base_state", saved["state"]).values():
            overwrite(state["step"], step)


@pytest.mark.parametrize("pattern", ["dp_rank_01_*.pt", "*tp_rank_01_pp_rank_01.pt"])
def test_a_neuron_rank_from_an_earlier_save_is_refused(cli, out, tmp_path, set_steps, pattern):
    carried(TRAINER, out, replace(NEURON, pp=2, xser=False))
    set_steps(out.glob(f"shards/optim/{pattern}"), 1)
    cli.refuses(
        out, tmp_path / "next", "--optimizer", naming=["at step 1, so they are not parts of one checkpoint"]
    )
    assert check(out).faults == ["the optimizer's state"]


def test_a_neuron_stage_from_an_earlier_save_is_warned_of(out, set_steps):
    carried(TRAINER, out, npar.Neuron(pp=2, xser=False))
    set_steps(out.glob("shards/optim/*pp_rank_01.pt"), 1)
    assert "stage 1 is at step 1" in check(out).warnings[0]
    with pytest.warns(npar.CheckpointWarning, match="pp_rank_01 are from an earlier save"):
        npar.open_checkpoint(out, state="exp_avg")


@pytest.mark.skipif(not WITH_VERLS_OPTIMIZER, reason="needs NEURONPAR_REFERENCE")
@pytest.mark.parametrize("name", WITH_VERLS_OPTIMIZER)
def test_an_fsdp_rank_from_an_earlier_save_is_refused(cli, tmp_path, out, set_steps, name):
    run = shutil.copytree(source(name), tmp_path / "run")
    set_steps(run.rglob("optim_*_rank_1.pt"), 1)
    cli.refuses(run, out, "--optimizer", naming=["rank_1.pt at step 1"])


@pytest.mark.skipif(not WITH_VERLS_OPTIMIZER, reason="needs NEURONPAR_REFERENCE")
@pytest.mark.parametrize("name", WITH_VERLS_OPTIMIZER)
def test_verl_needs_every_ranks_extra_state_or_none(tmp_path, name):
    run = shutil.copytree(source(name), tmp_path / "run")
    *others, last = sorted(run.glob("extra_state_*"))
    last.unlink()
    assert check(run).faults == [str(last)]
    for path in others:
        path.unlink()
    assert not check(run).faults


def test_the_files_that_go_with_an_optimizer_are_not_said_to_be_left_out(out):
    described, converted = npar.inspect(source(TRAINER)), carried(TRAINER, out)
    assert (out / "scheduler.pt").exists() and described.left_out == converted.left_out


def test_a_tensor_may_be_named_step(tmp_path):
    for index in range(2):
        save_file({"step": np.full(2, index, "f4")}, tmp_path / f"{index}.safetensors")
    assert str(npar.verify(*sorted(tmp_path.glob("*.safetensors")))).startswith("different: 1 of 1 tensor")


def test_a_negative_average_of_squares(out, monkeypatch):
    monkeypatch.setenv("NEURONPAR_IGNORE_CRC", "1")
    carried(TRAINER, out)
    overwrite(torchzip.read(str(out / "optimizer.pt"))["state"][0]["exp_avg_sq"], -1)
    report = check(out, optimizer=True)
    assert report.faults == ["the optimizer's state"] and "negative values" in report.warnings[0]


@pytest.mark.parametrize("optimizer", [False, True])
def test_a_missing_weight_is_named_though_there_is_an_optimizer(out, optimizer):
    shutil.copytree(source(TRAINER), out)
    weights = {name: x.copy() for name, x in load_file(out / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, out / "model.safetensors")
    report = check(out, optimizer=optimizer)
    assert report.faults == ["model.norm.weight"] and "config.json" not in " ".join(report.notes)
    assert "the optimizer is not read" in report.notes[-1]


def test_deepspeeds_other_steps_are_not_called_its_optimizer(out, tmp_path):
    carried(TRAINER, out, "deepspeed")
    (tag,) = out.glob("global_step*")
    shutil.copytree(tag, out / "global_step99")
    report = npar.convert(tag, tmp_path / "next", optimizer=True, dry_run=True)
    assert report.left_out["global_step99"] == "another checkpoint"


@pytest.mark.parametrize("name", ["scheduler.pt", "trainer_state.json", "optimizer.pt"])
def test_a_trainers_files_are_checked_though_its_state_cannot_be_carried(out, name):
    shutil.copytree(source(TRAINER), out)
    (out / "config.json").unlink()
    report = check(out)
    assert not report.faults and not report.optimizer
    halve(out / name)
    assert str(out / name) in check(out).faults


def test_an_optimizer_from_an_earlier_save_than_the_trainers_files(out, set_steps):
    shutil.copytree(source(TRAINER), out)
    assert not npar.inspect(out).warnings
    set_steps([out / "optimizer.pt"], 1)
    assert "the optimizer is at step 1, but" in npar.inspect(out).warnings[0]
    set_steps([out / "optimizer.pt"], 99)
    assert any("trainer_state.json is at step" in warning for warning in npar.inspect(out).warnings)


def test_files_that_are_not_a_copy_of_the_shards_beside_them(out):
    shutil.copytree(source(ZERO), out)
    assert not check(out, optimizer=True).warnings
    norm = load_file(out / "model.safetensors")["model.norm.weight"]
    weights = {name: x.copy() for name, x in load_file(out / "model.safetensors").items()}
    save_file({**weights, "model.norm.weight": norm + norm}, out / "model.safetensors")
    (warning,) = check(out, optimizer=True).warnings
    assert "another step" in warning and warning.endswith("concerns model.norm.weight")


@pytest.mark.parametrize("spoil", [os.remove, lambda path: path.write_text("global_step1")])
def test_the_trainer_needs_deepspeeds_pointer(out, spoil):
    shutil.copytree(source(ZERO), out)
    spoil(out / "latest")
    assert check(out).faults == [str(out / "latest")]
    shutil.rmtree(out / "global_step3")  # as is often done to save space
    assert not check(out).faults


def test_an_adapter_with_no_base_is_told_what_the_trainer_needs(out):
    run = reference.ROOT / "fsdp-zero/zero3-lora-w3"
    notes = " ".join(npar.convert(run / "sharded", out, optimizer=True, dry_run=True).notes)
    assert "keeps the source's 1 group. The Trainer's own has two" in notes and "--config" in notes
    npar.convert(run / "sharded", out, optimizer=True, config=run / "base")
    assert len(torchzip.read(str(out / "optimizer.pt"))["param_groups"]) == 2


def test_both_the_files_and_the_shards_beside_them_are_read(out):
    shutil.copytree(source(ZERO), out)
    report = check(out, optimizer=True)
    assert not report.faults and report.health.keys() == report.tensors.keys()
    assert {
        "model.norm.weight",
        "model.norm.weight:master",
        "model.norm.weight:exp_avg",
    } < report.health.keys()
    halve(out / "model.safetensors")
    with pytest.raises(npar.CheckpointError, match=r"model\.safetensors"):
        check(out, optimizer=True)


def test_a_trainers_state_from_a_later_save(out):
    shutil.copytree(source(TRAINER), out)
    edit_json(out / "trainer_state.json", global_step=99)
    assert "trainer_state.json is at step 99" in npar.inspect(out).warnings[0]
    shutil.copy(out / "scheduler.pt", out / "scaler.pt")  # with which steps are skipped
    assert not npar.inspect(out).warnings


def test_a_trainers_state_is_needed_under_deepspeed_too(out):
    shutil.copytree(source(ZERO), out)
    shutil.copy(source(TRAINER) / "training_args.bin", out)
    (out / "trainer_state.json").unlink()
    assert check(out).faults == [str(out / "trainer_state.json")]


def test_a_cast_is_recognized_with_an_optimizer(out):
    carried(TRAINER, out, dtype="bf16")
    assert "as if one side were a cast" in npar.verify(source(TRAINER), out, optimizer=True).notes[-1]


@pytest.mark.parametrize("options", [{"check": True}, {"fingerprint": True}, {"optimizer": True}], ids=str)
def test_the_crc_of_a_partition_that_ends_in_padding(out, options):
    shutil.copytree(source("zero3-llama-tied-frozen-w3"), out)
    (path,) = out.rglob("*zero_pp_rank_2_*optim_states.pt")
    saved = torchzip.read(str(path))["optimizer_state_dict"]
    moment = saved["optimizer_state_dict"]["state"][0]["exp_avg"]
    overwrite(moment if "optimizer" in options else saved["fp32_flat_groups"][0], 7)
    with pytest.raises(npar.CheckpointError, match="CRC-32"):
        npar.inspect(next(out.glob("global_step*")), **options)


def test_a_step_that_fails_its_crc(cli, out, tmp_path):
    shutil.copytree(source(TRAINER), out)
    overwrite_steps([out / "optimizer.pt"], 12)
    assert check(out).faults == ["the optimizer's state"]
    cli.refuses(out, tmp_path / "next", "--optimizer", naming=["optimizer.pt is damaged", "CRC-32"])
