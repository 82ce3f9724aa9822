"""What is particular to hybrids, prediction layers and towers, beyond the files of Megatron-Bridge."""

import json
import re
import shutil

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import Rank
from tests.live.helpers import blank
from tests.support.folders import assert_same, edit_json, load, save_file
from tests.support.reference import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
QWEN, DEEPSEEK, NEMOTRON, GEMMA = (
    ROOT / "bridge" / name
    for name in ("qwen35-vl-mtp-tp2", "deepseekv3-mtp-tp2-ep2", "nemotronh-tp2", "gemma3-vl-tp1")
)
NORM, OUT_NORM = "model.layers.0.linear_attn.norm.weight", "decoder.layers.0.self_attention.out_norm.weight"
BRIDGE = npar.Megatron(format="bridge")


def copy(folder, to, change=dict):
    """A writable copy of a Hugging Face folder, whose tensors `change` may replace."""
    shutil.copytree(folder, to, copy_function=shutil.copyfile)
    to.chmod(0o755)
    save_file(change(load(to)), to / "model.safetensors")
    return to


def test_the_norm_less_one_is_named_with_what_it_lost(tiny_checkpoint, tmp_path):
    src = tiny_checkpoint("qwen3_next")
    report = npar.convert(src, tmp_path / "exact", npar.Megatron(), fsync=False)
    assert any(f"subtracted from {NORM}. No bits were lost" in note for note in report.notes)
    weights = load(src)
    weights[NORM][0] = 0.001
    save_file(weights, src / "model.safetensors")
    report = npar.convert(src, tmp_path / "rounded", npar.Megatron(), fsync=False)
    assert any(f"Bits were lost: the results in {NORM}" in warning for warning in report.warnings)
    report = npar.convert(src, tmp_path / "wide", npar.Megatron(), dtype="fp32", fsync=False)
    assert not any("Bits were lost" in warning for warning in report.warnings)
    assert npar.open_checkpoint(tmp_path / "wide")[NORM][...][0] == weights[NORM][0]


def test_a_live_model_holds_the_norm_less_one(tiny_checkpoint, tmp_path):
    src, at = tiny_checkpoint("qwen3_5_text", dtype="fp32"), (npar.Megatron(), Rank())
    plain, shard = npar.load_shard(src), npar.load_shard(src, *at)
    np.testing.assert_array_equal(shard[OUT_NORM], plain[NORM] - 1)
    filled = blank(shard)
    npar.load_into(filled, src, *at)
    assert_same(filled, shard)
    assert npar.verify_shards(shard, src, *at)
    for source, target, expected in (
        (plain, (blank(shard), *at), shard),
        ((shard, *at), (blank(plain), "hf"), plain),
    ):
        with npar.Sync(source, target, src) as sync:
            sync()
            assert sync.verify()
        assert_same(target[0], expected)
    npar.save_shard(shard, tmp_path / "plain", *at, config=src, to="hf")
    npar.save_shard(plain, tmp_path / "less", config=src, to="megatron")
    assert_same(load(tmp_path / "plain"), plain)
    assert_same(npar.load_shard(tmp_path / "less", *at), shard)


def test_between_megatrons_the_stored_bits_pass(tiny_checkpoint, tmp_path):
    src, at = tiny_checkpoint("qwen3_next"), (npar.Megatron(), Rank())
    shard = npar.load_shard(src, *at)
    shard[OUT_NORM][:] = 1e-4  # which is lost beside one
    npar.save_shard(shard, tmp_path / "saved", *at, config=src)
    npar.convert(tmp_path / "saved", tmp_path / "cut", npar.Megatron(tp=2, format="torch"), fsync=False)
    assert_same(npar.load_shard(tmp_path / "cut", *at), shard)
    target = blank(shard)
    npar.Sync((shard, *at), (target, *at), src)()
    assert_same(target, shard)


