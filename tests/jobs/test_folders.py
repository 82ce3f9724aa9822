"""Untidy folders and files."""

import json
import os
import resource
import shutil

import numpy as np
import pytest

import neuronpar as npar
from tests.support.folders import (
    assert_same,
    edit_json,
    load,
    load_torch,
    read_json,
    save_file,
    save_parts,
    snapshot,
)  # fmt: skip

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint()


@pytest.fixture
def full(model):
    return load(model)


def dealt(full, *files):
    return {file: dict(list(full.items())[i :: len(files)]) for i, file in enumerate(files)}


def test_hub_cache_snapshot(cli, model, full, tmp_path, out):
    (model / "tokenizer.json").write_text("{}")
    blobs, commit = tmp_path / "blobs", tmp_path / "snapshots/abc"
    blobs.mkdir()
    commit.mkdir(parents=True)
    for i, path in enumerate(model.iterdir()):
        shutil.copy(path, blobs / str(i))
        (commit / path.name).symlink_to(f"../../blobs/{i}")
    before = snapshot(blobs)
    cli.convert(commit, out)
    assert_same(load(out), full)
    assert not any(path.is_symlink() for path in out.iterdir())
    cli.convert(out, commit, "--overwrite", "--dtype", "fp32")
    assert snapshot(blobs) == before


def test_partial_download(cli, model, full, out):
    save_parts(model, dealt(full, "a.safetensors", "b.safetensors", "c.safetensors"))
    (model / "b.safetensors").unlink()
    (model / "c.safetensors").unlink()
    (model / "c.safetensors").symlink_to("../blobs/absent")
    cli.refuses(model, out, naming=["b.safetensors", "c.safetensors"])


@pytest.mark.parametrize("keep", [0, 5000])
def test_truncated_file(cli, model, out, keep):
    os.truncate(model / "model.safetensors", keep)
    cli.refuses(model, out, naming=["model.safetensors"])


def test_not_weights_at_all(cli, model, out):
    (model / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    )
    cli.refuses(model, out, naming=["LFS"])


def test_second_copy_of_the_weights(cli, model, full, out):
    save_parts(model, dealt(full, "model-1.safetensors", "model-2.safetensors"))
    (model / "original").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "original/consolidated.00.pth"):
        (model / name).write_text("never read")
    cli.convert(model, out)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]
    assert_same(load(out), full)


def test_single_file_and_index_together(cli, model, full, out):
    save_parts(
        model, dealt({name: x * 0 for name, x in full.items()}, "model-1.safetensors", "model-2.safetensors")
    )
    save_file(full, model / "model.safetensors")
    assert "warning" in cli.convert(model, out).err
    assert_same(load(out), full)
    cli.convert(model, out, "--max-file-size", "20kB", "--overwrite")
    assert not (out / "model.safetensors").exists()
    cli.convert(model, out, "--overwrite")
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]


def test_index_names_a_key_that_its_file_lacks(cli, model, full, out, tmp_path):
    save_parts(model, {"a.safetensors": full})
    placed = read_json(model / INDEX)["weight_map"]
    edit_json(model / INDEX, weight_map=placed | {"mtp.fc.weight": "a.safetensors"})
    assert "mtp.fc.weight" in cli.convert(model, out, "--max-file-size", "20kB").err
    assert sorted(read_json(out / INDEX)["weight_map"]) == sorted(full)
    save_file({name: x for name, x in full.items() if name != UP}, model / "a.safetensors")
    cli.refuses(model, tmp_path / "other", naming=[UP, "a.safetensors"])


def test_file_holds_keys_the_index_puts_elsewhere(cli, model, full, out, tmp_path):
    save_parts(
        model, {"model-1.safetensors": full | {UP: full[UP] * 0}, "model-2.safetensors": {UP: full[UP]}}
    )
    assert f"{UP} in model-1.safetensors" in cli.convert(model, out).err
    assert_same(load(out), full)
    (model / INDEX).unlink()
    cli.refuses(model, tmp_path / "other", naming=[UP, "model-1.safetensors", "model-2.safetensors"])


def test_stale_index(cli, model, full, out, tmp_path):
    save_parts(model, dealt(full, "a.safetensors", "b.safetensors"))
    edit_json(model / INDEX, metadata={"total_size": 1})
    cli.convert(model, out)
    (model / "a.safetensors").rename(model / "new.safetensors")
    cli.refuses(model, tmp_path / "other", naming=["a.safetensors", "new.safetensors", "stale"])


def test_unusual_part_names(cli, model, full, out):
    save_parts(
        model, dealt(full, "model.safetensors-00000-of-00002.safetensors", "mtp.safetensors", "weights")
    )
    cli.convert(model, out)
    assert_same(load(out), full)


def test_one_layer_spread_over_files(cli, model, full, tmp_path):
    options = ("--to", "neuron", "--tp", "4", "--fuse-qkv")
    cli.convert(model, tmp_path / "one", *options)
    save_parts(model, dealt(full, "a.safetensors", "b.safetensors", "c.safetensors"))
    cli.convert(model, tmp_path / "three", *options)
    assert snapshot(tmp_path / "three") == snapshot(tmp_path / "one")


def test_unaligned_data(cli, model, full, out):
    odd = {"score.flags": np.arange(3, dtype="u1"), "score.weight": np.arange(32, dtype="f4")[None], **full}
    save_file(odd, model / "model.safetensors")
    cli.convert(model, out)
    assert_same(load(out), odd)
    raw = (out / "model.safetensors").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8 : 8 + length])
    assert all((8 + length + header[name]["data_offsets"][0]) % x.itemsize == 0 for name, x in odd.items())


