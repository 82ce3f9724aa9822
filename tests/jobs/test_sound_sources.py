"""Damaged and replaced files are noticed by every call that reads them."""

import os
import shutil

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import storage
from neuronpar.formats import safetensors
from tests.support.folders import assert_same, damage, edit_json, load, snapshot

EMBEDDING, OUT = "model.embed_tokens.weight", "model.layers.0.self_attn.o_proj.weight"
PADDED = npar.Megatron(format="torch", padded_vocab_size=1024)
PARTS = npar.HuggingFace(max_file_size=8000)


def blank(tensors):
    return {name: np.zeros_like(x) for name, x in tensors.items()}


@pytest.mark.parametrize("layout", [PADDED, npar.Megatron(padded_vocab_size=1024)], ids=str)
def test_verify_and_whole_loads_check_the_crc_of_a_padded_embedding(tiny_checkpoint, layout):
    weights, folder = load(tiny_checkpoint()), tiny_checkpoint(layout=layout)
    damage(folder, weights[EMBEDDING][3])
    for job in (npar.load_shard, lambda x: npar.verify(x, x), lambda x: npar.load_into(blank(weights), x)):
        with pytest.raises(npar.CheckpointError, match="CRC-32"):
            job(folder)


def test_a_ranks_load_checks_the_rest_of_its_members_when_asked(tiny_checkpoint):
    folder = tiny_checkpoint(layout=npar.HuggingFace("pytorch"))
    damage(folder, load(tiny_checkpoint())[EMBEDDING][3])
    position = npar.Neuron(tp=2), npar.Rank(tp=1)
    shard = npar.load_shard(folder, *position)
    with pytest.raises(npar.CheckpointError, match="CRC-32"):
        npar.load_shard(folder, *position, check_crc=True)
    with pytest.raises(npar.CheckpointError, match="CRC-32"):
        npar.load_into(shard, folder, *position, check_crc=True)


def test_a_file_edited_in_place_is_read_as_the_error_advises(tiny_checkpoint, monkeypatch):
    weights, folder = load(tiny_checkpoint()), tiny_checkpoint(layout=npar.HuggingFace("pytorch"))
    damage(folder, weights[OUT][0])
    with pytest.raises(npar.CheckpointError, match="NEURONPAR_IGNORE_CRC=1"):
        npar.load_shard(folder)
    monkeypatch.setenv("NEURONPAR_IGNORE_CRC", "1")
    weights[OUT].view("u2")[0, 0] ^= 1
    assert_same(npar.load_shard(folder), weights)


def replace(folder, new):
    """In place, and with the same sizes and times."""
    for name, data in snapshot(new).items():
        status = (folder / name).stat()
        (folder / name).write_bytes(data)
        os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("layout", [PARTS, npar.Neuron(tp=2), npar.Megatron(tp=2)], ids=str)
def test_a_lazy_tensor_is_not_read_from_a_replacement(tiny_checkpoint, layout):
    folder, new = tiny_checkpoint(layout=layout), tiny_checkpoint(layout=layout, seed=1)
    checkpoint = npar.open_checkpoint(folder)
    replace(folder, new)
    with pytest.raises(npar.CheckpointError, match="changed while"):
        checkpoint[OUT][:1]


def test_a_lazy_tensor_is_not_read_from_a_replaced_object(tiny_checkpoint, tmp_path):
    pytest.importorskip("fsspec")
    url = f"memory://{tmp_path.name}"
    npar.convert(tiny_checkpoint(), url)
    checkpoint = npar.open_checkpoint(url)
    assert checkpoint[OUT][...].tobytes() == load(tiny_checkpoint())[OUT].tobytes()
    storage.write_bytes(f"{url}/model.safetensors", snapshot(tiny_checkpoint(seed=1))["model.safetensors"])
    with pytest.raises(npar.CheckpointError, match="changed while"):
        checkpoint[OUT][...]


@pytest.mark.parametrize("job", ["open_checkpoint", "load_shard", "load_into", "verify"])
@pytest.mark.parametrize("after", [0, 1])
def test_a_replacement_while_the_headers_are_read_is_an_error(tiny_checkpoint, monkeypatch, job, after):
    folder, new = tiny_checkpoint(layout=PARTS), tiny_checkpoint(layout=PARTS, seed=1)
    arguments = {"load_into": [blank(load(new))], "verify": [folder]}.get(job, [])
    read, turns = safetensors.read_with_metadata, iter(range(1000))

    def read_and_replace(path):
        if next(turns) == after:
            shutil.copytree(new, folder, dirs_exist_ok=True)
        return read(path)

    monkeypatch.setattr(storage, "map_io", lambda function, items, *_: list(map(function, items)))
    monkeypatch.setattr(safetensors, "read_with_metadata", read_and_replace)
    with pytest.raises(npar.CheckpointError, match="changed while"):
        getattr(npar, job)(*arguments, folder)


def test_a_replacement_during_verify_is_an_error(tiny_checkpoint):
    folder, new = tiny_checkpoint(), tiny_checkpoint(seed=1)
    with pytest.raises(npar.CheckpointError, match="changed while"):
        npar.verify(folder, folder, progress=lambda *_: replace(folder, new))


@pytest.mark.parametrize("layout", ["hf", "neuron", "megatron", npar.Megatron(format="torch")], ids=str)
@pytest.mark.parametrize("change", [{"num_hidden_layers": 250_000}, {"num_local_experts": 62_500}], ids=str)
def test_a_huge_config_is_held_against_the_tensors_first(tiny_checkpoint, layout, change):
    folder = tiny_checkpoint("mixtral", layout=layout)
    edit_json(folder / "config.json", **change)
    with pytest.raises(npar.CheckpointError, match=rf"{next(iter(change))}=\d+.* has only \d+ tensors"):
        npar.inspect(folder)
