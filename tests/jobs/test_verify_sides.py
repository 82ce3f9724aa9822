"""What `verify` says of one side, or of the two together."""

import shutil

import pytest

import neuronpar as npar
from tests.support.folders import edit_weights, load

Q, NORM = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"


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
            name: why.startswith(f"in {twins[1]}: ") for name, why in npar.verify(*pair).left_out.items()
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
    edit_weights(lacking, {Q: None, NORM: -load(lacking)[NORM]})
    with pytest.warns(npar.CheckpointWarning, match=f"{lacking}: missing from the checkpoint: {Q}"):
        report = npar.verify(*(whole, lacking)[::order])
    assert [(one.name, one.kind) for one in report.differences] == [(Q, "missing"), (NORM, "values")]
    assert report.differences[0].detail == f"only in {whole}"


def test_two_incomplete_checkpoints_are_not_equal(twins):
    for folder in twins:
        edit_weights(folder, {Q: None})
    with pytest.raises(npar.CheckpointError, match=f"{twins[0]}: missing from the checkpoint: {Q}"):
        npar.verify(*twins)
