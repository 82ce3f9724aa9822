"""Resized vocabularies, and embeddings that are tied to a head."""

import json

import pytest

from neuronpar.models import renaming, vocabulary
from neuronpar.testing.generate import tiny_config
from tests.jobs.merging.helpers import CAUSAL, QV, TOKENS, auto_for, small, torch, transformers, whole
from tests.support.folders import edit_json, read_json

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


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
    model = CAUSAL.from_pretrained(base(tiny_config("llama") | {"model_type": "olmo", "architectures": None}))
    model.resize_token_embeddings(99, mean_resizing=False)
    merges(trained(model, **QV))


def as_torch_file(source, auto):
    """Which has a tied tensor under all of its names."""
    torch.save(auto.from_pretrained(source).state_dict(), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("name", "task", "options", "how"),
    [
        ("cohere", "ForCausalLM", whole("embed_tokens"), "unstated"),
        ("cohere", "ForCausalLM", whole("embed_tokens"), "torch"),
        ("cohere", "ForCausalLM", whole("lm_head"), "resized"),
        ("cohere", "ForCausalLM", {"target_modules": ["lm_head"]}, "torch"),
        ("cohere", "ForCausalLM", {"target_modules": ["embed_tokens"]}, "resized"),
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
        ("cohere", "ForCausalLM", {**QV, "trainable_token_indices": [5, 70]}),
        ("cohere", "ForCausalLM", {**QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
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
    source = base(small("cohere"))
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
