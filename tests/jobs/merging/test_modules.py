"""The modules that an adapter changes, and the forms in which it is saved."""

import shlex

import pytest

import neuronpar as npar
from neuronpar.testing.generate import tiny_config
from tests.jobs.merging.helpers import CAUSAL, QV, TOKENS, torch, transformers
from tests.support.folders import edit_json, load, save_file

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def test_the_bias_of_a_factor(base, trained, merges):
    merges(trained(CAUSAL.from_pretrained(base(tiny_config("qwen2"))), lora_bias=True, **QV))


@pytest.mark.parametrize("original", [True, False], ids=["as released", "as in memory"])
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("qwen3_moe", {"moe_intermediate_size": 32}, {**EXPERTS, "alpha_pattern": {"experts.down_proj": 2}}),
        ("qwen3_moe", {}, {"target_modules": ["gate_proj", "up_proj"]}),
        ("qwen3_moe", {"moe_intermediate_size": 32}, {"target_modules": ["down_proj"]}),
        ("mixtral", {}, {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("gpt_oss", {}, EXPERTS),
        ("gpt_oss", {"intermediate_size": 32}, {**EXPERTS, "target_parameters": ["mlp.experts.down_proj"]}),
        ("llama4_text", {}, EXPERTS),
        ("olmoe", {"model_type": "flex_olmo", "architectures": None}, EXPERTS),
    ],
)
def test_experts(base, trained, merges, family, changes, options, original):
    source = base(tiny_config(family) | changes, save_original_format=original)
    assert not merges(trained(CAUSAL.from_pretrained(source), **options)).warnings


def test_experts_as_peft_saved_them_before_it_swapped_in_and_out(base, trained, merges, tmp_path):
    model = trained(CAUSAL.from_pretrained(base(tiny_config("qwen3_moe"))), **EXPERTS)
    tensors = load(tmp_path / "adapter")
    for name in [name for name in tensors if "lora_A" in name]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.reshape(-1, 4, 4).transpose(2, 1, 0).reshape(16, -1)
        tensors[other] = a.reshape(4, 4, -1).transpose(2, 1, 0).reshape(-1, 16)
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    edit_json(tmp_path / "adapter/adapter_config.json", peft_version="0.18.0")
    merges(model)


def test_a_vision_tower(base, trained, merges):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text"),
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=95,
    )
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(base(config, auto))
    inputs = {"input_ids": torch.tensor([[1, 95, 95, 95, 95, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert not merges(trained(model, **QV), auto, **inputs).warnings


@pytest.mark.parametrize(
    "respell",
    [
        lambda name: name.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda name: "module._orig_mod." + name,
        lambda name: name.replace(".weight", ".default.weight") if "lora_" in name else name,
    ],
)
def test_wrappers_in_an_adapters_names(base, trained, merges, tmp_path, respell):
    model = trained(CAUSAL.from_pretrained(base(tiny_config("llama"))), modules_to_save=["norm"], **QV)
    tensors = {respell(name): x for name, x in load(tmp_path / "adapter").items()}
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    assert any("taken without" in note or "is called default" in note for note in merges(model).notes)


def test_an_adapter_that_holds_less_than_its_config_says(cli, base, trained, tmp_path, out):
    source, adapter = base(tiny_config("llama")), tmp_path / "adapter"
    trained(CAUSAL.from_pretrained(source), **QV)
    tensors = {name: x for name, x in load(adapter).items() if "layers.1" not in name}
    save_file({}, adapter / "adapter_model.safetensors")
    cli.refuses(source, out, "--merge-adapter", adapter, naming=["no tensors"])
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert (
        "calls for model.layers.1.self_attn.q_proj"
        in cli.convert(source, out, "--merge-adapter", adapter).err
    )
    edit_json(adapter / "adapter_config.json", layers_to_transform=[0])
    assert "warning" not in cli.convert(source, tmp_path / "meant", "--merge-adapter", adapter).err


def test_a_peft_models_whole_state_dict(cli, base, trained, tmp_path, out):
    source = base(tiny_config("llama"))
    model = trained(CAUSAL.from_pretrained(source), modules_to_save=["lm_head"], **QV)
    (source / "model.safetensors").unlink()  # which the model has mapped
    save_file({name: x.numpy() for name, x in model.state_dict().items()}, source / "model.safetensors")
    cli.refuses(source, out, naming=["PEFT", "adapter_config.json"])
    (tmp_path / "adapter/adapter_config.json").rename(source / "adapter_config.json")
    cli.convert(source, out)
    torch.testing.assert_close(CAUSAL.from_pretrained(out)(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_in_its_bases_own_folder(cli, base, trained, tmp_path, out):
    source = base(tiny_config("llama"))
    model = trained(CAUSAL.from_pretrained(source), **QV)
    model.save_pretrained(source)
    option = ["--merge-adapter", source / "adapter_model.safetensors"]
    (warning,) = npar.convert(source, tmp_path / "alone").warnings
    assert shlex.join(map(str, option)) in warning
    cli.refuses(source, out, "--merge-adapter", source, naming=["both", str(option[1])])
    said = cli.convert(source, out, *option).err
    assert not any(word in said for word in ("warning", "left out", "not read"))
    torch.testing.assert_close(CAUSAL.from_pretrained(out)(TOKENS).logits, model(TOKENS).logits)


def test_a_model_that_was_wrapped_twice(cli, base, trained, merges, tmp_path):
    source = base(tiny_config("llama"))
    model = trained(trained(CAUSAL.from_pretrained(source), **QV), **QV)
    assert "get_peft_model was called" in str(merges(model).notes)
    trained(trained(CAUSAL.from_pretrained(source), **QV), target_modules=["q_proj"])
    cli.refuses(
        source, tmp_path / "no", "--merge-adapter", tmp_path / "adapter", naming=["lora_alpha", "v_proj"]
    )


def test_one_tensor_is_counted_in_the_singular(base, trained, merges):
    model = trained(CAUSAL.from_pretrained(base(tiny_config("llama"))), target_modules=["0.mlp.up_proj"])
    assert any(note.endswith("into 1 tensor") for note in merges(model).notes)