def test_a_rank_joins_its_blocks_of_the_sections(tiny_checkpoint):
    src = tiny_checkpoint("qwen3_5_text")
    theirs = {name.rpartition("linear_attn.")[2]: x for name, x in load(src).items() if ".0.linear" in name}
    sections = [
        *np.split(theirs["in_proj_qkv.weight"], [16, 32]),
        *(theirs[f"in_proj_{n}.weight"] for n in "zba"),
    ]
    ours = npar.load_shard(src, npar.Megatron(tp=2), Rank(1))[
        "decoder.layers.0.self_attention.in_proj.weight"
    ]
    assert_same({"w": ours}, {"w": np.concatenate([np.split(one, 2)[1] for one in sections])})


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_next", {"linear_num_key_heads": 2}), ("nemotron_h", {"mamba_n_groups": 2})],
)
def test_no_cut_falls_inside_a_head_or_a_group(tiny_checkpoint, out, family, changes):
    with pytest.raises(npar.LayoutError, match=f"{next(iter(changes))}=2.*tp can be 1 or 2"):
        npar.convert(tiny_checkpoint(family, **changes), out, npar.Megatron(tp=4))


def test_a_config_with_other_heads_of_the_same_shapes_is_refused(tmp_path, out):
    config = json.loads((NEMOTRON / "hf/config.json").read_text()) | {"n_groups": 2, "ssm_state_size": 12}
    with pytest.raises(npar.CheckpointError, match="mamba_num_groups=4 where the config gives 2"):
        npar.convert(NEMOTRON / "sharded", out, config=config)


def test_trained_prediction_layers_win_over_the_originals(tmp_path, out):
    at = npar.Megatron(prediction_layers=True), Rank()
    shard = npar.load_shard(DEEPSEEK / "hf", *at)
    assert not any("mtp" in name for name in npar.load_shard(DEEPSEEK / "hf", npar.Megatron()))
    shard["mtp.layers.0.enorm.weight"][:] = 5
    shard["embedding.word_embeddings.weight"][:128] = 7
    npar.save_shard(shard, tmp_path / "run", *at, config=DEEPSEEK / "hf")
    (tmp_path / "run/neuronpar.json").unlink()  # as in a trainer's own save
    npar.convert(tmp_path / "run", out, extras_from=DEEPSEEK / "hf", fsync=False)
    ours = load(out)
    assert ours.keys() == load(DEEPSEEK / "hf").keys()
    assert (ours["model.layers.2.enorm.weight"] == 5).all()
    assert (ours["model.layers.2.embed_tokens.weight"] == 7).all()
    target = blank(npar.load_shard(out, drop="model.layers.2.*"))
    npar.Sync((shard, *at), target, DEEPSEEK / "hf")()
    assert_same(target, {name: ours[name] for name in target})


def fused(weights):
    start = "model.layers.2.mlp.experts."
    own = {
        part: [weights.pop(f"{start}{i}.{part}_proj.weight") for i in range(4)]
        for part in ("gate", "up", "down")
    }
    return weights | {
        start + "gate_up_proj": np.concatenate([own["gate"], own["up"]], 1),
        start + "down_proj": np.stack(own["down"]),
    }


def test_prediction_layers_keep_their_form_and_their_own_copies(tmp_path, out):
    head = "model.layers.2.shared_head.head.weight"
    src = copy(DEEPSEEK / "hf", tmp_path / "src", lambda weights: fused(weights) | {head: -weights[head]})
    at = npar.Megatron(tp=2, ep=2, prediction_layers=True), Rank(tp=1, ep=1)
    assert_same(npar.load_shard(src, *at), npar.load_shard(DEEPSEEK / "sharded", *at))
    npar.convert(src, tmp_path / "run", npar.Megatron(tp=2, ep=2, format="bridge"), fsync=False)
    npar.convert(tmp_path / "run", out, fsync=False)
    assert_same(load(out), load(src))


def test_prediction_layers_of_another_make_are_kept_beside(tmp_path, out):
    src = copy(
        DEEPSEEK / "hf",
        tmp_path / "src",
        lambda weights: weights | {"model.layers.2.more.weight": np.ones(2)},
    )
    report = npar.convert(src, tmp_path / "run", npar.Megatron(), fsync=False)
    assert not any("--mtp-num-layers" in note for note in report.notes)
    assert npar.verify(tmp_path / "run", src)
    report = npar.convert(DEEPSEEK / "hf", out, npar.Megatron(), fsync=False)
    assert "--mtp-num-layers 1" in report.notes[0]


