"""Configs as they are found."""

import os

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.models import Model
from neuronpar.testing.generate import tiny_config
from tests.support.folders import BF16, assert_same, edit_json, load, load_torch, read_json, save_file

NEURON = ("--to", "neuron", "--tp", "2", "--no-xser")
RANK = "shards/model/dp_rank_00_tp_rank_01_pp_rank_00.pt"


@pytest.mark.parametrize(("key", "other"), [("dtype", "torch_dtype"), ("torch_dtype", "dtype")])
def test_dtype_or_torch_dtype(cli, tiny_checkpoint, tmp_path, key, other):
    model = tiny_checkpoint()
    edit_json(model / "config.json", other, **{key: "float32"})
    cli.convert(model, tmp_path / "same")
    assert {x.dtype for x in load(tmp_path / "same").values()} == {BF16}
    cli.convert(model, tmp_path / "cast", "--dtype", "fp16")
    config = read_json(tmp_path / "cast/config.json")
    assert config["dtype"] == config["torch_dtype"] == "float16"


def test_explicit_head_dim(cli, tiny_checkpoint, out):
    model = tiny_checkpoint("qwen3", hidden_size=64, head_dim=32)
    cli.convert(model, out, *NEURON)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert load(model)[name].shape == (128, 64)
    assert load_torch(out / RANK)[name].tobytes() == load(model)[name][64:].tobytes()


def test_keys_absent_or_null():
    assert Model({"model_type": "llama"}).kv_heads == 32
    assert Model({"model_type": "mistral"}).kv_heads == 8
    assert Model({"model_type": "mistral", "num_key_value_heads": None, "head_dim": None}).kv_heads == 32
    assert Model({"model_type": "qwen3", "hidden_size": 64}).head_dim == 128
    assert Model({"model_type": "gemma2"}).tied
    assert not Model({"model_type": "llama"}).tied


@pytest.mark.parametrize(
    ("body", "head"), [("model.language_model.", ""), ("language_model.model.", "language_model.")]
)
def test_nested_text_config(cli, tiny_checkpoint, tmp_path, body, head):
    text = tiny_checkpoint()
    model = tiny_checkpoint()
    tower = {"vision_tower.patch.weight": np.arange(48, dtype="f4").reshape(2, 2, 3, 4)}
    names = {
        name: name.replace("model.", body, 1) if name != "lm_head.weight" else head + name
        for name in load(text)
    }
    full = {names[name]: x for name, x in load(text).items()}
    save_file(full | tower, model / "model.safetensors")
    config = read_json(text / "config.json")
    edit_json(model / "config.json", *config, model_type="llava", text_config=config)

    assert "vision_tower.patch.weight" in cli.convert(model, tmp_path / "shards", *NEURON).err
    cli.convert(text, tmp_path / "plain", *NEURON)
    assert_same(load_torch(tmp_path / "shards" / RANK), load_torch(tmp_path / "plain" / RANK))
    cli.convert(tmp_path / "shards", tmp_path / "back")
    assert_same(load(tmp_path / "back"), full | tower)
    assert (
        "vision_tower.patch.weight" in cli.convert(model, tmp_path / "blind", "--drop", "vision_tower.*").err
    )
    assert_same(load(tmp_path / "blind"), load(text))
    assert read_json(tmp_path / "blind/config.json") == config
    cli.convert(tmp_path / "blind", tmp_path / "seeing", "--extras-from", model)
    assert_same(load(tmp_path / "seeing"), full | tower)
    cli.convert(tmp_path / "plain", tmp_path / "restored", "--config", model, "--extras-from", model)
    assert_same(load(tmp_path / "restored"), full | tower)


