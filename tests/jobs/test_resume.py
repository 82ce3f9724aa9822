"""Interrupted conversions, and sources that change or are damaged meanwhile."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import storage
from tests.support.folders import BF16, damage, edit_json, edit_weights, load, snapshot

WORK = ".neuronpar-partial"
TO = ("--to", "neuron", "--tp", "2")


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint()


@pytest.fixture
def interrupt(cli, out, monkeypatch):
    """Runs a conversion that cannot write the files whose paths hold `at`, and returns those that it finished."""

    def run(source, *options, at="tp_rank_01_pp_rank_00.pt.tensors/tensor_9."):
        sink = storage.sink
        with monkeypatch.context() as patch:
            patch.setattr(storage, "sink", lambda path, size: sink(path + "/absent" * (at in path), size))
            assert cli("convert", source, out, "--threads", "1", "--no-fsync", *options).status == 2
        return [
            name
            for batch in (out / WORK).glob("finished-*")
            for name in json.loads(batch.read_text())["files"]
        ]

    return run


def test_only_unfinished_files_are_written_again(cli, interrupt, model, out, tmp_path):
    finished = interrupt(model, *TO)
    assert "did not finish" in cli("inspect", out).err
    assert os.listdir(out) == [WORK]
    for name in finished:
        os.utime(out / WORK / "new" / name, (1, 1))
    lost, short, *kept = finished
    (out / WORK / "new" / lost).unlink()
    os.truncate(out / WORK / "new" / short, 100)
    assert f"keeping {len(kept)} files" in cli.convert(model, out, *TO, "--resume").out
    assert {name for name in snapshot(out) if (out / name).stat().st_mtime == 1} == set(kept)
    cli.convert(model, tmp_path / "at once", *TO)
    assert snapshot(out) == snapshot(tmp_path / "at once")


@pytest.mark.parametrize(
    ("change", "options", "naming"),
    [
        (lambda model: os.utime(model / "model.safetensors", (1, 1)), TO, "the source changed"),
        (lambda model: edit_json(model / "config.json", rope_theta=5.0), TO, "the config changed"),
        (None, (*TO, "--pp", "2"), "the layout changed"),
        (None, (*TO, "--dtype", "fp16"), "the dtype changed from 'None' to 'float16'"),
    ],
)
def test_another_job_is_not_resumed(cli, interrupt, model, out, change, options, naming):
    interrupt(model, *TO)
    before = snapshot(out)
    if change:
        change(model)
    result = cli("convert", model, out, *options, "--resume")
    assert result.status == 2 and naming in result.err
    assert snapshot(out) == before
    assert "keeping" not in cli.convert(model, out, *options).out


def test_resuming_a_finished_output_succeeds_only_if_it_is_this_jobs(cli, model, tiny_checkpoint, out):
    options = (*TO, "--dtype", "fp16", "--resume")
    cli.convert(model, out, *options)
    before = snapshot(out)
    assert "already holds this output" in cli.convert(model, out, *options).out
    result = cli("convert", tiny_checkpoint(seed=1), out, *options)
    assert result.status == 2 and "already exists" in result.err
    assert snapshot(out) == before


def test_a_journal_of_another_version_is_refused(cli, interrupt, model, out):
    interrupt(model, *TO)
    edit_json(out / WORK / "journal.json", format_version=2)
    assert "format_version 2, not 1" in cli("convert", model, out, *TO, "--resume").err


def test_unflushed_files_do_not_outlive_a_restart_of_the_machine(cli, interrupt, model, out):
    assert interrupt(model, *TO)
    for batch in (out / WORK).glob("finished-*"):
        edit_json(batch, boot="an earlier one")
    assert "keeping" not in cli.convert(model, out, *TO, "--resume").out


def test_an_overflow_in_a_kept_file_is_still_reported(cli, interrupt, model, out):
    name = "model.embed_tokens.weight"
    edit_weights(model, {name: np.full(load(model)[name].shape, 1e9, BF16)})
    interrupt(model, *TO, "--dtype", "fp16")
    result = cli.convert(model, out, *TO, "--dtype", "fp16", "--resume")
    assert "keeping" in result.out and f"infinite as float16 in {name}" in result.err


def test_a_member_that_two_runs_read_between_them_has_its_crc_checked(cli, interrupt, model, out, tmp_path):
    cli.convert(model, tmp_path / "zip", "--format", "pytorch")
    assert len(interrupt(tmp_path / "zip", *TO, at="tp_rank_01_pp_rank_00.pt.tensors/tensor_0.")) == 1
    damage(tmp_path / "zip", load(model)["model.embed_tokens.weight"][-1])
    result = cli("convert", tmp_path / "zip", out, *TO, "--resume")
    assert result.status == 2 and "CRC" in result.err
    assert not out.exists() or not os.listdir(out)


def test_a_member_that_is_partly_padding_has_its_crc_checked(cli, model, out, tmp_path):
    cli.convert(model, tmp_path / "padded", "--to", "megatron", "--format", "torch")
    damage(tmp_path / "padded", load(model)["model.embed_tokens.weight"][0])
    cli.refuses(tmp_path / "padded", out, naming=["CRC", "word_embeddings"])


def test_a_source_that_is_rewritten_during_the_run(model, out):
    with pytest.raises(npar.CheckpointError, match="changed while they were read"):
        npar.convert(model, out, progress=lambda *_: os.utime(model / "model.safetensors", (1, 1)))
    assert not out.exists()


def test_a_source_that_shrinks_during_the_run(cli, model, out, monkeypatch):
    file, sink = model / "model.safetensors", storage.sink
    monkeypatch.setattr(storage, "sink", lambda *given: os.truncate(file, 20_000) or sink(*given))
    result = cli("convert", model, out)
    assert result.status == 2 and f"{file} was truncated" in result.err
    assert not out.exists()


def test_two_runs_do_not_share_a_folder(cli, model, out):
    seen = []
    npar.convert(model, out, progress=lambda *_: seen.append(cli("convert", model, out, *TO)))
    assert seen[0].status == 2 and "another run is writing" in seen[0].err
    assert npar.verify(model, out)


def test_killed_at_random_moments_and_resumed_each_time(cli, tiny_checkpoint, out, tmp_path):
    model, chance = tiny_checkpoint(num_hidden_layers=24, hidden_size=256), random.Random(0)
    command = [sys.executable, "-m", "neuronpar", "convert", model, out, *TO, "--resume", "--quiet"]

    def staged():
        return sum(len(files) for _, _, files in os.walk(out))

    for _ in range(4):
        goal = staged() + chance.randrange(1, 80)
        with subprocess.Popen(command) as process:
            while process.poll() is None and staged() < goal:
                time.sleep(0.001)
            process.send_signal(signal.SIGKILL)
        if cli("inspect", out).status == 0:
            break
    else:
        cli.ok("convert", model, out, *TO, "--resume")
    cli.convert(model, tmp_path / "at once", *TO)
    assert {n: data for n, data in snapshot(out).items() if WORK not in n} == snapshot(tmp_path / "at once")
