"""A `model_type` that has no table, in a config that names a class that has one."""

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.errors import NoTable
from neuronpar.models import families
from tests.support.folders import assert_same, edit_json, load, read_json, save_file, snapshot

NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("family", "layout"), [("deepseek_v3", npar.Megatron(tp=2, ep=2)), ("qwen3", npar.Neuron(tp=2))]
)
def test_it_is_cut_like_that_class_and_keeps_its_type(tiny_checkpoint, tmp_path, out, family, layout):
    source = tiny_checkpoint(family)
    usual = npar.convert(source, tmp_path / "usual", layout, fsync=False).path
    code = {"AutoModelForCausalLM": f"own.{families()[family].architecture}"}
    edit_json(source / "config.json", model_type="renamed", auto_map=code)
    report = npar.convert(source, tmp_path / "cut", layout, fsync=False)
    assert any("'renamed' has no table, so it is read as" in note for note in report.notes)
    (weights,) = {"release", "shards"} & {path.name for path in (tmp_path / "cut").iterdir()}
    assert snapshot(tmp_path / "cut" / weights) == snapshot(tmp_path / usual / weights)
    npar.convert(tmp_path / "cut", out, fsync=False)
    assert_same(load(out), load(source))
    assert read_json(out / "config.json")["model_type"] == "renamed"


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        ({NORM: None}, {}),
        ({NORM: np.ones(5, np.float32)}, {}),
        ({"model.layers.0.scale": np.ones(1, np.float32)}, {}),
        ({"model.pooler.weight": np.ones(1, np.float32)}, {}),
        ({}, {"num_key_value_heads": 3}),
        ({}, {"num_hidden_layers": 10**9}),
    ],
)
def test_other_tensors_go_by_name(tiny_checkpoint, tmp_path, out, tensors, config):
    source = tiny_checkpoint()
    stored = {name: x for name, x in (load(source) | tensors).items() if x is not None}
    save_file(stored, source / "model.safetensors")
    edit_json(source / "config.json", model_type="renamed", **config)
    assert any("go by name" in note for note in npar.convert(source, out, fsync=False).notes)
    assert_same(load(out), stored)
    with pytest.raises(NoTable, match="'renamed' has no table"):
        npar.convert(source, tmp_path / "cut", npar.Megatron())


def test_a_type_that_has_a_table_goes_by_it_whatever_the_class(tiny_checkpoint):
    """transformers builds sarvam_mla with DeepSeek's class, and saves that name."""
    source = tiny_checkpoint("sarvam_mla", architectures=["DeepseekV3ForCausalLM"])
    assert npar.inspect(source).model_type == "sarvam_mla"
