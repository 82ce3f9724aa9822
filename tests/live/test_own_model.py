"""Live models that are not what their configs say. The judge is save_pretrained."""

import copy

import pytest

import neuronpar as npar
from tests.live.helpers import config_of
from tests.live.test_trainer_objects import module_of
from tests.support.ranks import TRANSFORMERS, run_on_ranks

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")]

from torch.distributed.fsdp import fully_shard  # noqa: E402

from tests.support.any_model import assert_equal, build, reloaded, scrambled, stored  # noqa: E402

REWARD = "AutoModelForSequenceClassification"
TASKS = [REWARD, "AutoModelForTokenClassification", "AutoModelForQuestionAnswering", "AutoModel"]


def from_base(folder, auto, tied=False, **options):
    build("llama", tie_word_embeddings=tied).save_pretrained(folder)
    return scrambled(getattr(transformers, auto).from_pretrained(folder, **options), 1)


def assert_saved_as_by_transformers(model, folder):
    theirs = folder.with_name("theirs")
    copy.deepcopy(model).save_pretrained(theirs)  # which changes the config
    assert_equal(stored(folder), stored(theirs))
    assert npar.verify(folder, theirs)
    loaded = [reloaded(model, one) for one in (folder, theirs)]
    configs = [one.config.to_dict() | {"_name_or_path": ""} for one in loaded]
    assert configs[0] == configs[1]
    assert getattr(loaded[0], "generation_config", None) == getattr(loaded[1], "generation_config", None)


@pytest.mark.parametrize(("auto", "tied"), [*((auto, False) for auto in TASKS), (REWARD, True)])
def test_a_task_model_is_saved_in_any_layout_and_synced(tmp_path, out, auto, tied):
    model = from_base(tmp_path / "base", auto, tied)
    npar.save_shard(torch.nn.DataParallel(model), out, fsync=False)
    assert_saved_as_by_transformers(model, out)
    npar.save_shard(model, tmp_path / "neuron", to=npar.Neuron(tp=2), fsync=False)
    with pytest.warns(npar.CheckpointWarning, match="a model without output_layer"):
        npar.save_shard(model, tmp_path / "megatron", to=npar.Megatron(tp=2), fsync=False)
    assert npar.verify(tmp_path / "neuron", out) and npar.verify(tmp_path / "megatron", out)
    target = scrambled(copy.deepcopy(model), 2)
    npar.Sync(model, target)()
    assert_equal(target.state_dict(), model.state_dict())


def _save_with_fsdp2(folder):
    model = scrambled(getattr(transformers, REWARD).from_pretrained(folder / "base"), 1)
    fully_shard(model.model)
    npar.save_shard(fully_shard(model), folder / "saved", fsync=False)


def test_fsdp2_saves_a_reward_model(tmp_path):
    model = from_base(tmp_path / "base", REWARD)
    run_on_ranks(_save_with_fsdp2, 2, tmp_path, preload=TRANSFORMERS)
    assert_saved_as_by_transformers(model, tmp_path / "saved")


def test_a_head_that_is_lost_is_an_error(out):
    model = build("llama")
    model.lm_head = None
    with pytest.raises(npar.LayoutError, match=r"missing: lm_head.weight$"):
        npar.save_shard(model, out)
    with pytest.raises(npar.LayoutError, match=r"missing: lm_head.weight\n.*architectures"):
        npar.save_shard(model.state_dict(), out, config=model.config)


@pytest.mark.parametrize(
    ("name", "auto"),
    [("bert", REWARD), ("gemma3", "AutoModelForImageTextToText"), ("llava", "AutoModel")],
)
def test_a_model_that_was_built_from_a_config(out, name, auto):
    model = build(name, auto)
    npar.save_shard(model, out, fsync=False)
    assert_saved_as_by_transformers(model, out)


