"""Megatron-style names, a padded vocabulary, and embeddings that stay whole."""

import shutil

import numpy as np
import pytest

import neuronpar as npar
from tests.support.folders import assert_same, edit_json, load, load_torch, read_json

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
ATTENTION = "language_model.encoder.layers.0.self_attention."
EMBEDDING = "model.embed_tokens.weight"


def rank_state(folder, tp):
    return load_torch(next(folder.rglob(f"dp_rank_00_tp_rank_{tp:02}_pp_rank_00.pt")))


def megatron_style(model, folder, **options):
    layout = npar.Neuron(tp=2, format="nxd", names="megatron", xser=False, **options)
    npar.convert(model, folder, to=layout, fsync=False)
    return folder


@pytest.mark.parametrize(
    ("kv_heads", "stored", "parts"), [(8, "query_key_value", "qkv"), (4, "key_value", "kv")]
)
def test_megatron_style_rows_are_as_nxd_training_views_them(tiny_checkpoint, out, kv_heads, stored, parts):
    model = tiny_checkpoint(num_attention_heads=8, num_key_value_heads=kv_heads)
    full = load(model)
    viewed = rank_state(megatron_style(model, out), 1)[f"{ATTENTION}{stored}.weight"]
    viewed = viewed.reshape(kv_heads // 2, len(parts), -1, 32)
    for i, part in enumerate(parts):
        expected = np.split(full[f"model.layers.0.self_attn.{part}_proj.weight"], 2)[1]
        assert np.array_equal(viewed[:, i].reshape(-1, 32), expected)
    report = npar.verify(out, model)
    assert report and not report.warnings


@pytest.mark.parametrize("kv_heads", [8, 4])
def test_a_trainers_save_is_read_head_by_head(tiny_checkpoint, out, kv_heads):
    model = tiny_checkpoint(num_attention_heads=8, num_key_value_heads=kv_heads)
    (megatron_style(model, out) / "neuronpar.json").unlink()
    for marker in ("checkpoint", "done", "user_content.pt"):
        (out / marker).write_text("1")
    report = npar.verify(out, model)
    assert report and not report.warnings


@pytest.mark.parametrize(("kv_heads", "warns"), [(8, True), (4, True), (2, False)])
def test_the_converters_order_is_read_with_a_warning_where_it_matters(tiny_checkpoint, out, kv_heads, warns):
    model = tiny_checkpoint(num_attention_heads=8, num_key_value_heads=kv_heads)
    (megatron_style(model, out, qkv_order="parts") / "neuronpar.json").unlink(missing_ok=True)
    full = load(model)
    parts = [np.split(full[f"model.layers.0.self_attn.{part}_proj.weight"], 2)[0] for part in "qkv"]
    assert np.array_equal(rank_state(out, 0)[ATTENTION + "query_key_value.weight"], np.vstack(parts))
    report = npar.verify(out, model)
    assert report and any("NxD's converter" in warning for warning in report.warnings) == warns


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def odd(request, tiny_checkpoint):
    return tiny_checkpoint(vocab_size=103, tie_word_embeddings=request.param)


@pytest.fixture
def padded(cli, odd, tmp_path):
    err = cli.convert(odd, tmp_path / "padded", "--to=neuron", "--tp=4", "--padded-vocab-size=108").err
    assert "softmax" in err
    return tmp_path / "padded"


def test_padding_is_zeros_and_in_the_config(odd, padded):
    rows = np.vstack([rank_state(padded, tp)[EMBEDDING] for tp in range(4)])
    assert np.array_equal(rows[:103], load(odd)[EMBEDDING]) and rows.shape[0] == 108
    assert (
        not rows[103:].astype("f4").any()
        and not rank_state(padded, 3)["lm_head.weight"][-5:].astype("f4").any()
    )
    assert read_json(padded / "config.json")["vocab_size"] == 108


@pytest.mark.parametrize("given", [False, True], ids=["own config", "the original's"])
def test_the_way_back_trims(cli, odd, padded, out, given):
    (padded / "neuronpar.json").unlink(missing_ok=True)  # a trainer saves only the config again
    assert "padding is left out" in cli.convert(padded, out, *(["--config", odd] if given else [])).err
    assert_same(load(out), load(odd))
    assert read_json(out / "config.json") == read_json(odd / "config.json")
    assert npar.verify(padded, odd) and npar.verify(odd, padded)


def test_the_padded_config_keeps_the_rows(cli, padded, out):
    cli.convert(padded, out, "--config", padded / "config.json")
    assert load(out)[EMBEDDING].shape[0] == read_json(out / "config.json")["vocab_size"] == 108


def test_rows_that_the_tokenizer_uses_are_not_trimmed(cli, padded, out):
    (padded / "added_tokens.json").write_text('{"<tool>": 104}')
    cli.convert(padded, out)
    assert load(out)[EMBEDDING].shape[0] == read_json(out / "config.json")["vocab_size"] == 108


def test_weights_beside_the_padded_config_fit_it(cli, padded):
    cli.ok("consolidate", padded)
    assert load(padded)[EMBEDDING].shape[0] == 108


def test_a_vocabulary_that_grew_since_is_not_trimmed(tiny_checkpoint, out):
    shards = tiny_checkpoint(vocab_size=112, layout=npar.Neuron(tp=4))
    edit_json(shards / "config.json", neuronpar_vocab_padding=[103, 108])
    npar.convert(shards, out, fsync=False)
    assert load(out)[EMBEDDING].shape[0] == 112


def test_rows_that_no_padding_explains_are_refused(cli, odd, padded, out):
    shutil.copy(odd / "config.json", padded)
    cli.refuses(padded, out, naming=["vocab_size=103"])


@pytest.mark.parametrize(("size", "naming"), [(100, ["less than", "103"]), (105, ["105", "108"])])
def test_a_padded_size_that_cannot_work(cli, odd, out, size, naming):
    cli.refuses(odd, out, "--to=neuron", "--tp=4", f"--padded-vocab-size={size}", naming=naming)


def test_embeddings_that_stay_whole(cli, odd, out):
    cli.convert(odd, out, "--to=neuron", "--tp=4", "--no-parallelize-embeddings")
    assert np.array_equal(rank_state(out, 3)[EMBEDDING], load(odd)[EMBEDDING])
    assert npar.verify(out, odd)
