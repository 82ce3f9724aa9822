"""Checkpoints that FSDP trainers, torchtitan, verl and DeepSpeed saved, through every job and with no torch."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.formats import torchzip
from neuronpar.layouts.deepspeed import zero
from neuronpar.layouts.deepspeed.model_states import ModelStates
from neuronpar.plan.chunked import chunks_in
from tests.layouts.fsdp_zero.cases import (
    LORA,
    ONE_OF_EACH,
    SHARDED,
    TITAN,
    TRAINER,
    VERL,
    ZERO2,
    ZERO3,
    config_of,
    flags,
)
from tests.support.folders import (
    assert_same,
    edit_json,
    edit_weights,
    load,
    load_file,
    read_json,
    save_file,
    snapshot,
)

pytestmark = pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")


@pytest.mark.parametrize("case", SHARDED, ids=lambda case: case.name)
def test_consolidate_gives_the_trainers_weights(cli, out, case):
    assert "warning" not in cli.ok("consolidate", case / "sharded", out, "--no-fsync", *flags(case)).err
    assert_same(load(out), load(case / "hf"))
    if case != LORA:
        assert read_json(out / "config.json").get("dtype", "float32") == "float32"


@ONE_OF_EACH
def test_the_reading_jobs_take_shards(out, case):
    source, config, expected = case / "sharded", config_of(case), load(case / "hf")
    assert npar.verify(source, case / "hf")
    ours, theirs = (npar.inspect(*where, fingerprint=True) for where in ((source, config), (case / "hf",)))
    assert (ours.fingerprint, ours.parameters, ours.works) == (
        theirs.fingerprint,
        theirs.parameters,
        theirs.works,
    )
    tensors = npar.open_checkpoint(source, config)
    assert_same({name: x[1:] for name, x in tensors.items()}, {name: x[1:] for name, x in expected.items()})
    state = {name: np.zeros_like(x) for name, x in expected.items()}
    npar.load_into(state, source, config=config)
    assert_same(state, expected)
    npar.convert(source, out, npar.Megatron(format="torch"), "bf16", config, fsync=False)
    narrowed = npar.open_checkpoint(out)
    assert_same(
        {n: x[...] for n, x in narrowed.items()}, {n: x.astype("bfloat16") for n, x in expected.items()}
    )


def test_nothing_imports_torch_or_numpy(tmp_path):
    script = "import sys, neuronpar; [*map(neuronpar.convert, sys.argv[1::2], sys.argv[2::2])]; print(*sys.modules)"
    paths = [path for case in (TRAINER, VERL, ZERO3) for path in (case / "sharded", tmp_path / case.name)]
    modules = subprocess.run(
        [sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True
    )
    assert not {"torch", "transformers", "numpy"} & {*modules.stdout.split()}


@pytest.mark.parametrize("case", [ZERO2, ZERO3], ids=lambda case: case.name)
def test_the_partitions_of_the_masters_are_those_of_the_moments(case):
    folder = str(case / "sharded" / "global_step3")
    saved = zero.read(folder, os.listdir(folder))
    groups = saved.groups(ModelStates(folder, os.listdir(folder), saved.stage == 3).param_shapes())
    expected = load_file(case / "optimizer.safetensors")
    for index, group in enumerate(groups):
        for name, tensor in group.tensors([saved.states(rank)[index]["exp_avg"] for rank in saved.ranks]):
            parts = (
                np.fromfile(v.store.name, "f4", np.prod(v.shape), offset=v.offset)
                for _, v in chunks_in(tensor)
            )
            assert np.concatenate(list(parts)).tobytes() == expected[f"{name}:exp_avg"].tobytes()


def test_convert_keeps_to_hugging_face_files_and_speaks_of_the_masters(cli, out):
    said = cli.convert(ZERO2 / "sharded", out).err
    assert "float32 masters" in said and "neuronpar consolidate" in said
    assert {str(x.dtype) for x in load(out).values()} == {"bfloat16"}


def test_convert_keeps_to_verls_own_export(cli, copy, tmp_path, out):
    folder = copy(VERL, "run/global_step_3/actor")
    shutil.copyfile(VERL / "hf" / "model.safetensors", folder / "huggingface" / "model.safetensors")
    export = edit_weights(folder / "huggingface", {"model.norm.weight": np.zeros(20, "f4")})
    assert "neuronpar consolidate" in cli.convert(tmp_path / "run", out).err
    assert_same(load(out), export)
    cli.ok("consolidate", tmp_path / "run", out, "--overwrite")
    assert_same(load(out), load(VERL / "hf"))


@pytest.mark.parametrize(
    ("case", "home", "inner"),
    [
        (TRAINER, "checkpoint-3", ["pytorch_model_fsdp_0", "pytorch_model_fsdp_0/__1_0.distcp"]),
        (TITAN, "checkpoint/step-3", [".metadata"]),
        (VERL, "global_step_3/actor", ["..", "model_world_size_3_rank_1.pt"]),
        (ZERO2, "checkpoint-3", ["global_step3"]),
    ],
    ids=["trainer", "torchtitan", "verl", "zero"],
)
def test_the_run_the_step_and_the_shards_all_lead_there(cli, copy, tmp_path, case, home, inner):
    folder = copy(case, f"run/{home}")
    (tmp_path / "run" / "tokenizer.json").write_text("{}")
    (folder / "zero_to_fp32.py").touch()
    if config_of(case):
        shutil.copy(config_of(case), tmp_path / "run")
    for index, source in enumerate(
        [tmp_path / "run", folder, *(os.path.normpath(folder / n) for n in inner)]
    ):
        cli.ok("consolidate", source, out := tmp_path / str(index), "--no-fsync")
        assert_same(load(out), load(case / "hf"))
        assert (out / "tokenizer.json").exists() and (out / "config.json").exists()
        assert case != ZERO2 or not (out / "zero_to_fp32.py").exists()


def test_latest_selects_the_step(cli, copy, out):
    folder = copy(ZERO3)
    (folder / "global_step9").mkdir()
    assert "not global_step9" in cli.convert(folder, out).err
    assert_same(load(out), load(ZERO3 / "hf"))


def test_a_pointer_to_deleted_shards_is_passed_over(cli, copy, out):
    shutil.rmtree((folder := copy(ZERO2)) / "global_step3")
    (folder / "latest_universal").symlink_to(folder.parent)
    assert "masters" not in cli.convert(folder, out).err


@pytest.mark.parametrize(
    ("case", "options"), [(ZERO3, ()), (ZERO3, ("--dtype", "bf16")), (TITAN, flags(TITAN))]
)
def test_consolidating_in_place_only_adds_files(cli, copy, out, case, options):
    before = snapshot(folder := copy(case))
    cli.ok("consolidate", folder, *options)
    assert before.items() < snapshot(folder).items()
    cli.ok("consolidate", folder, "--overwrite", *options)
    cli.ok("consolidate", folder, out, *options)
    assert_same(load(folder), load(out))


def test_an_adapters_masters_merge_into_its_base(tmp_path, out):
    npar.convert(LORA / "base", out, merge_adapter=LORA / "sharded" / "global_step3")
    npar.convert(LORA / "base", tmp_path / "expected", merge_adapter=LORA / "hf")
    assert_same(load(out), load(tmp_path / "expected"))


def test_without_a_config_tensors_keep_their_names(cli, out):
    assert "--config" in cli.convert(TRAINER / "sharded", out).err
    assert_same(load(out), load(TRAINER / "hf"))


def test_torchtitans_names_need_a_config_of_a_known_type(cli, tmp_path, out):
    cli.refuses(TITAN / "sharded", out, naming=["torchtitan", "--config"])
    edit_json(config := shutil.copyfile(config_of(TITAN), tmp_path / "config.json"), model_type="mistral")
    cli.refuses(TITAN / "sharded", out, "--config", config, naming=["torchtitan", "mistral"])


@pytest.mark.parametrize("case", [TRAINER, TITAN], ids=lambda case: case.name)
def test_inspect_opens_one_chunk_of_each_file_and_says_the_same(copy, monkeypatch, case):
    folder, spans, read_items = copy(case), [], torchzip.read_items
    checked = npar.inspect(folder, config_of(case), check=True)
    monkeypatch.setattr(
        torchzip, "read_items", lambda store, own: spans.extend(own) or read_items(store, own)
    )
    notes = [note for note in checked.notes if "the optimizer's" not in note]  # which only a check has
    assert npar.inspect(folder, config_of(case)) == replace(checked, health=None, notes=notes)
    weights = [key for _, _, key in spans if key.endswith(".weight") and "optimizer" not in key]
    assert len(weights) == checked.file_count == 3
    for file in folder.rglob("__1_0.distcp"):
        os.truncate(file, file.stat().st_size // 8)
    with pytest.raises(npar.CheckpointError, match=r"__1_0\.distcp is truncated"):
        npar.inspect(folder, config_of(case))


def test_an_adapter_keeps_the_frozen_embedding_that_only_pefts_file_has(cli, copy, out):
    folder, name = copy(LORA), "base_model.model.model.embed_tokens.weight"
    expected = {**load(LORA / "hf"), name: np.arange(64, dtype="f4").reshape(2, 32)}
    (folder / "adapter_model.safetensors").unlink()
    save_file(
        {**{n: x * 0 for n, x in expected.items()}, name: expected[name]},
        folder / "adapter_model.safetensors",
    )
    assert "part of the source" in cli("consolidate", folder, "--overwrite").err
    assert "was not trained" in cli.ok("consolidate", folder, out).err
    assert_same(load_file(out / "adapter_model.safetensors"), expected)


def test_a_config_that_stays_with_another_type_is_warned_of(cli, copy):
    edit_json((folder := copy(ZERO3)) / "config.json", dtype="bfloat16")
    assert "are float32, but" in cli.ok("consolidate", folder).err
    assert "warning" not in cli.ok("consolidate", folder, "--dtype", "bf16", "--overwrite").err
    assert "are float16, but" in cli.ok("consolidate", folder, "--dtype", "fp16", "--overwrite").err


def test_the_bases_config_follows_a_grown_embedding(cli, tmp_path, out):
    rows = read_json(config := shutil.copyfile(TRAINER / "hf/config.json", tmp_path / "config.json"))[
        "vocab_size"
    ]
    edit_json(config, vocab_size=rows - 3)
    assert (
        f"vocab_size is set to {rows}"
        in cli.ok("consolidate", TRAINER / "sharded", out, "--config", config).err
    )
    assert read_json(out / "config.json")["vocab_size"] == rows
    assert_same(load(out), load(TRAINER / "hf"))


def test_a_runs_final_model_is_named_when_shards_are_read(cli, copy, out):
    run = copy(ZERO3, "run/checkpoint-3").parent
    shutil.copyfile(ZERO3 / "hf/model.safetensors", run / "model.safetensors")
    assert f"also hf weights in {run} itself" in cli.ok("consolidate", run, out).err
