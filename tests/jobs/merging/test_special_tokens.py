"""The end and padding tokens that training chose."""

import pytest

import neuronpar as npar
from neuronpar.testing.generate import tiny_config
from tests.jobs.merging.helpers import CAUSAL, CLASSIFIER, QV, TOKENS, torch, transformers
from tests.support.folders import read_json

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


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
    [("llama", 2, True), ("llama", [2, 3], True), ("llama", 2, False), ("olmo", 2, True)],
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


@pytest.mark.parametrize(("family", "pad"), [("llama", None), ("llama", 0), ("olmo", None)])
def test_a_reward_model_scores_batches_padded_as_in_training(base, trained, merges, tmp_path, family, pad):
    source = base(tiny_config("llama", pad_token_id=pad) | {"model_type": family, "architectures": None})
    model = CLASSIFIER.from_pretrained(source, num_labels=1, pad_token_id=4)
    model = trained(model, task_type="SEQ_CLS", **QV)
    save_tokenizer(tmp_path / "adapter", pad_token="t4")
    merges(model, CLASSIFIER, input_ids=torch.tensor([[1, 5, 9, 4, 4], [1, 5, 9, 7, 8]]))
