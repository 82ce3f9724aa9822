"""The task's head that an adapter brings."""

import pytest

import neuronpar as npar
from neuronpar.testing.generate import tiny_config
from tests.jobs.merging.helpers import CLASSIFIER, QV, auto_for, small, torch, whole
from tests.support.folders import edit_json, load, read_json

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]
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


@pytest.mark.parametrize("name", ["llama", "diffllama"])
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


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("qwen3", True), ("olmo", False)])
def test_a_reward_or_classification_head(base, trained, merges, out, family, tied, labels):
    config = tiny_config("llama", tie_word_embeddings=tied, pad_token_id=0, head_dim=8)
    source = base(config | {"model_type": family, "architectures": None})
    merges(
        trained(CLASSIFIER.from_pretrained(source, num_labels=labels), task_type="SEQ_CLS", **QV), CLASSIFIER
    )
    assert read_json(out / "config.json")["architectures"][0].endswith("ForSequenceClassification")


def test_a_score_makes_a_classifier_whatever_the_task_type_says(base, trained, merges, tmp_path, out):
    model = trained(CLASSIFIER.from_pretrained(base(small("gpt_neox")), num_labels=3), **whole("score"))
    edit_json(tmp_path / "adapter/adapter_config.json", task_type="CAUSAL_LM", auto_mapping=None)
    assert not merges(model, CLASSIFIER).warnings
    assert read_json(out / "config.json")["architectures"] == ["GPTNeoXForSequenceClassification"]
