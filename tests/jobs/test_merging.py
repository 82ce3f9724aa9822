"""Merging the adapters that PEFT really saves, judged by the logits of the result."""

import dataclasses
import json
import shlex
import time

import pytest

import neuronpar as npar
from neuronpar.checkpoint.lora import settings as lora_settings
from neuronpar.models import renaming, vocabulary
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
        inputs = (
            inputs if {"pixel_values", "input_values"} & inputs.keys() else {"input_ids": TOKENS, **inputs}
        )
        torch.testing.assert_close(ours(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)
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


def small(model_type, **changes):
    from tests.support.any_model import shrunk

    default = transformers.AutoConfig.for_model(model_type)
    return type(default).from_dict(shrunk(default.to_dict()) | changes)


def auto_for(task):
    return getattr(transformers, f"AutoModel{task}")


def as_torch_file(source, auto):
    """Which has a tied tensor under all of its names."""
    torch.save(auto.from_pretrained(source).state_dict(), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()


def whole(*modules):
    return {"target_modules": "all-linear", "modules_to_save": list(modules)}


@pytest.mark.parametrize(
    ("name", "task", "options", "how"),
    [
        ("gemma", "ForCausalLM", whole("embed_tokens"), "unstated"),
        ("gemma", "ForCausalLM", whole("embed_tokens"), "torch"),
        ("gemma", "ForCausalLM", whole("lm_head"), "resized"),
        ("gemma", "ForCausalLM", {"target_modules": ["lm_head"]}, "torch"),
        ("gemma", "ForCausalLM", {"target_modules": ["embed_tokens"]}, "resized"),
        ("qwen2", "ForCausalLM", {"target_modules": ["embed_tokens"]}, "resized"),
        ("opt", "ForCausalLM", {"target_modules": ["embed_tokens"], "task_type": "CAUSAL_LM"}, "bare"),
        ("gpt_neox", "ForCausalLM", whole("embed_in"), ""),
        ("bert", "ForMaskedLM", {"target_modules": ["word_embeddings"]}, ""),
        ("bert", "ForMaskedLM", {"target_modules": ["word_embeddings", "decoder"]}, "resized"),
        ("t5", "ForSeq2SeqLM", {"target_modules": ["shared", "q"]}, "torch"),
        ("t5", "ForSeq2SeqLM", whole("lm_head"), "resized"),
        ("bart", "ForSeq2SeqLM", {"target_modules": ["embed_tokens"]}, ""),
    ],
)
def test_a_tie_that_training_undid_with_no_table(base, trained, merges, name, task, options, how):
    auto = auto_for(task)
    source = base(small(name, tie_word_embeddings=True), transformers.AutoModel if how == "bare" else auto)
    if how == "unstated":
        config = read_json(source / "config.json")
        del config["tie_word_embeddings"]
        (source / "config.json").write_text(json.dumps(config))
    if how == "torch":
        as_torch_file(source, auto)
    model = auto.from_pretrained(source)
    if how == "resized":
        model.resize_token_embeddings(99, mean_resizing=False)
    inputs = {"decoder_input_ids": TOKENS} if task == "ForSeq2SeqLM" else {}
    (warning,) = merges(trained(model, **options), auto, **inputs).warnings
    assert "no longer tied" in warning


@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("gemma", "ForCausalLM", {**QV, "trainable_token_indices": [5, 70]}),
        ("gemma", "ForCausalLM", {**QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("bert", "ForMaskedLM", {"target_modules": ["query"]}),
    ],
)
@pytest.mark.parametrize("stored_twice", [False, True])
def test_a_tie_that_training_kept_with_no_table(
    base, trained, merges, out, name, task, options, stored_twice
):
    auto = auto_for(task)
    source = base(small(name), auto)
    if stored_twice:
        as_torch_file(source, auto)
    model = auto.from_pretrained(source)
    model.resize_token_embeddings(99, mean_resizing=False)
    assert not merges(trained(model, **options), auto).warnings
    assert read_json(out / "config.json")["tie_word_embeddings"]


def test_a_tied_head_whose_name_is_not_known(cli, base, trained, tmp_path, out):
    source = base(small("gemma"))
    trained(CAUSAL.from_pretrained(source), **whole("embed_tokens"))
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=["tied", "is not known"])


def test_the_names_of_tied_heads_are_transformers_own():
    from transformers.models.auto import modeling_auto

    unknown = set()
    for task in ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"):
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            ties = getattr(transformers, name)._tied_weights_keys or {}
            head = vocabulary.head_of({"model_type": model_type}, name, "")
            if ties and head:
                in_memory = renaming.renamer({"model_type": model_type})(head)
                assert vocabulary.is_embedding(ties.get(in_memory, "")), name
            elif ties and task == "CAUSAL_LM":
                unknown.add(model_type)
    assert unknown == {"bert-generation", "blt", "prophetnet"}


IMAGE = {"pixel_values": torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)}
SOUND = {"input_values": torch.linspace(-1, 1, 1000)[None]}
SEQ_CLS = {"target_modules": "all-linear", "task_type": "SEQ_CLS"}
CONVNEXT = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
WAV2VEC2 = {"conv_dim": [8] * 7}