@pytest.mark.parametrize(("rank", "noted"), [(24, False), (None, True)])
def test_a_note_tells_of_the_norm_that_megatron_adds_to_whole_queries(tiny_checkpoint, out, rank, noted):
    report = npar.convert(tiny_checkpoint("deepseek_v3", q_lora_rank=rank), out, npar.Megatron(), fsync=False)
    assert any("a norm before the queries" in note for note in report.notes) == noted


def test_a_tower_under_its_older_names_goes_to_the_same_keys_and_comes_back(tmp_path, out):
    def older(weights):
        return {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in weights.items()}

    src = copy(GEMMA / "hf", tmp_path / "src", older)
    npar.convert(src, tmp_path / "run", BRIDGE, fsync=False)
    npar.convert(tmp_path / "run", out, fsync=False)
    assert_same(load(out), load(src))
    (tmp_path / "run/neuronpar.json").unlink()
    assert npar.verify(tmp_path / "run", GEMMA / "sharded")


def test_a_tower_that_the_config_does_not_describe_is_refused(tmp_path, out):
    src = copy(QWEN / "hf", tmp_path / "src")
    config = json.loads((src / "config.json").read_text())
    edit_json(src / "config.json", vision_config=config["vision_config"] | {"depth": 3})
    with pytest.raises(npar.LayoutError, match=r"vision_config describes.*blocks\.2"):
        npar.convert(src, out, BRIDGE)
    with pytest.raises(npar.CheckpointError, match=r"vision_model.* has the shape \[2, 16\]"):
        npar.convert(QWEN / "sharded", out, config=src)


def test_trained_float32_values_of_mamba_are_not_narrowed(tmp_path, out):
    name = "backbone.layers.0.mixer.A_log"
    src = copy(NEMOTRON / "hf", tmp_path / "src", lambda weights: weights | {name: np.full(8, 0.1, "f")})
    npar.convert(src, tmp_path / "run", BRIDGE, fsync=False)
    npar.convert(tmp_path / "run", out, fsync=False)
    assert_same({name: load(out)[name]}, {name: load(src)[name]})


def test_only_a_loaders_files_come_from_the_model_that_a_run_names(tmp_path, out):
    shutil.copytree(NEMOTRON / "sharded", tmp_path / "run")
    (copy(NEMOTRON / "hf", tmp_path / "hf") / "private.py").write_text("")
    report = npar.convert(tmp_path / "run", out, fsync=False)
    assert any(f"taken from {tmp_path / 'hf'}" in note for note in report.notes)
    assert (out / "generation_config.json").exists()
    assert not (out / "private.py").exists()


def test_a_url_that_a_run_names_is_not_followed(tmp_path, out):
    fsspec = pytest.importorskip("fsspec")
    fsspec.filesystem("memory").pipe("/origin/config.json", (NEMOTRON / "hf/config.json").read_bytes())
    shutil.copytree(NEMOTRON / "sharded", tmp_path / "run", copy_function=shutil.copyfile)
    saved = tmp_path / "run/iter_0000000/run_config.yaml"
    saved.write_text(re.sub("(hf_model_id|tokenizer_model): .*", r"\1: memory://origin", saved.read_text()))
    with pytest.raises(npar.CheckpointError, match="give --config memory://origin"):
        npar.convert(tmp_path / "run", out)
    npar.convert(tmp_path / "run", out, config="memory://origin", fsync=False)


def test_overwriting_replaces_an_import_but_not_a_runs_first_iteration(tiny_checkpoint, out):
    npar.convert(tiny_checkpoint(), out, BRIDGE, fsync=False)
    npar.convert(tiny_checkpoint(), out, npar.Megatron(), overwrite=True, fsync=False)
    assert not (out / "iter_0000000").exists()
    shutil.copytree(out / "release", out / "iter_0000000")
    npar.convert(tiny_checkpoint(), out, npar.Megatron(tp=2), overwrite=True, fsync=False)
    assert (out / "iter_0000000/.metadata").exists()
