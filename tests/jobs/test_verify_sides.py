"""What `verify` says of one side, or of the two together."""

import shutil
import struct

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.formats import torchzip
from tests.support.folders import edit_json, edit_weights, load, save_file

Q, NORM = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def twins(tiny_checkpoint, out):
    return tiny_checkpoint(), shutil.copytree(tiny_checkpoint(), out)


def test_two_ways_to_one_checkpoint_are_spoken_of(cli, twins, tmp_path):
    (tmp_path / "latest").symlink_to(twins[1])
    assert "the same files" in cli.ok("verify", twins[1], tmp_path / "latest").err
    assert "the same files" in cli.ok("verify", twins[1], twins[1] / "model.safetensors").err
    assert not cli.ok("verify", *twins).err


def test_what_is_left_out_names_its_side_unless_it_is_both(twins):
    for folder in twins:
        edit_weights(folder, {"model.rotary_emb.inv_freq": load(folder)[NORM]})
    edit_weights(twins[1], {"model.layers.0.self_attn.rotary_emb.inv_freq": load(twins[1])[NORM]})
    for pair in (twins, twins[::-1]):
        sided = {
            name: why.startswith(f"when reading {twins[1]}: ")
            for name, why in npar.verify(*pair).left_out.items()
        }
        assert sided == {
            "model.rotary_emb.inv_freq": False,
            "model.layers.0.self_attn.rotary_emb.inv_freq": True,
        }


def test_a_note_names_its_side(tiny_checkpoint):
    padded = tiny_checkpoint(layout=npar.Neuron(tp=2, padded_vocab_size=128))
    (note,) = npar.verify(tiny_checkpoint(), padded).notes
    assert note.startswith(f"{padded}: the vocabulary was padded")


@pytest.mark.parametrize("order", [1, -1])
def test_the_rest_of_an_incomplete_checkpoint_is_compared(tiny_checkpoint, twins, order):
    whole, lacking = tiny_checkpoint(layout=npar.Megatron(tp=2)), twins[1]
    edit_weights(lacking, {Q: None, EMBEDDING: np.full_like(load(lacking)[EMBEDDING], np.inf)})
    with pytest.warns(npar.CheckpointWarning, match=f"{lacking}: missing from the checkpoint: {Q}"):
        report = npar.verify(*(whole, lacking)[::order])
    assert [(one.name, one.kind) for one in report.differences] == [(Q, "missing"), (EMBEDDING, "values")]
    assert report.differences[0].detail == f"only in {whole}"


def test_two_incomplete_checkpoints_are_not_equal(twins):
    for folder in twins:
        edit_weights(folder, {Q: None})
    with pytest.raises(npar.CheckpointError, match=f"{twins[0]}: missing from the checkpoint: {Q}"):
        npar.verify(*twins)


def test_a_refusal_names_its_side_once(cli, twins, monkeypatch):
    monkeypatch.chdir(twins[1].parent)
    edit_json(twins[1] / "config.json", num_hidden_layers=1)
    assert "error: out: the checkpoint has tensors" in cli("verify", twins[0], "out").err
    edit_json(twins[1] / "config.json", num_hidden_layers=2)
    edit_weights(twins[1], {Q: None})
    assert f"warning: {twins[1]}: missing from" in cli("verify", twins[0], "out").err


def test_a_nan_among_other_differences_has_its_own_place(twins):
    changed = -load(twins[1])[Q]
    changed[11, 7] = float("nan")
    edit_weights(twins[1], {Q: changed})
    (found,) = npar.verify(*twins).differences
    assert found.detail == f"1,024 elements differ, first at [0, 0]; {twins[1]} has 1 NaN, first at [11, 7]"


@pytest.fixture
def poke(tiny_checkpoint, out, monkeypatch):
    """Sets an element in one rank's file of the shards in `out`, and returns that file's name."""
    npar.convert(tiny_checkpoint(), out, npar.Neuron(tp=2, xser=False), fsync=False)
    monkeypatch.setenv("NEURONPAR_IGNORE_CRC", "1")

    def poke(rank, name, index, value):
        (path,) = out.rglob(f"*tp_rank_0{rank}_pp_rank_00.pt")
        with path.open("r+b") as file:
            file.seek(torchzip.read(str(path))[name].offset + 2 * index)
            file.write(struct.pack("<f", value)[2:])
        return path.name

    return poke


@pytest.mark.parametrize("replicas", [(), ("--replicas", "first")])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_nan_in_one_ranks_copy_is_found(cli, tiny_checkpoint, tmp_path, out, poke, rank, replicas):
    where = f"{poke(rank, NORM, 3, float('nan'))} has 1 NaN, first at [3]"
    checked = cli("inspect", out, "--check", *replicas)
    assert checked.status == 1 and f"{NORM}: 1 NaN, first at [3]" in checked.out and where in checked.err
    assert where in cli("verify", tiny_checkpoint(), out).out
    cli.refuses(out, tmp_path / "merged", naming=[where])


def test_copies_that_differ_have_a_size_and_hide_no_other_fault(cli, tiny_checkpoint, out, poke):
    for rank, value in enumerate((1, 30)):
        poke(rank, NORM, 3, value)
    assert cli("inspect", out, "--check").status == 1
    assert "1 element differs from the first copy, over all the others, by up to 29" in (
        cli("verify", tiny_checkpoint(), out).out
    )
    poke(0, "lm_head.weight", 0, float("inf"))
    said = cli("inspect", out, "--check").out
    assert "lm_head.weight: 1 infinity" in said and f"the ranks' copies differ in {NORM}" in said


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_cast_is_told_from_a_change(tmp_path, dtype):
    values = np.random.default_rng(0).normal(size=(9, 64)) * 10.0 ** np.arange(-7, 2)[:, None]
    wide, other, narrow = (tmp_path / name for name in ("wide.safetensors", "other.safetensors", "narrow"))
    save_file({"w": values.astype("f4")}, wide)
    npar.convert(wide, narrow, dtype=dtype)
    npar.convert(wide, tmp_path / "sibling", dtype="fp16" if dtype == "bf16" else "bf16")
    for pair in ((wide, narrow), (narrow, wide), (narrow, tmp_path / "sibling")):
        assert "as if one side were a cast" in npar.verify(*pair).notes[-1]
        assert npar.verify(*pair, rtol=0.005, atol=1e-7)
    values[8, 0] *= 1.01
    save_file({"w": values.astype("f4")}, other)
    found = npar.verify(other, narrow)
    assert "rounding" not in " ".join([str(found), *found.notes])


def test_a_tolerances_count_and_distance_are_told_apart(tmp_path):
    for name, values in (("a", [1000, 0.5]), ("b", [1001, 0.25])):
        save_file({"w": np.array(values, "f4")}, tmp_path / f"{name}.safetensors")
    (found,) = npar.verify(tmp_path / "a.safetensors", tmp_path / "b.safetensors", rtol=0.01).differences
    assert found.detail == (
        "1 element differs by more than the tolerance, first at [1]; the whole tensor differs by up to 1, or 1 relative"
    )
