import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import neuronpar as npar
from tests.support.folders import assert_same, load

OUT = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def opened(tiny_checkpoint):
    shards = tiny_checkpoint(layout=npar.Neuron(tp=4, pp=2, fuse_qkv=True))
    return npar.open_checkpoint(shards), load(tiny_checkpoint())


def test_it_maps_hugging_face_names_to_tensors(opened):
    checkpoint, full = opened
    assert_same({name: np.asarray(tensor) for name, tensor in checkpoint.items()}, full)
    assert (checkpoint[OUT].shape, checkpoint[OUT].dtype) == (full[OUT].shape, full[OUT].dtype)
    assert checkpoint.layout.tp == 4
    assert "absent" not in checkpoint


@given(st.data())
def test_indexing_agrees_with_numpy(opened, data):
    checkpoint, full = opened
    name = data.draw(st.sampled_from([OUT, "model.norm.weight", "model.layers.1.self_attn.k_proj.weight"]))
    index = data.draw(basic_indices(full[name].shape))
    assert_same({name: checkpoint[name][index]}, {name: np.asarray(full[name][index])})


@pytest.mark.parametrize("family", ["phi3", "gpt2", "gpt_oss"])
def test_tensors_that_hold_several_are_sliced_as_stored(tiny_checkpoint, family):
    model = tiny_checkpoint(family)
    sliced = {name: tensor[1:, ...][..., 1::3] for name, tensor in npar.open_checkpoint(model).items()}
    assert_same(sliced, {name: x[1:, ...][..., 1::3] for name, x in load(model).items()})


@pytest.mark.parametrize(("index", "error"), [(32, IndexError), ((0, 0, 0), IndexError), ([0, 1], TypeError)])
def test_bad_indices(opened, index, error):
    with pytest.raises(error):
        opened[0][OUT][index]


def test_only_the_rows_asked_for_are_read(tiny_checkpoint):
    shards = tiny_checkpoint(layout=npar.Neuron(tp=2, xser=False))
    embedding = npar.open_checkpoint(shards)["model.embed_tokens.weight"]
    (shards / "shards/model/dp_rank_00_tp_rank_01_pp_rank_00.pt").unlink()
    assert embedding[:10].tobytes() == load(tiny_checkpoint())["model.embed_tokens.weight"][:10].tobytes()
    with pytest.raises(npar.CheckpointError, match="tp_rank_01"):
        embedding[-1]


@pytest.mark.torch
def test_torch_tensors_in_another_type(tiny_checkpoint):
    pytest.importorskip("torch")
    model = tiny_checkpoint()
    tensor = npar.open_checkpoint(model, dtype="fp32", framework="torch")[OUT][::-2, 3]
    assert tensor.numpy().tobytes() == load(model)[OUT][::-2, 3].astype("f4").tobytes()