def test_two_spellings_of_rope(cli, tiny_checkpoint, out):
    scaling = {"rope_type": "linear", "factor": 2.0}
    new = tiny_config("llama", rope_parameters={"rope_theta": 5e5, **scaling})
    old = tiny_config("llama", rope_theta=5e5, rope_scaling=scaling)
    assert Model(new).settings.rope() == Model(old).settings.rope() == new["rope_parameters"]
    cli.convert(tiny_checkpoint(new), out, *NEURON)
    assert (old | new).items() <= read_json(out / "config.json").items()


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts", "n_routed_experts"])
def test_renamed_expert_count(cli, tiny_checkpoint, tmp_path, key):
    model = tiny_checkpoint("qwen3_moe")
    edit_json(model / "config.json", "num_experts", **{key: 4})
    cli.convert(model, tmp_path / "fine")
    other = "num_experts" if key != "num_experts" else "num_local_experts"
    edit_json(model / "config.json", **{other: 8})
    cli.refuses(model, tmp_path / "out", naming=[f"{key}=4", f"{other}=8"])


@pytest.mark.parametrize(
    ("change", "naming"),
    [
        ({"num_hidden_layers": 3}, ["num_hidden_layers=3", "model.layers.2.", "have 2 layers"]),
        ({"num_hidden_layers": 1}, ["num_hidden_layers=1", "model.layers.1.", "have 2 layers"]),
        ({"vocab_size": 100}, ["vocab_size=100", "model.embed_tokens.weight", "[96, 32]"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads=4", "k_proj", "[16, 32]"]),
        ({"hidden_size": "32"}, ["hidden_size", "'32'"]),
        ({"num_hidden_layers": 10**12}, ["num_hidden_layers", "only 21 tensors"]),
    ],
)
def test_config_disagrees_with_weights(cli, tiny_checkpoint, out, change, naming):
    model = tiny_checkpoint()
    edit_json(model / "config.json", **change)
    cli.refuses(model, out, naming=naming)


def test_unknown_architecture(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    (model / "modeling.py").write_text("raise SystemExit('ran')")
    edit_json(model / "config.json", model_type="llama_like", auto_map={"AutoModel": "modeling.Model"})
    for layout in ("neuron", "megatron"):
        cli.refuses(model, out, "--to", layout, naming=["llama_like", "qwen3", "register_family"])
    cli.ok("convert", model, out)
    assert_same(load(out), load(model))


def test_side_files(cli, tiny_checkpoint, tmp_path):
    model = tiny_checkpoint()
    kept = [
        "tokenizer.json",
        "tokenizer.model",
        "chat_template.jinja",
        "generation_config.json",
        "modeling_x.py",
    ]
    (model / "additional_chat_templates").mkdir()
    for name in (*kept, "additional_chat_templates/tools.jinja", "optimizer.pt", "trainer_state.json"):
        (model / name).write_text("{}")
    cli.convert(model, tmp_path / "shards", *NEURON)
    cli.convert(tmp_path / "shards", tmp_path / "back")
    expected = [*kept, "additional_chat_templates", "config.json", "model.safetensors"]
    assert sorted(os.listdir(tmp_path / "back")) == sorted(expected)
    assert (tmp_path / "back/additional_chat_templates/tools.jinja").read_text() == "{}"


def test_a_source_with_no_config_takes_it_and_the_side_files_from_elsewhere(
    cli, tiny_checkpoint, tmp_path, out
):
    model = tiny_checkpoint()
    cli.convert(model, tmp_path / "shards", *NEURON)
    (tmp_path / "shards/config.json").unlink()
    (model / "tokenizer.json").write_text("{}")
    cli.refuses(tmp_path / "shards", out, naming=["--config"])
    assert npar.verify(tmp_path / "shards", model)
    cli.convert(tmp_path / "shards", out, "--config", model / "config.json")
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_granite_saved_with_llamas_model_type_is_corrected(cli, tiny_checkpoint, out):
    shards = tiny_checkpoint("granite", layout=npar.Neuron(tp=2), logits_scaling=8.0)
    edit_json(shards / "config.json", model_type="llama")
    assert "transformers would load another model" in cli.convert(shards, out).err
    assert read_json(out / "config.json")["model_type"] == "granite"


def test_another_class_name_alone_changes_no_model_type(cli, tiny_checkpoint, out):
    assert not cli.convert(tiny_checkpoint(architectures=["GraniteForCausalLM"]), out).err
    assert read_json(out / "config.json")["model_type"] == "llama"