def test_scalars_and_empty_tensors(cli, model, full, out):
    odd = {"score.scalar": np.array(2.5, "f4"), "score.empty": np.zeros((0, 4), "f4"), **full}
    save_file(odd, model / "model.safetensors")
    cli.convert(model, out)
    assert_same(load(out), odd)
    assert b'"format":"pt"' in (out / "model.safetensors").read_bytes().replace(b" ", b"")
    assert npar.open_checkpoint(out)["score.scalar"][...] == 2.5
    assert npar.verify(model, out)


def test_very_many_files_and_a_tensor_above_the_budget(cli, tiny_checkpoint, tmp_path):
    model = tiny_checkpoint("qwen3_moe", num_experts=64, vocab_size=1 << 15)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, hard))
    try:
        cli.convert(model, tmp_path / "parts", "--max-file-size", "1", "--max-memory", "256kB")
        cli.convert(tmp_path / "parts", tmp_path / "back", "--max-memory", "256kB")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert len(os.listdir(tmp_path / "parts")) > 400
    assert_same(load(tmp_path / "back"), load(model))


@pytest.mark.torch
def test_bin_with_shared_storage(cli, tiny_checkpoint, out):
    torch = pytest.importorskip("torch")
    model = tiny_checkpoint(dtype="fp32", tie_word_embeddings=True)
    full = load(model)
    state = {name: torch.from_numpy(x) for name, x in full.items()}
    q, k = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qk")
    state[q], state[k] = torch.cat([state[q], state[k]]).split([32, 16])
    state[UP] = state[UP].T.contiguous().T
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    (model / "model.safetensors").unlink()
    torch.save(state, model / "pytorch_model.bin")
    cli.convert(model, out, "--format", "pytorch")
    assert_same(load_torch(out / "pytorch_model.bin"), full)
    assert all(
        t.untyped_storage().nbytes() == t.nbytes for t in torch.load(out / "pytorch_model.bin").values()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_people_save_it(cli, model, full, out, encoding):
    save_parts(model, dealt(full, "a.safetensors", "b.safetensors"))
    (model / "generation_config.json").write_text('{"top_k": 5}')
    for name in ("config.json", INDEX, "generation_config.json"):
        (model / name).write_bytes(
            json.dumps(read_json(model / name), indent=1).replace("\n", "\r\n").encode(encoding)
        )
    cli.convert(model, out)
    assert_same(load(out), full)
    assert read_json(out / "config.json")["model_type"] == "llama"
    assert read_json(out / "generation_config.json") == {"top_k": 5}


def test_paths_with_spaces_brackets_and_other_scripts(cli, model, full, tmp_path):
    odd = tmp_path / "my [run] *1* (模型) é"
    cli.convert(model, odd, "--to", "neuron", "--tp", "2")
    cli.convert(odd, tmp_path / "[out] ?", "--max-file-size", "20kB")
    cli.ok("verify", tmp_path / "[out] ?", model)
    assert_same(load(tmp_path / "[out] ?"), full)


@pytest.mark.parametrize(
    "inner", ["", "checkpoint-100", "checkpoint-100/shards/", "checkpoint-100/shards/model",
              "checkpoint-100/shards/model/dp_rank_00_tp_rank_01_pp_rank_00.pt"],
)  # fmt: skip
def test_any_path_into_a_run_folder(cli, tiny_checkpoint, model, tmp_path, inner):
    cli.convert(tiny_checkpoint(seed=1), tmp_path / "run/checkpoint-99", "--to", "neuron", "--tp", "2")
    cli.convert(model, tmp_path / "run/checkpoint-100", "--to", "neuron", "--tp", "2")
    result = cli.ok("verify", f"{tmp_path}/run/{inner}", model)
    assert ("checkpoint-100" in result.err) == (inner == "")


def test_a_checkpoint_borrows_what_it_lacks_from_its_run_folder(cli, model, full, tmp_path, out):
    run = tmp_path / "run"
    cli.convert(model, run / "checkpoint-5", "--to", "neuron", "--tp", "2")
    (run / "checkpoint-5/config.json").rename(run / "config.json")
    for name in ("tokenizer.json", "train.py"):
        (run / name).write_text("{}")
    assert f"config.json is taken from {run}" in cli.ok("consolidate", run, out).err
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert_same(load(out), full)
    (run / "checkpoint-10").mkdir()
    assert "Earlier checkpoints there: checkpoint-5" in cli("inspect", run).err
    assert "Hugging Face form already" in cli("consolidate", out).err


def test_a_path_to_one_file(cli, model, full, out):
    (model / "model.safetensors").rename(model / "final.safetensors")
    cli.convert(model / "final.safetensors", out)
    assert_same(load(out), full)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{folder}/outside.safetensors"])
def test_an_index_cannot_lead_outside(cli, model, full, out, name):
    save_parts(model, {name.format(folder=model.parent): full})
    cli.refuses(model, out, naming=["outside.safetensors"])


def test_names_are_printed_as_plain_text(cli, model, full, out):
    save_file({**full, "score.\x1b[2J\nx": np.zeros(1, "f4")}, model / "model.safetensors")
    assert "score.\\x1b[2J\\nx" in cli.ok("inspect", model, "--tensors").out
    save_file({**full, "\x1b[2J\nx": np.zeros(1, "f4")}, model / "model.safetensors")
    error = cli("convert", model, out).err
    assert "\\x1b[2J\\nx" in error
    assert "\x1b" not in error