@pytest.mark.parametrize(
    ("name", "changes", "before", "after", "options", "inputs"),
    [
        ("distilbert", {"dim": 32, "hidden_dim": 8}, "ForMaskedLM", "ForSequenceClassification", SEQ_CLS, {}),
        ("roberta", {}, "ForMaskedLM", "ForSequenceClassification", SEQ_CLS, {}),
        ("modernbert", {}, "ForMaskedLM", "ForSequenceClassification", SEQ_CLS, {}),
        ("deberta-v2", {"pooler_hidden_size": 32}, "", "ForSequenceClassification", SEQ_CLS | whole("pooler"), {}),
        ("llama", {}, "ForCausalLM", "ForSequenceClassification", whole("score"), {}),
        ("gpt_neox", {}, "ForCausalLM", "ForSequenceClassification", whole("score"), {}),
        ("convnext", CONVNEXT, "ForImageClassification", "ForImageClassification", whole("classifier"), IMAGE),
        ("vit", {"image_size": 32}, "", "ForImageClassification", whole("classifier"), IMAGE),
        ("wav2vec2", WAV2VEC2, "ForCTC", "ForAudioClassification", whole("classifier", "projector"), SOUND),
    ],
)  # fmt: skip
def test_the_class_and_the_labels_follow_a_head(
    base, trained, merges, out, name, changes, before, after, options, inputs
):
    source = base(small(name, **changes), auto_for(before))
    model = auto_for(after).from_pretrained(source, num_labels=3, ignore_mismatched_sizes=True)
    names = set(model.state_dict())
    assert not merges(trained(model, **options), auto_for(after), **inputs).warnings
    assert read_json(out / "config.json")["architectures"] == [type(model).__name__]
    assert names <= load(out).keys() or name == "vit"  # which transformers renames


def test_a_new_head_for_speech_gives_the_vocabulary(base, trained, merges):
    source, auto = base(small("wav2vec2", **WAV2VEC2), auto_for("")), auto_for("ForCTC")
    model = auto.from_pretrained(source, vocab_size=11)
    model.name_or_path = model.config._name_or_path = ""  # or PEFT would look for a resized embedding
    merges(trained(model, **QV, modules_to_save=["lm_head"]), auto, **SOUND)


def test_a_reward_model_with_a_token_added(base, trained, merges):
    model = CLASSIFIER.from_pretrained(base(small("gpt_neox")), num_labels=1)
    model.resize_token_embeddings(97, mean_resizing=False)
    assert not merges(trained(model, **SEQ_CLS), CLASSIFIER).warnings


@pytest.mark.parametrize("name", ["llama", "nemotron"])
def test_a_class_that_has_the_body_under_another_name(base, trained, merges, name):
    source, auto = base(small(name)), auto_for("ForQuestionAnswering")
    model = auto.from_pretrained(source)
    model.transformer.load_state_dict(auto_for("").from_pretrained(source).state_dict())
    (warning,) = merges(trained(model, task_type="QUESTION_ANS", **QV), auto).warnings
    assert "leaves such layers random" in warning


@pytest.mark.parametrize(
    ("name", "changes", "options", "naming"),
    [
        ("deberta-v2", {"pooler_hidden_size": 32}, {"task_type": "SEQ_CLS"}, "pooler in modules_to_save"),
        ("bert", {}, {"task_type": "SEQ_CLS"}, "pooler in modules_to_save"),
        ("roberta", {}, {"target_modules": ["query", "out_proj"]}, "factors for classifier.out_proj.weight"),
        ("roberta", {}, whole("classifier") | {"task_type": "FEATURE_EXTRACTION"}, "by task_type"),
    ],
)
def test_a_head_that_cannot_be_known_is_refused(
    cli, base, trained, tmp_path, out, name, changes, options, naming
):
    source = base(small(name, **changes), auto_for("ForMaskedLM"))
    trained(CLASSIFIER.from_pretrained(source), **options)
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=[naming])


