"""Tensors that are not what the config calls for: converted for what they are, or refused by their cause."""

import shlex

import numpy as np
import pytest

import neuronpar as npar
from tests.support.folders import BF16, assert_same, edit_json, edit_weights, load, read_json, save_file

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
UP, HEAD = "model.layers.1.mlp.up_proj.weight", "lm_head.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint()


def resave(folder, change):
    before = load(folder)
    save_file(dict(map(change, before.items())), folder / "model.safetensors")
    return before


@pytest.mark.parametrize(
    "wrapped",
    [
        "_orig_mod.{}",
        "module.{}",
        "module._orig_mod.{}",
        "model.{}",
        "pretrained_model.{}",
        "_forward_module.net.{}",
    ],
)
def test_a_wrappers_names_are_taken_out(cli, model, out, wrapped):
    full = resave(model, lambda item: (wrapped.format(item[0]), item[1]))
    assert "which a wrapper added" in cli.convert(model, out).err
    assert_same(load(out), full)


def test_wrapped_layers_of_a_model_with_no_table(cli, model, out):
    edit_json(model / "config.json", model_type="other")
    full = resave(model, lambda item: (item[0].replace(".mlp.", "._checkpoint_wrapped_module.mlp."), item[1]))
    cli.convert(model, out)
    assert_same(load(out), full)


@pytest.mark.parametrize("method", [FP8, {"quant_method": "mxfp4"}, {"load_in_8bit": True}], ids=str)
@pytest.mark.parametrize("layout", [None, npar.Megatron(tp=2)], ids=str)
def test_a_quantization_config_over_plain_weights_is_removed(
    cli, tiny_checkpoint, model, out, method, layout
):
    source = tiny_checkpoint(layout=layout)
    edit_json(model / "config.json", quantization_config=method)
    assert "no weight is quantized" in cli.convert(source, out, "--config", model).err
    assert "quantization_config" not in read_json(out / "config.json")
    saved = npar.save_shard(npar.load_shard(source), out, config=model, overwrite=True)
    assert saved.warnings and "quantization_config" not in read_json(out / "config.json")


def test_no_advice_leads_to_quantized_weights_without_their_scales(cli, model, out):
    edit_weights(model, {UP: np.ones((48, 32), "u1"), UP + "_scale": np.ones((48, 1), "f4")})
    result = cli("convert", model, out)
    assert result.status == 2 and "quantization_config" in result.err and "--drop" not in result.err
    cli.refuses(model, out, "--drop", "*", naming=["quantized"])


@pytest.mark.parametrize(
    ("family", "changes", "stated", "advice"),
    [
        ("llama", {"attention_bias": True}, {"attention_bias": False}, "attention_bias=true"),
        ("qwen3", {}, {"model_type": "llama"}, "model_type=qwen3"),
    ],
)
def test_tensors_that_another_config_explains_are_not_to_be_dropped(
    cli, tiny_checkpoint, out, family, changes, stated, advice
):
    model = tiny_checkpoint(family, **changes)
    edit_json(model / "config.json", "architectures", **stated)
    result = cli("convert", model, out)
    assert result.status == 2 and advice in result.err and "--drop" not in result.err
    assert "computes something else" in cli.convert(model, out, "--drop", "*").err


def test_a_suggested_pattern_is_one_word_that_matches(cli, model, out):
    edit_weights(model, {"model.layers.0.it's $(x) [0]": np.ones(1, "f4")})
    pattern = shlex.split(cli("convert", model, out).err.partition("--drop ")[2])[0]
    cli.convert(model, out, "--drop", pattern)


def test_a_model_with_its_own_code_and_tensors_goes_by_name(cli, model, out):
    full = edit_weights(model, {"model.layers.0.mlp.gain": np.ones(1, "f4")})
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "mine.Model"})
    cli.refuses(model, out, "--to", "neuron", naming=["table"])
    cli.convert(model, out)
    assert_same(load(out), full)


