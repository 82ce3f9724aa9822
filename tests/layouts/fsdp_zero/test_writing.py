"""Writing checkpoints for FSDP trainers, torchtitan and DeepSpeed."""

import os
import shutil

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import storage
from tests.layouts.fsdp_zero.cases import (
    LORA,
    ONE_OF_EACH,
    SHARDED,
    TITAN,
    TRAINER,
    VERL,
    WRITTEN,
    ZERO3,
    config_of,
)
from tests.support.folders import (
    assert_same,
    edit_json,
    edit_weights,
    load,
    load_torch,
    snapshot,
)
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")


@WRITTEN
@pytest.mark.parametrize("kind", ["llama", "mixtral", "deepseek_v3", "gpt_oss", "gpt2"])
def test_there_and_back(tiny_checkpoint, tmp_path, out, layout, kind):
    model = tiny_checkpoint(kind, dtype="fp32")
    npar.convert(model, tmp_path / "shards", layout, fsync=False)
    report = npar.convert(tmp_path / "shards", out, fsync=False)
    assert_same(load(out), load(model))
    assert report.source.layout == layout and not report.left_out.keys() - {"trainer_state.json"}


@pytest.mark.parametrize("names", ["torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "deepseek_v3"])
def test_there_and_back_under_torchtitans_names(cli, tiny_checkpoint, tmp_path, out, names, kind):
    model = tiny_checkpoint(kind, tie_word_embeddings=kind == "qwen3")
    cli.convert(model, tmp_path / "shards", "--to", "dcp", "--names", names)
    assert npar.convert(tmp_path / "shards", out).source.layout == npar.DCP(names=names)
    assert_same(load(out), load(model))


@pytest.mark.torch
@pytest.mark.parametrize(
    "case", [case for case in SHARDED if "titan" in case.name], ids=lambda case: case.name
)
def test_torchtitans_tensors_are_written_as_it_saves_them(out, case):
    torch, dcp = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    npar.convert(case / "hf", out, npar.DCP(names=f"torchtitan-0.{case.name[6]}"))
    entries = dcp.FileSystemReader(case / "sharded").read_metadata().state_dict_metadata
    weights = [key for key in entries if key.endswith(".weight")]
    theirs, ours = ({key: torch.zeros(entries[key].size) for key in weights} for _ in range(2))
    dcp.load(theirs, checkpoint_id=case / "sharded", no_dist=True)
    dcp.load(ours, checkpoint_id=out, no_dist=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_routers_bias_that_only_torchtitan_has_is_spoken_of(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint("qwen3_moe")
    npar.convert(model, tmp_path / "shards", npar.DCP(names="torchtitan-0.2"))
    assert "warning: torchtitan balanced the experts with layers.0.moe.expert_bias" in (
        cli.convert(tmp_path / "shards", out).err
    )
    assert_same(load(out), load(model))


def test_the_universal_form_holds_float32_and_experts_as_asked(cli, tiny_checkpoint, out):
    model = tiny_checkpoint("qwen3_moe", tie_word_embeddings=True)
    assert (
        '"load_universal": true' in cli.convert(model, out, "--to", "deepspeed", "--experts", "separate").err
    )
    folder = out / (out / "latest_universal").read_text() / "zero"
    written = {file.parent.name: load_torch(file)["param"] for file in folder.glob("*/fp32.pt")}
    assert_same(written, {name: x.astype("f4") for name, x in load(model).items()})
    (folder / "model.norm.weight" / "fp32.pt").unlink()
    cli.refuses(out, out.parent / "back", naming=["model.norm.weight"])


def test_what_cannot_be_written_is_refused(cli, tiny_checkpoint, out):
    cli.refuses(
        tiny_checkpoint(dtype="float64"), out, "--to", "deepspeed", naming=["float64", "--dtype fp32"]
    )
    cli.refuses(LORA / "hf", out, "--to", "dcp", naming=["--merge-adapter"])
    with pytest.raises(npar.LayoutError, match="--to dcp"):
        npar.convert(VERL / "hf", out, "fsdp")
    (folder := out.parent / "odd").mkdir()
    edit_weights(folder, {"../a.weight": np.ones(2, "f4")})
    cli.refuses(folder, out, "--to", "deepspeed", naming=["../a.weight"])


@ONE_OF_EACH
def test_hugging_face_files_do_not_replace_a_runs_shards(cli, copy, case):
    before = snapshot(folder := copy(case))
    cli.convert(case / "hf", folder, "--overwrite")
    after = snapshot(folder)
    assert {name for name in before if before[name] != after.get(name)} <= {"config.json"}


@WRITTEN
@pytest.mark.parametrize(
    "old", [npar.DCP(), npar.DCP(names="torchtitan-0.2"), npar.DeepSpeed(), ZERO3, VERL], ids=str
)
def test_overwriting_leaves_one_checkpoint_and_all_other_files(cli, tiny_checkpoint, copy, out, layout, old):
    if old in (ZERO3, VERL):
        shutil.rmtree(copy(old, "out") / "huggingface", ignore_errors=True)
    else:
        npar.convert(tiny_checkpoint(seed=1, num_hidden_layers=3), out, old)
    for folder in (out, *filter(os.path.isdir, out.iterdir())):
        (folder / "notes.txt").write_text("mine")
    staying = {name: data for name, data in snapshot(out).items() if "notes" in name or "rank_1" in name}
    npar.convert(model := tiny_checkpoint(dtype="fp32"), out, layout, overwrite=True)
    assert staying.items() < snapshot(out).items()
    cli.ok("verify", model, out)


def test_the_optimizer_of_replaced_shards_is_warned_of(cli, copy):
    ((folder := copy(TRAINER)) / "optimizer_0").mkdir(exist_ok=True)
    assert (
        "other weights, in optimizer_0" in cli.convert(TITAN / "hf", folder, "--to", "dcp", "--overwrite").err
    )


@WRITTEN
def test_a_conversion_resumes(cli, tmp_path, out, monkeypatch, layout):
    monkeypatch.setattr("neuronpar.layouts.dcp.chunks._FILE_BYTES", 9000)
    options, sink = ("--to", layout.name, "--threads", "1"), storage.sink
    with monkeypatch.context() as patch:
        fails = ("__4_0", "layers.1.mlp.up_proj")
        patch.setattr(
            storage, "sink", lambda path, size: sink(path + "/no" * any(f in path for f in fails), size)
        )
        assert cli("convert", ZERO3 / "sharded", out, *options).status == 2
    assert "keeping" in cli.convert(ZERO3 / "sharded", out, *options, "--resume").out
    cli.convert(ZERO3 / "sharded", tmp_path / "at once", *options)
    assert snapshot(out) == snapshot(tmp_path / "at once")


@pytest.mark.torch
def test_under_torchrun(tmp_path, out):
    pytest.importorskip("torch")
    torchrun(2, "-m", "neuronpar", "convert", ZERO3 / "sharded", out, "--to", "deepspeed")
    npar.convert(ZERO3 / "sharded", tmp_path / "alone", "deepspeed")
    assert snapshot(out) == snapshot(tmp_path / "alone")


@pytest.mark.parametrize(
    ("case", "layout"), [(TRAINER, "deepspeed"), (VERL, "dcp"), (ZERO3, "hf")], ids=["dcp", "verl", "zero"]
)
def test_from_and_to_object_storage(s3_server, bucket, case, layout):
    for name, data in snapshot(case / "sharded").items():
        s3_server.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"run/checkpoint-3/{name}", Body=data)
    npar.convert(f"{bucket}/run", f"{bucket}/out", layout, config=config_of(case))
    assert npar.verify(f"{bucket}/out", case / "hf")


@pytest.mark.parametrize(("stage", "start"), [(1, "mp_rank"), (2, "mp_rank"), (3, "zero_pp_rank_0_mp_rank")])
def test_the_model_states_have_one_stages_name(cli, tiny_checkpoint, out, stage, start):
    cli.convert(model := tiny_checkpoint(dtype="fp32"), out, "--to", "deepspeed", "--zero-stage", stage)
    assert [path.name for path in out.glob("*/*_model_states.pt")] == [f"{start}_00_model_states.pt"]
    assert npar.verify(model, out)


def test_every_stage_finds_the_vocabulary_that_was_grown(tiny_checkpoint, out):
    model, layout = tiny_checkpoint(vocab_size=100), npar.Neuron(pp=2)
    npar.convert(model, out, npar.DCP(), fsync=False)
    edit_json(out / "config.json", vocab_size=96)
    for rank in (npar.Rank(pp=0), npar.Rank(pp=1)):
        with pytest.warns(npar.CheckpointWarning, match="vocab_size is set to 100"):
            assert_same(npar.load_shard(out, layout, rank), npar.load_shard(model, layout, rank))
