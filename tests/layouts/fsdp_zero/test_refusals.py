"""FSDP's and DeepSpeed's checkpoints that are damaged, mixed up or of a kind that is not read."""

import os
import shutil
import zipfile

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.formats import torchzip
from tests.layouts.fsdp_zero.cases import (
    LORA,
    OPTIM,
    ROOT,
    STATES,
    TRAINER,
    VERL,
    ZERO2,
    ZERO3,
    config_of,
    flags,
)
from tests.support.folders import (
    damage,
    load,
)

pytestmark = pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")


@pytest.mark.parametrize(
    ("case", "file"),
    [
        (TRAINER, "pytorch_model_fsdp_0/__1_0.distcp"),
        (TRAINER, "pytorch_model_fsdp_0/.metadata"),
        (VERL, "model_world_size_3_rank_0.pt"),
        (VERL, "model_world_size_3_rank_2.pt"),
        (ZERO3, OPTIM.format(0)),
        (ZERO3, OPTIM.format(2)),
        (ZERO3, STATES.format(0)),
        (ZERO3, STATES.format(1)),
    ],
)
def test_a_missing_file_is_named(cli, copy, out, case, file):
    ((folder := copy(case)) / file).unlink()
    cli.refuses(folder, out, *flags(case), naming=[os.path.basename(file)])
    with pytest.raises(npar.CheckpointError, match=os.path.basename(file)):
        npar.inspect(folder, config_of(case))


@pytest.mark.parametrize(
    ("case", "target", "source", "naming"),
    [
        (ZERO3, OPTIM.format(1), LORA / "sharded" / OPTIM.format(1), "different runs"),
        (ZERO3, OPTIM.format(3), ZERO3 / "sharded" / OPTIM.format(2), "more ranks"),
        (ZERO3, OPTIM.format(1), ZERO2 / "sharded" / OPTIM.format(1), "different stages"),
        (ZERO3, STATES.format(1), LORA / "sharded" / STATES.format(1), "rank_1_mp_rank_00_model_states.pt"),
        (ZERO2, OPTIM.format(1), ZERO2 / "sharded" / OPTIM.format(0), "renamed"),
        (
            VERL,
            "model_world_size_3_rank_1.pt",
            VERL / "sharded/model_world_size_3_rank_0.pt",
            "a copy of another",
        ),
    ],
)
def test_a_file_from_elsewhere_is_refused(cli, copy, out, case, target, source, naming):
    shutil.copyfile(source, (folder := copy(case)) / target)
    cli.refuses((folder / target).parent, out, naming=[naming])


def replace_once(path, old, new):
    """Edits a torch file's pickle, and leaves its archive valid."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            assert not name.endswith("data.pkl") or old in data
            archive.writestr(name, data.replace(old, new, 1) if name.endswith("data.pkl") else data)


def test_a_partition_of_the_wrong_length_is_refused(cli, copy, out):
    file = (folder := copy(ZERO3)) / OPTIM.format(1)
    saved = torchzip.read(str(file))["optimizer_state_dict"]
    (length,) = saved["fp32_flat_groups"][0].shape
    old, new = (b"M" + n.to_bytes(2, "little") + b"\x85" for n in (length, length - 1))
    for _ in range(3):  # both moments, and the masters
        replace_once(file, old, new)
    cli.refuses(folder, out, naming=[file.name, f"{length - 1:,} elements", f"{length:,}"])


def test_ranks_from_different_steps_are_refused(cli, copy, out, monkeypatch):
    monkeypatch.setenv("NEURONPAR_IGNORE_CRC", "1")
    file = (folder := copy(ZERO3)) / OPTIM.format(2)
    step = torchzip.read(str(file))["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"]
    with open(file, "r+b") as stream:
        stream.seek(step.offset)
        stream.write(np.float32(2).tobytes())
    cli.refuses(folder, out, naming=[f"{file.name} at step 2", "not parts of one checkpoint"])


@pytest.mark.parametrize("case", [TRAINER, VERL, ZERO2, ZERO3], ids=lambda case: case.name)
def test_a_flipped_bit_is_noticed(cli, copy, out, case):
    (folder := copy(case)).joinpath("model.safetensors").unlink(missing_ok=True)
    file = damage(folder, load(case / "hf")["model.layers.1.self_attn.o_proj.weight"][0])
    cli.refuses(folder, out, *flags(case), naming=[file.name])


@pytest.mark.parametrize(
    ("file", "feature"),
    [
        ("zero_pp_rank_0_mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(cli, copy, out, file, feature):
    ((folder := copy(ZERO3)) / "global_step3" / file).touch()
    cli.refuses(folder, out, naming=[file, feature])


def test_the_separate_bfloat16_optimizer_is_refused_by_name(cli, copy, out):
    replace_once((folder := copy(ZERO2)) / OPTIM.format(0), b"zero_stage", b"other_name")
    cli.refuses(folder / "global_step3", out, naming=["bfloat16 optimizer"])


def test_several_sets_of_rank_files_need_a_choice(cli, copy, out):
    ((folder := copy(VERL)) / "model_world_size_2_rank_0.pt").touch()
    assert "model_world_size_2_rank_0.pt" in cli.ok("verify", folder, VERL / "hf").err
    (folder / "fsdp_config.json").unlink()
    cli.refuses(folder, out, naming=["model_world_size_2_rank_0.pt", "model_world_size_3_rank_0.pt"])


@pytest.mark.parametrize(
    ("target", "pattern"),
    [("neuron --dp 2", "dp_rank_01_*.tensors/tensor_4.pt"), ("deepspeed", "model.norm.weight/exp_avg_sq.pt")],
)
def test_the_check_opens_every_file_of_the_optimizer(cli, out, target, pattern):
    cli.convert(ROOT / "trainer-single-qwen2-tied/sharded", out, "--optimizer", "--to", *target.split())
    assert not npar.inspect(out, check=True).faults
    (path,) = out.rglob(pattern)
    path.unlink()
    with pytest.warns(npar.CheckpointWarning, match=path.name):
        assert npar.inspect(out, check=True).faults[0] == "the optimizer's state"


def test_inspect_notices_that_the_moments_are_cut_short(cli, out):
    run = ROOT / "trainer-single-qwen2-tied/sharded"
    npar.convert(run, out, npar.DCP(), optimizer=True, fsync=False)
    assert npar.inspect(out).optimizer
    path = out / "optimizer_0/__0_0.distcp"
    os.truncate(path, path.stat().st_size - 1)
    report = npar.inspect(out)
    assert not report.optimizer and f"{path} is truncated" in " ".join(report.notes)
    result = cli("inspect", out, "--check")
    assert result.status == 1 and "missing or damaged: the optimizer's state" in result.out
    assert f"{path} is truncated" in result.err
