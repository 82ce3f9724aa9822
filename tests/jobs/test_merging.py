"""Merging the adapters that PEFT really saves, judged by the logits of the result."""

import dataclasses
import shlex
import time

import pytest

import neuronpar as npar
from neuronpar.checkpoint import lora_settings
from neuronpar.testing.generate import tiny_config
from tests.support.folders import edit_json, load, read_json, save_file

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]
torch, peft, transformers = (pytest.importorskip(name) for name in ("torch", "peft", "transformers"))
TOKENS = torch.tensor([[1, 5, 9, 70, 33, 2, 17, 79]])
CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
QV = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture
def base(tmp_path):
    def save(config, auto=CAUSAL, **options):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**config) if isinstance(config, dict) else config
        auto.from_config(config).save_pretrained(tmp_path / "base", **options)
        return tmp_path / "base"

    return save


@pytest.fixture
def trained(tmp_path):
    def train(model, **options):
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 8 * parameter.requires_grad
        model.save_pretrained(tmp_path / "adapter")
        return model

    return train


@pytest.fixture
def merges(tmp_path, out):
    def check(model, auto=CAUSAL, **inputs):
        report = npar.convert(tmp_path / "base", out, merge_adapter=tmp_path / "adapter", max_memory="16kB")
        ours, info = auto.from_pretrained(out, output_loading_info=True)
        assert not info["missing_keys"] and not info["mismatched_keys"]
        inputs = {"input_ids": TOKENS, **inputs}
        torch.testing.assert_close(ours(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)
        return report

    return check


def test_every_setting_of_peft_is_known():
    refused = {
        "layer_replication",
        "alora_invocation_tokens",
        "use_qalora",
        "megatron_config",
        "arrow_config",
    }
    refused |= {"kasa_config", "velora_config", "monteclora_config", "use_bdlora"}
    known = lora_settings.HARMLESS | lora_settings.INITIALIZERS
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - known == refused


@pytest.mark.parametrize("start", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_plain_initializations(base, trained, merges, start):
    model = trained(CAUSAL.from_pretrained(base(tiny_config("llama"))), init_lora_weights=start, **QV)
    assert not merges(model).warnings


@pytest.mark.parametrize(
    ("change", "naming"),
    [
        ({"init_lora_weights": "astra"}, "astra"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA"),
        ({"init_lora_weights": "new"}, "init_lora_weights=new"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"use_something_new": True}, "use_something_new"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"alpha_pattern": {"(.*.*)*X": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {".*" * 12 + "X": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {"(" * 3000 + ")" * 3000: 1}}, "alpha_pattern"),
    ],
)
def test_what_is_not_known_to_be_plain_is_refused_by_name(cli, base, trained, tmp_path, out, change, naming):
    source = base(tiny_config("llama"))
    trained(CAUSAL.from_pretrained(source), **QV)
    edit_json(tmp_path / "adapter/adapter_config.json", **change)
    started = time.process_time()
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=[naming])
    assert time.process_time() - started < 10


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rows", [99, 80])
@pytest.mark.parametrize(
    "options",
    [
        QV,
        {**QV, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
        {**QV, "trainable_token_indices": [70, 79]},
    ],
    ids=["saved by itself", "modules_to_save", "adapted", "trainable tokens"],
)
def test_a_resized_vocabulary(base, trained, merges, out, tied, rows, options):
    model = CAUSAL.from_pretrained(base(tiny_config("llama", tie_word_embeddings=tied)))
    model.resize_token_embeddings(rows, mean_resizing=False)
    merges(trained(model, **options))
    assert read_json(out / "config.json")["vocab_size"] == rows
    assert read_json(out / "config.json")["tie_word_embeddings"] or options != QV or not tied


@pytest.mark.parametrize(
    "options", [{**QV, "modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}]
)
@pytest.mark.parametrize("ensure", [False, True])
def test_a_tie_is_as_in_training(base, trained, merges, options, ensure):
    model = CAUSAL.from_pretrained(base(tiny_config("llama", tie_word_embeddings=True)))
    merges(trained(model, ensure_weight_tying=ensure, **options))


def test_a_resized_vocabulary_with_no_table(base, trained, merges):
    model = CAUSAL.from_pretrained(
        base(tiny_config("llama") | {"model_type": "olmo2", "architectures": None})
    )
    model.resize_token_embeddings(99, mean_resizing=False)
    merges(trained(model, **QV))


def test_the_bias_of_a_factor(base, trained, merges):
    merges(trained(CAUSAL.from_pretrained(base(tiny_config("qwen2"))), lora_bias=True, **QV))


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("qwen3", True), ("olmo2", False)])
def test_a_reward_or_classification_head(base, trained, merges, out, family, tied, labels):
    config = tiny_config("llama", tie_word_embeddings=tied, pad_token_id=0, head_dim=8)
    source = base(config | {"model_type": family, "architectures": None})
    merges(
        trained(CLASSIFIER.from_pretrained(source, num_labels=labels), task_type="SEQ_CLS", **QV), CLASSIFIER
    )
    assert read_json(out / "config.json")["architectures"][0].endswith("ForSequenceClassification")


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
    assert any("taken without" in note for note in merges(model).notes)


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


def save_tokenizer(folder, **roles):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(80)}, "t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(folder)


def generated_after(folder, token):
    """How many tokens the model generates, of at most three, if it can only generate this one."""
    model = CAUSAL.from_pretrained(folder)
    return len(model.generate(TOKENS, max_new_tokens=3, prefix_allowed_tokens_fn=lambda *_: [token])[0, 8:])


@pytest.mark.parametrize(
    ("family", "ends", "has_file"),
    [("llama", 2, True), ("llama", [2, 3], True), ("llama", 2, False), ("olmo2", 2, True)],
)
def test_generation_stops_at_the_end_token_that_training_chose(
    base, trained, merges, tmp_path, out, family, ends, has_file
):
    source = base(tiny_config("llama", eos_token_id=ends) | {"model_type": family, "architectures": None})
    save_tokenizer(source, eos_token="t2")
    if not has_file:
        (source / "generation_config.json").unlink()
    model = trained(CAUSAL.from_pretrained(source), **QV)
    save_tokenizer(tmp_path / "adapter", eos_token="t2")
    report = npar.convert(source, tmp_path / "same", merge_adapter=tmp_path / "adapter")
    assert "eos_token_id" not in str(report.notes)
    save_tokenizer(tmp_path / "adapter", eos_token="t7")
    assert "token 7" in str(merges(model).notes)
    assert [generated_after(out, token) for token in (7, 2, 8)] == [1, 1, 3]


def test_end_tokens_that_were_saved_together_stay_as_they_are(base, out):
    source = base(tiny_config("llama", eos_token_id=2))
    save_tokenizer(source, eos_token="t7")
    npar.convert(source, out)
    for name in ("config.json", "generation_config.json"):
        assert read_json(out / name) == read_json(source / name)


def test_generation_stops_at_the_end_token_of_a_megatron_run(base, tmp_path, out):
    source, run = base(tiny_config("llama", eos_token_id=2)), tmp_path / "run"
    npar.convert(source, run, npar.Megatron())
    save_tokenizer(run / "release/tokenizer", eos_token="t7")
    npar.convert(run, out, config=source)
    assert [generated_after(out, token) for token in (7, 2, 8)] == [1, 1, 3]


@pytest.mark.parametrize(("family", "pad"), [("llama", None), ("llama", 0), ("olmo2", None)])
def test_a_reward_model_scores_batches_padded_as_in_training(base, trained, merges, tmp_path, family, pad):
    source = base(tiny_config("llama", pad_token_id=pad) | {"model_type": family, "architectures": None})
    model = CLASSIFIER.from_pretrained(source, num_labels=1, pad_token_id=4)
    model = trained(model, task_type="SEQ_CLS", **QV)
    save_tokenizer(tmp_path / "adapter", pad_token="t4")
    merges(model, CLASSIFIER, input_ids=torch.tensor([[1, 5, 9, 4, 4], [1, 5, 9, 7, 8]]))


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