def test_a_trainers_own_class_is_not_named(tiny_checkpoint, out):
    class ParallelLlama(transformers.LlamaForCausalLM):
        pass

    src, layout = tiny_checkpoint(), npar.Neuron()
    model = ParallelLlama(transformers.AutoConfig.from_pretrained(src, architectures=None))
    model._modules = module_of(npar.load_shard(src, layout, framework="torch"))._modules
    npar.save_shard(model, out, layout, to="hf", fsync=False)
    assert config_of(out)["architectures"] == ["LlamaForCausalLM"]


def test_the_bases_config_does_not_undo_what_training_changed(tmp_path):
    reward = from_base(tmp_path / "base", REWARD, num_labels=1, pad_token_id=0)
    causal = from_base(tmp_path / "base", "AutoModelForCausalLM")
    causal.resize_token_embeddings(100, mean_resizing=False)
    causal.generation_config.eos_token_id = [2, 7]
    for name, model in {"reward": reward, "causal": causal}.items():
        npar.save_shard(model, tmp_path / name / "saved", config=tmp_path / "base", fsync=False)
        assert_saved_as_by_transformers(model, tmp_path / name / "saved")


def test_a_body_comes_from_a_model_with_another_head(tmp_path):
    reward, causal = from_base(tmp_path, REWARD), build("llama")
    with pytest.warns(npar.CheckpointWarning, match="no place for .*: lm_head.weight"):
        npar.load_into(reward, tmp_path, ignore=["score.*"])
    assert_equal(reward.model.state_dict(), causal.model.state_dict())
    with npar.Sync(scrambled(causal, 2), reward, ignore=["score.*", "lm_head.*"]) as sync:
        sync()
        assert sync.verify()
    assert_equal(reward.model.state_dict(), causal.model.state_dict())


def test_sync_sends_a_head_that_was_untied_after_loading():
    source, target, tied = (build("llama", seed=seed, tie_word_embeddings=True) for seed in range(3))
    for model in source, target:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    npar.Sync(source, target)()
    assert_equal(target.state_dict(), source.state_dict())
    with pytest.raises(npar.LayoutError, match="shares memory"):
        npar.Sync(source, tied)


def test_a_tie_that_transformers_would_not_restore_keeps_both_names(out):
    model = build("cohere", tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    npar.save_shard(model, out, fsync=False)
    assert_equal(reloaded(model, out).state_dict(), model.state_dict())


def test_a_load_does_without_what_save_pretrained_leaves_out(out):
    saved, model = (build("marian", "AutoModelForSeq2SeqLM", seed) for seed in (0, 1))
    saved.save_pretrained(out)
    npar.load_into(model, out)
    assert_equal({name: model.state_dict()[name] for name in stored(out)}, stored(out))


@pytest.mark.parametrize("children", [["module", "head"], ["module"], ["actor", "head"]], ids=str)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_plain_module_keeps_its_own_names(out, children, wrapped):
    def make(seed):
        parts = {name: build("llama") if name == "actor" else torch.nn.Linear(2, 2) for name in children}
        return scrambled(torch.nn.ModuleDict(parts), seed)

    saved, loaded, synced = map(make, range(3))
    source = torch.nn.DataParallel(saved) if wrapped else saved
    npar.save_shard(source, out, fsync=False)
    assert_equal(stored(out), saved.state_dict())
    npar.load_into(loaded, out)
    npar.Sync(source, synced)()
    for model in loaded, synced:
        assert_equal(model.state_dict(), saved.state_dict())


def test_a_models_own_code_is_saved_with_it(tmp_path, out, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base, code = tmp_path / "base", "import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n"
    model = build("llama")
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_own.Own"}
    model.save_pretrained(base)
    (base / "modeling_own.py").write_text(code)
    load = transformers.AutoModelForCausalLM.from_pretrained
    npar.save_shard(load(base, trust_remote_code=True), out, fsync=False)
    loaded = load(out, trust_remote_code=True)
    assert loaded.config.architectures == [type(loaded).__name__] == ["Own"]
    assert_equal(loaded.state_dict(), model.state_dict())