def test_a_head_of_any_name_is_carried(cli, model, tmp_path, out):
    full = edit_weights(model, {"medusa_head.0.weight": np.ones((96, 32), BF16)})
    assert "medusa_head" in cli.convert(model, tmp_path / "shards", "--to", "neuron", "--tp", 2).err
    cli.convert(tmp_path / "shards", out)
    assert_same(load(out), full)


@pytest.mark.torch
@pytest.mark.parametrize(
    "kind", ["LlamaForSequenceClassification", "LlamaModel", "LlamaForQuestionAnswering"]
)
def test_a_tasks_model_under_the_config_that_it_started_from(model, out, kind):
    torch, transformers = (pytest.importorskip(name) for name in ("torch", "transformers"))
    labels = {"num_labels": 1} if "Sequence" in kind else {}
    source = getattr(transformers, kind).from_pretrained(model, dtype="float32", **labels).eval()
    source.save_pretrained(model / "task")
    npar.convert(model / "task", out, config=model)
    assert read_json(out / "config.json")["architectures"] == [kind]
    tokens = torch.arange(7)[None]
    assert torch.equal(
        getattr(transformers, kind).from_pretrained(out, dtype="float32")(tokens)[0], source(tokens)[0]
    )


def test_a_config_does_not_call_for_a_head_that_was_dropped(cli, model, out):
    edit_weights(model, {HEAD: None, "score.weight": np.ones((2, 32), BF16)})
    edit_json(model / "config.json", architectures=["LlamaForSequenceClassification"])
    cli.convert(model, out, "--drop", "score.*")
    assert read_json(out / "config.json")["architectures"] == ["LlamaModel"]


@pytest.mark.parametrize(
    ("change", "naming"),
    [
        (lambda item: (item[0], item[1].ravel()[:0]), "ZeRO-3"),
        (lambda item: (item[0], item[1].ravel()[: item[1].size // 2]), "FSDP"),
        (lambda item: (item[0].replace(UP, "model.layers.1._flat_param"), item[1]), "FSDP"),
        (
            lambda item: (item[0], item[1].repeat(2, 0) if len(item[1]) == 96 else item[1]),
            "vocab_size to 192",
        ),
    ],
)
def test_a_refusal_names_the_cause_and_does_not_blame_the_config(cli, model, out, change, naming):
    resave(model, change)
    result = cli("convert", model, out)
    assert result.status == 2 and naming in result.err and "config belongs" not in result.err


def test_a_config_with_other_heads_than_the_sources_own(cli, tiny_checkpoint, model, out):
    other = tiny_checkpoint(num_attention_heads=8, num_key_value_heads=4)
    assert "num_attention_heads=8" in cli.convert(model, out, "--config", other).err
    assert "warning" not in cli.convert(model, out, "--config", tiny_checkpoint(), "--overwrite").err


@pytest.mark.parametrize("multimodal", [False, True])
def test_gemma_3s_rope_is_written_for_transformers_4_too(cli, tiny_checkpoint, out, multimodal):
    full = {"rope_type": "linear", "factor": 8.0}
    rope = {"full_attention": {**full, "rope_theta": 5e5}, "sliding_attention": {"rope_theta": 2e4}}
    model = tiny_checkpoint("gemma3_text", rope_parameters=rope)
    if multimodal:
        text = read_json(model / "config.json")
        edit_json(model / "config.json", *text, model_type="gemma3", text_config=text)
        edit_weights(model, {"vision_tower.weight": np.ones(1, "f4")})
    cli.convert(model, out, "--to", "neuron", "--dtype", "fp32")
    config = read_json(out / "config.json")
    config = config["text_config"] if multimodal else config
    assert (config["rope_theta"], config["rope_scaling"], config["rope_local_base_freq"]) == (5e5, full, 2e4)
    assert config["dtype"] == "float32"
