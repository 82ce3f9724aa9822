import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

import neuronpar as npar
from tests.support.folders import assert_same, damage, edit_weights, load, snapshot

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint()


@pytest.fixture
def shards(tiny_checkpoint):
    return tiny_checkpoint(layout=npar.Neuron(tp=2, pp=2))


@pytest.mark.parametrize("command", ["", "convert", "consolidate", "inspect", "verify"])
def test_every_command_has_help_with_an_example(cli, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli(*command.split(), "--help")
    assert f"\n  neuronpar {command or 'convert'} " in capsys.readouterr().out


def test_converting_imports_no_array_library(model, out):
    code = (
        "import sys; from neuronpar.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'numpy', 'torch', 'transformers', 'tqdm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "convert", model, out, "--to", "neuron"], check=True)


def test_the_summary_is_one_line_and_quiet_has_none(cli, model, tmp_path):
    result = cli.convert(model, tmp_path / "a")
    assert result.out.count("\n") == 1
    assert "B/s" in result.out
    assert cli.convert(model, tmp_path / "b", "--quiet") == (0, "", "")


def test_a_terminal_gets_a_progress_bar(model, out):
    code = "import sys, neuronpar.cli.progress as p; p._DELAY = -1; from neuronpar.cli import main; main(sys.argv[1:])"
    ours, theirs = pty.openpty()
    environment = os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    subprocess.run(
        [sys.executable, "-c", code, "convert", model, out], stderr=theirs, env=environment, check=True
    )
    os.close(theirs)
    assert b"GB/s" in os.read(ours, 4096)
    os.close(ours)


def test_dry_run_gives_the_exact_size_and_writes_nothing(cli, model, out):
    options = ("--to", "neuron", "--tp", 4, "--json")
    planned = json.loads(cli.convert(model, out, *options, "--dry-run").out)
    assert not out.exists()
    assert planned["source"]["works"]["neuron"] == {"tp": [1, 2, 4], "pp": [1, 2]}
    cli.convert(model, out, *options)
    assert planned["bytes"] == sum(map(len, snapshot(out).values()))
    assert planned["file_count"] == len(snapshot(out))


def test_inspect_shows_the_layout_and_what_would_work(cli, shards):
    text = cli.ok("inspect", shards).out
    assert "neuron (tp=2, pp=2" in text
    assert "tp 1, 2, 4; pp 1, 2" in text
    report = json.loads(cli.ok("inspect", shards, "--json").out)
    assert report["tensors"][UP] == {"dtype": "bfloat16", "shape": [48, 32], "fingerprint": None}


def test_inspect_and_dry_run_read_only_headers(cli, shards, out, monkeypatch):
    monkeypatch.delattr(npar._core, "run_plan")
    cli.ok("inspect", shards)
    cli.convert(shards, out, "--dry-run")


def test_fingerprints_are_the_same_in_every_layout(cli, model, shards):
    report = json.loads(cli.ok("inspect", shards, "--fingerprint", "--json").out)
    assert {name: int(t["fingerprint"], 16) for name, t in report["tensors"].items()} == {
        name: npar.fingerprint(x) for name, x in load(model).items()
    }
    assert report["fingerprint"] in cli.ok("inspect", model, "--fingerprint").out
    gate = UP.replace("up_", "gate_")
    edit_weights(model, {UP: load(model)[gate], gate: load(model)[UP]})
    assert report["fingerprint"] not in cli.ok("inspect", model, "--fingerprint").out


def test_verify_notes_other_settings_and_names_an_incomplete_side(cli, model, shards):
    assert "configs differ" not in cli.ok("verify", model, shards).err
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 5}))
    assert f"{model}: missing from the checkpoint" in cli("verify", shards, model).err
    (model / "config.json").write_text(
        json.dumps(config | {"max_position_embeddings": 7, "use_cache": False})
    )
    assert "configs differ in max_position_embeddings (7 against 64)" in cli.ok("verify", model, shards).err


def test_verify_names_the_tensor_and_the_position(cli, model, shards):
    assert cli.ok("verify", model, shards).out.startswith("equal")
    x = load(model)[UP]
    x.view("u2")[30, 7] ^= 1
    edit_weights(model, {UP: x, "model.norm.weight": np.ones(32, "f4"), "score.weight": np.ones(1, "f4")})
    result = cli("verify", model, shards)
    assert result.status == 1
    assert re.search(rf"{UP}: 1 element differs by up to .* first at \[30, 7\]", result.out)
    differences = json.loads(cli("verify", model, shards, "--json").out)["differences"]
    assert [difference["kind"] for difference in differences] == ["missing", "dtype", "values"]


def test_a_damaged_zip_member_stops_convert_and_is_located_by_verify(cli, model, shards, out):
    file = damage(shards, load(model)["model.embed_tokens.weight"][50])
    cli.refuses(shards, out, naming=["CRC", file])
    result = cli("verify", model, shards)
    assert result.status == 1
    assert "first at [50, 0]" in result.out
    assert "CRC" in result.err


def test_consolidate_defaults_to_the_shards_own_folder(cli, model, shards):
    before = snapshot(shards)
    cli.ok("consolidate", shards / "shards")
    assert_same(load(shards), load(model))
    assert snapshot(shards).items() >= before.items()
    assert cli("consolidate", shards, "-f", "pytorch").status == 2
    cli.ok("consolidate", shards, "-f", "pytorch", "--overwrite")
    assert sorted(set(snapshot(shards)) - set(before)) == ["pytorch_model.bin"]
    assert "config.json" in cli("consolidate", shards, "--overwrite", "--dtype", "fp32").err


def test_an_existing_output_needs_overwrite_which_spares_what_is_not_a_checkpoint(cli, model, shards):
    (shards / "model").mkdir()
    for name in ("notes.txt", "tokenizer.json", "model/other.txt"):
        (shards / name).write_text("mine")
    before = snapshot(shards)
    assert "--overwrite" in cli("convert", model, shards).err
    assert snapshot(shards) == before
    cli.convert(model, shards, "--overwrite")
    assert sorted(snapshot(shards)) == [
        "config.json",
        "model.safetensors",
        "model/other.txt",
        "notes.txt",
        "tokenizer.json",
    ]


@pytest.mark.parametrize("options", [[], ["--overwrite"], ["--overwrite", "--to", "neuron"]])
def test_the_output_cannot_be_the_input(cli, model, tmp_path, options):
    before = snapshot(model)
    (tmp_path / "link").symlink_to(model)
    for destination in (model, tmp_path / "link"):
        result = cli("convert", model, destination, *options)
        assert result.status == 2
        assert "source" in result.err
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("options", "naming"),
    [
        (["--tp", 2], ["--tp", "--to neuron"]),
        (["--to", "neuron", "--etp", 2], ["--etp", "--to megatron"]),
        (["--format", "torch"], ["'torch'", "safetensors"]),
        (["--max-file-size", "big"], ["'big'", "500MB"]),
        (["--threads", 0], ["threads"]),
    ],
)
def test_options_that_make_no_sense(cli, model, out, options, naming):
    cli.refuses(model, out, *options, naming=naming)


def test_a_source_that_is_not_there(cli, tmp_path, out):
    cli.refuses(tmp_path / "absent", out, naming=["absent", "no such file"])
    cli.refuses(tmp_path, out, naming=["no weights"])
    assert "no weights" in json.loads(cli("inspect", tmp_path, "--json").out)["error"]


def test_a_url_that_lost_a_slash_is_no_folder_name(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli.refuses(model, "s3:/bucket/model", naming=["lost a slash"])