def test_a_head_that_was_not_saved(base, trained, tmp_path, out):
    source = base(tiny_config("llama"))
    trained(CLASSIFIER.from_pretrained(source), **QV)
    (warning,) = npar.convert(source, out, merge_adapter=tmp_path / "adapter").warnings
    assert "did not save that class's head" in warning


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("gpt_neox", whole("lm_head"), 96),
        ("gpt_neox", {}, 99),  # its query_key_value has 96 rows too
        ("phimoe", {**QV, "target_parameters": ["router.weight", "experts.down_proj"]}, 96),
        (
            "granitemoe",
            {"target_modules": [], "target_parameters": ["router.weight", "experts.gate_up_proj"]},
            96,
        ),
    ],
)
def test_modules_that_transformers_renames(base, trained, merges, name, options, rows):
    model = CAUSAL.from_pretrained(base(small(name)))
    model.resize_token_embeddings(rows, mean_resizing=False)
    assert not merges(trained(model, **options)).warnings


def test_a_head_under_an_unknown_name_is_not_added_beside_it(cli, base, trained, tmp_path, out):
    source = base(small("gpt_neox"))
    trained(CAUSAL.from_pretrained(source), **whole("lm_head"))
    tensors = {name.replace("embed_out", "unembed"): x for name, x in load(source).items()}
    (source / "model.safetensors").unlink()
    save_file(tensors, source / "model.safetensors")
    edit_json(source / "config.json", model_type="new", tie_word_embeddings=None)
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=["lm_head.weight", "renames"])


@pytest.mark.parametrize("name", renaming.RENAMINGS)
def test_the_renamings_are_transformers_own(name):
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.for_model(name)
    if name in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config, task = small(name), "ForCausalLM"
    else:
        task = "ForSemanticSegmentation" if name == "segformer" else ""
    with torch.device("meta"):
        model = auto_for(task).from_config(config)
    state = model.state_dict()
    in_memory = {id(tensor): key for key, tensor in state.items()}
    saved = revert_weight_conversion(model, state)
    theirs = {key: in_memory[id(tensor)] for key, tensor in saved.items() if id(tensor) in in_memory}
    renamed = renaming.renamer(config.to_dict())
    assert {key: renamed(key) for key in theirs} == theirs
    assert list(theirs) != list(theirs.values())


def test_a_model_that_was_wrapped_twice(cli, base, trained, merges, tmp_path):
    source = base(tiny_config("llama"))
    model = trained(trained(CAUSAL.from_pretrained(source), **QV), **QV)
    assert "get_peft_model was called" in str(merges(model).notes)
    trained(trained(CAUSAL.from_pretrained(source), **QV), target_modules=["q_proj"])
    cli.refuses(
        source, tmp_path / "no", "--merge-adapter", tmp_path / "adapter", naming=["lora_alpha", "v_proj"]
    )


@pytest.mark.parametrize(
    ("name", "naming"),
    [
        ("unet.mid_block.to_q.lora_A.weight", ["diffusers' format", "fuse_lora"]),
        ("unet.mid_block.to_q.lora.down.weight", ["diffusers' format", "fuse_lora"]),
        ("lora_unet_mid_block_to_q.lora_down.weight", ["kohya's format", "fuse_lora"]),
        ("base_model.model.q_proj.lora_A.weight", ["adapter_config.json"]),
    ],
)
def test_a_lora_in_another_format(cli, base, tmp_path, out, name, naming):
    save_file({name: torch.ones(2, 8).numpy()}, tmp_path / "lora.safetensors")
    cli.refuses(
        base(tiny_config("llama")), out, "--merge-adapter", tmp_path / "lora.safetensors", naming=naming
    )


@pytest.mark.parametrize(
    ("config", "step"),
    [
        (peft.IA3Config(), "merge_and_unload"),
        (peft.LoHaConfig(**QV), "merge_and_unload"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "changes no weights"),
    ],
)
def test_another_kind_of_adapter(cli, base, tmp_path, out, config, step):
    source = base(tiny_config("llama"))
    peft.get_peft_model(CAUSAL.from_pretrained(source), config).save_pretrained(tmp_path / "adapter")
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=[step])


def test_one_tensor_is_counted_in_the_singular(base, trained, merges):
    model = trained(CAUSAL.from_pretrained(base(tiny_config("llama"))), target_modules=["0.mlp.up_proj"])
    assert any(note.endswith("into 1 tensor") for note in merges(model).notes)
