"""Models and folders as people have them: what converts exactly, and what is refused with a way out."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import neuronpar as npar
from neuronpar import CheckpointError, CheckpointWarning, LayoutError, Megatron
from neuronpar.models import Model, families
from neuronpar.testing.generate import generate, tiny_config
from tests.support import megatron_files as files
from tests.support.megatron_scratch import Scratch

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
LAYER = "decoder.layers.0."
FORMATS = pytest.mark.parametrize("format", ["torch_dist", "torch"])


@pytest.fixture
def job(tmp_path):
    return Scratch(tmp_path)


def check(layout, family="llama", **config):
    layout.check(Model(tiny_config(family, **config)))


@pytest.mark.parametrize("spelling", ["rope_theta", "rope_parameters"])
def test_both_spellings_of_rope_are_read_and_written(job, spelling):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    job.write(Megatron(), **{spelling: rope.get(spelling, rope)})
    assert "--rotary-base 500000 " in job.report.notes[0]
    files.remove(job.out / "config.json")
    with pytest.warns(CheckpointWarning, match="llama config was derived"):
        job.assert_exact()
    config = files.config_of(job.root / "back")
    assert (config["rope_theta"], config["rope_parameters"]) == (5e5, rope)


def test_only_the_last_stage_gets_a_copy_of_a_tied_embedding(job):
    job.write(Megatron(pp=4, format="torch"), tie_word_embeddings=True, num_hidden_layers=4)
    stages = [job.rank(f"00_00{pp}") for pp in range(4)]
    assert [sorted({EMBEDDING, HEAD} & stage.keys()) for stage in stages] == [[EMBEDDING], [], [], [HEAD]]
    assert np.array_equal(stages[0][EMBEDDING], stages[3][HEAD])
    job.assert_exact()


def test_a_head_that_drifted_from_the_embedding_is_kept(job):
    hf = job.write(Megatron(pp=2, format="torch"), tie_word_embeddings=True)
    job.edit("00_001", lambda saved: saved["model"].update({HEAD: saved["model"][HEAD] ^ 1}))
    with pytest.warns(CheckpointWarning, match="Both are kept"):
        files.assert_same(job.back(), hf | {"lm_head.weight": hf["model.embed_tokens.weight"] ^ 1})
    assert files.config_of(job.root / "back")["tie_word_embeddings"] is False


def test_biases_follow_their_rows_and_small_tensors_are_replicated(job):
    hf = job.write(Megatron(tp=2, format="torch"), attention_bias=True, mlp_bias=True)
    q, k, v = (hf[f"model.layers.0.self_attn.{letter}_proj.bias"] for letter in "qkv")
    gate, up = (hf[f"model.layers.0.mlp.{name}_proj.bias"] for name in ("gate", "up"))
    rank = job.rank("01")
    assert np.array_equal(rank[LAYER + "self_attention.linear_qkv.bias"], np.r_[q[16:], k[8:], v[8:]])
    assert np.array_equal(rank[LAYER + "mlp.linear_fc1.bias"], np.r_[gate[24:], up[24:]])
    assert np.array_equal(rank[LAYER + "mlp.linear_fc2.bias"], hf["model.layers.0.mlp.down_proj.bias"])
    job.assert_exact()


def test_fused_qkv_is_regrouped(job):
    hf = job.write(Megatron(format="torch"), "phi3")
    rows = np.r_[0:16, 32:40, 48:56, 16:32, 40:48, 56:64]
    fused = hf["model.layers.0.self_attn.qkv_proj.weight"]
    assert np.array_equal(job.rank("00")[LAYER + "self_attention.linear_qkv.weight"], fused[rows])


def test_fused_and_separate_experts_give_the_same_shards(job):
    hf = job.write(Megatron(format="torch"), "qwen3_moe", num_experts=12, num_hidden_layers=1)
    prefix, tensors = "model.layers.0.mlp.experts.", load_file(job.hf / "model.safetensors")

    def stack(name):
        return np.stack([tensors.pop(f"{prefix}{expert}.{name}_proj.weight") for expert in range(12)])

    tensors |= {
        prefix + "gate_up_proj": np.hstack([stack("gate"), stack("up")]),
        prefix + "down_proj": stack("down"),
    }
    save_file(tensors, job.hf / "model.safetensors")
    npar.convert(job.hf, job.root / "fused", Megatron(format="torch"), fsync=False)
    rank = job.rank("00")
    files.assert_same(files.rank_tensors(job.root / "fused/release/mp_rank_00"), rank)
    assert np.array_equal(rank[LAYER + "mlp.experts.linear_fc2.weight10"], hf[prefix + "10.down_proj.weight"])


@pytest.mark.filterwarnings("ignore:the weights are exact")
@pytest.mark.parametrize(
    ("family", "module", "rows"),
    [("llama4_text", "feed_forward", np.r_[:32]), ("gpt_oss", "mlp", np.r_[0:32:2, 1:32:2])],
)
def test_the_family_decides_the_axes_of_square_fused_experts(job, family, module, rows):
    hf = job.write(Megatron(), family, intermediate_size=16)
    ours = files.global_tensors(job.out / "release")["decoder.layers.mlp.experts.experts.linear_fc1.weight"]
    assert np.array_equal(ours[1, 3], hf[f"model.layers.1.{module}.experts.gate_up_proj"][3].T[rows])
    job.assert_exact()


def test_each_layer_is_mapped_by_its_own_kind(job):
    hf = job.write(Megatron(ep=2, format="torch"), "deepseek_v3")
    for ep in range(2):
        rank = job.rank(f"00_00{ep}")
        for ours, theirs in (
            ("0.mlp.linear_fc2.weight", "0.mlp"),
            ("1.mlp.shared_experts.linear_fc2.weight", "1.mlp.shared_experts"),
            ("1.mlp.experts.linear_fc2.weight1", f"1.mlp.experts.{2 * ep + 1}"),
        ):
            assert np.array_equal(
                rank["decoder.layers." + ours], hf[f"model.layers.{theirs}.down_proj.weight"]
            )
    assert "--moe-layer-freq '[0,1]'" in job.report.notes[0]


def test_tp_above_the_kv_heads_cuts_the_fused_rows_and_copies_nothing(job):
    hf = job.write(Megatron(tp=4, format="torch"))
    q, k, v = (hf[f"model.layers.0.self_attn.{letter}_proj.weight"] for letter in "qkv")
    for tp, rows in enumerate([q[:16], np.r_[k[:8], v[:8]], q[16:], np.r_[k[8:], v[8:]]]):
        assert np.array_equal(job.rank(f"0{tp}")[LAYER + "self_attention.linear_qkv.weight"], rows)


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"tp": 4}, {"num_attention_heads": 14}, "14 attention heads .* tp can be 1 or 2$"),
        (
            {"tp": 4},
            {"num_attention_heads": 12, "num_key_value_heads": 6},
            "6 KV heads .* can be 1, 2, 3, 6 or 12",
        ),
        ({"ep": 4}, {"num_local_experts": 6}, "6 experts .* ep can be 1, 2, 3 or 6"),
        ({"etp": 5}, {"intermediate_size": 6}, "intermediate_size=6 .* etp can be 1, 2, 3 or 6"),
        ({"pp": 3}, {"num_hidden_layers": 4}, "4 layers .* pp can be 1, 2 or 4"),
        ({"pp": 2, "vpp": 2}, {}, "vpp can be 1"),
        ({"vpp": 2}, {}, "needs pp of 2"),
        (
            {"pp": 2, "first_stage_layers": 1, "last_stage_layers": 2},
            {},
            "together the end stages can have 2",
        ),
        ({"tp": 2, "etp": 1, "format": "torch"}, {}, "would save nothing; etp can be 2"),
        ({"etp": 2, "format": "torch"}, {}, "overwrite one another's experts; etp can be 1"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_do(options, config, message):
    with pytest.raises(LayoutError, match=message):
        check(Megatron(**options), "mixtral", **config)


def test_the_vocabulary_is_padded_with_zeros(job):
    hf = job.write(Megatron(tp=8), vocab_size=103, num_attention_heads=8)
    stored = files.global_tensors(job.out / "release")[HEAD]
    assert (
        len(stored) == 1024 and np.array_equal(stored[:103], hf["lm_head.weight"]) and not stored[103:].any()
    )
    job.assert_exact()
    for rows in (96, 105):
        with pytest.raises(LayoutError, match=f"padded_vocab_size={rows} .* it can be 1(04|12)"):
            check(Megatron(tp=8, padded_vocab_size=rows), vocab_size=103, num_attention_heads=8)


@FORMATS
def test_resharding_pads_anew_and_an_unknown_size_is_asked_for(job, format):
    job.write(Megatron(padded_vocab_size=112, format=format), vocab_size=100)
    job.set_args(vocab_size=97, tokenizer_type="HuggingFaceTokenizer")
    npar.convert(job.out, job.root / "wider", Megatron(tp=2, padded_vocab_size=128), fsync=False)
    assert len(files.global_tensors(job.root / "wider/release")[EMBEDDING]) == 128
    files.remove(job.out / "config.json")
    job.refused("true vocab_size.*--config")
    job.assert_exact(job.root / "wider")


def test_every_layer_appears_once_in_uneven_virtual_stages(job):
    layout = Megatron(pp=3, vpp=2, first_stage_layers=2, format="torch")
    hf = job.write(layout, num_hidden_layers=10)
    name = "model{}.decoder.layers.{}.mlp.linear_fc2.weight"
    for pp, chunks in enumerate([[[0], [5]], [[1, 2], [6, 7]], [[3, 4], [8, 9]]]):
        expected = {
            name.format(chunk, local): hf[f"model.layers.{layer}.mlp.down_proj.weight"]
            for chunk, layers in enumerate(chunks)
            for local, layer in enumerate(layers)
        }
        files.assert_same({key: x for key, x in job.rank(f"00_00{pp}").items() if "fc2" in key}, expected)
    job.assert_exact()


@pytest.mark.parametrize("with_args", [True, False])
@pytest.mark.parametrize(
    ("options", "gone"),
    [({"tp": 4}, "03"), ({"tp": 4}, "00"), ({"ep": 4}, "00_003"), ({"tp": 2, "pp": 2}, "01_001")],
)
def test_a_missing_rank_is_named(job, options, gone, with_args):
    job.write(Megatron(format="torch", **options), "mixtral")
    if not with_args:
        files.edit_all(job.out, lambda saved: saved.pop("args"))
        assert npar.verify(job.out, job.hf)
    files.remove(job.out / f"release/mp_rank_{gone}")
    job.refused(f"lacks mp_rank_{gone}")


def test_ranks_of_other_saves_are_refused(job):
    job.write(Megatron(tp=2, format="torch"))
    norm = "decoder.final_layernorm.weight"
    job.edit("01", lambda saved: saved["model"].update({norm: saved["model"][norm] ^ 1}))
    job.refused("copies of model.norm.weight .* differ")
    shutil.copytree(job.out / "release/mp_rank_01", job.out / "release/mp_rank_02")
    job.refused("tp=2, pp=1, yet it has mp_rank_02")
    job.edit("01", lambda saved: saved.update(iteration=500))
    job.refused("iteration is 0 in mp_rank_00 and 500 in mp_rank_01")


@pytest.mark.parametrize(
    "rows", [[(0, 8)], [(0, 24), (8, 32)], [(0, 16), (8, 24)]], ids=["hole", "overlap", "both"]
)
def test_chunks_must_tile_their_tensor(job, rows):
    job.write(Megatron())
    files.rechunk(
        job.out,
        lambda tensors: [
            (key, x, (slice(*part),))
            for key, x in tensors.items()
            for part in (rows if key == "decoder.final_layernorm.weight" else [(0, len(x))])
        ],
    )
    job.refused("chunks of decoder.final_layernorm.weight .* exactly once")


@FORMATS
def test_the_tracker_selects_the_iteration(job, format):
    job.write(Megatron(tp=2, format=format))
    tracker, iteration = job.out / "latest_checkpointed_iteration.txt", job.out / "iter_0000020"
    (job.out / "release").rename(iteration)
    (job.out / "iter_0000030").mkdir()
    job.refused("selects release, which .* iter_0000020, iter_0000030")
    for text, message in (("30", "save did not finish"), ("../hf", "should hold a number")):
        tracker.write_text(text)
        job.refused(message)
    tracker.unlink()
    job.refused("no latest_checkpointed_iteration.txt")
    job.assert_exact(iteration)
    tracker.write_text("20\n")
    job.assert_exact()


def test_a_wrappers_prefix_and_whole_chunks_are_read(job):
    """Whole tensors under a wrapper's prefix, with no args and no `_extra_state`, and a norm under two keys."""
    job.write(Megatron(), "mixtral")

    def chunks(tensors):
        tensors["decoder.layers.mlp.linear_fc1.layer_norm_weight"] = tensors[
            "decoder.layers.pre_mlp_layernorm.weight"
        ]
        return [("module." + key, x, ()) for key, x in tensors.items()]

    files.rechunk(job.out, chunks)
    files.remove(job.out / "release/common.pt")
    job.assert_exact()


def test_older_latent_attention_cuts_its_down_projections(job):
    job.write(Megatron(tp=2, format="torch"), "deepseek_v3")
    for tp in range(2):

        def cut(saved, tp=tp):
            state = saved["model"]
            state.update(
                {name: np.split(x, 2)[tp] for name, x in state.items() if "down_proj.weight" in name}
            )

        job.edit(f"0{tp}", cut)
    job.assert_exact()


def test_other_formats_are_refused_by_name(job):
    job.write(Megatron())
    (job.out / "release/metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    job.refused("format zarr")
    files.remove(job.out / "release/metadata.json")
    job.refused("torch_dcp or fsdp_dtensor")


@FORMATS
def test_optimizer_state_is_reported_and_not_read(job, format):
    job.write(Megatron(format=format))
    if format == "torch":
        (job.out / "release/mp_rank_00/distrib_optim.pt").write_text("not readable")
    else:
        state = "optimizer.state.exp_avg.x", np.full(8, 0x4142, np.uint16), ()
        files.rechunk(job.out, lambda tensors: [*((key, x, ()) for key, x in tensors.items()), state])
        data = job.out / "release/__0_0.distcp"
        data.write_bytes(data.read_bytes()[:-200] + bytes(200))
    job.assert_exact()
    assert any("a run needs it to resume" in reason for reason in job.report.left_out.values())


def test_args_that_change_what_the_weights_mean_are_refused(job):
    job.write(Megatron())
    job.refused("num_layers=2 where the config gives 3", config=tiny_config("llama", num_hidden_layers=3))
    regrouped = tiny_config("llama", num_attention_heads=8, num_key_value_heads=4, head_dim=4)  # equal shapes
    job.refused("num_attention_heads=4 where the config gives 8", config=regrouped)
    job.set_args(layernorm_zero_centered_gamma=True)
    job.refused("layernorm_zero_centered_gamma=True")
    files.remove(job.out / "config.json")
    job.refused("no supported architecture computes exactly")


@FORMATS
def test_without_args_the_shapes_are_checked(job, format):
    job.write(Megatron(format=format))
    files.edit_all(job.out, lambda saved: saved.pop("args"))
    for key, value in (("num_hidden_layers", 1), ("intermediate_size", 24), ("vocab_size", 200)):
        job.refused(f"{key}={value}", config=tiny_config("llama", **{key: value}))
    files.remove(job.out / "config.json")
    job.refused("no args were saved.*--config")


def test_foreign_tensors_are_never_carried_in_megatrons_form(job):
    job.write(Megatron(format="torch"), "mixtral")

    def add(name):
        job.edit("00", lambda saved: saved["model"].update({name: np.zeros(4, np.uint16)}))

    add(LAYER + "mlp.scale")
    job.refused("decoder.layers.0.mlp.scale.*--drop")
    add("mtp.layers.0.enorm.weight")
    with pytest.warns(CheckpointWarning, match="multi-token prediction"):
        job.assert_exact(drop=["*.scale"])
    add(LAYER + "mlp.experts.weight1")
    with pytest.raises(CheckpointError, match="old grouped GEMM"):
        job.back()


@pytest.mark.parametrize(
    ("family", "config", "options", "message"),
    [
        ("granite", {"logits_scaling": 8.0}, {}, "logits_scaling=8.0, attention_multiplier=1.0; only"),
        ("llama", {"attention_bias": True}, {}, "attention_bias=True, mlp_bias=False"),
        ("deepseek_v3", {}, {"spec": "local"}, "latent attention; spec can be te"),
        ("gemma2", {}, {"spec": "local"}, "zero-centered norms; spec can be te"),
        ("mixtral", {}, {"spec": "local", "grouped_gemm": True}, "old grouped GEMM"),
        ("gpt_oss", {}, {"tp": 2}, "experts that have biases .* etp can be 1"),
        ("llama", {}, {"ep": 2}, "needs a model with experts"),
    ],
)
def test_what_megatron_cannot_build_is_refused(family, config, options, message):
    with pytest.raises(LayoutError, match=message):
        check(Megatron(**options), family, **config)


@pytest.mark.parametrize(
    ("family", "config", "needs"),
    [
        (
            "gemma2",
            {},
            "square root of hidden_size.*linear_proj.post_layernorm.*final_logit_softcapping=30.0",
        ),
        ("gemma3_text", {"query_pre_attn_scalar": 16}, "gelu_pytorch_tanh.*softmax_scale=0.25.*base 10000.0"),
        ("gpt_oss", {}, "rope_type=yarn"),
        ("llama4_text", {"num_hidden_layers": 4}, "no L2 norm.*attn_temperature_tuning"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}, "seq_len_interpolation_factor=4.0"),
        ("deepseek_v3", {"norm_topk_prob": False}, "not scaled to sum to 1"),
    ],
)
def test_what_no_flag_can_set_is_spelled_out(job, family, config, needs):
    with pytest.warns(CheckpointWarning, match=f"provider must supply.*{needs}"):
        job.write(Megatron(), family, **config)
    files.remove(job.out / "config.json")
    job.refused("only part of the model")
    job.assert_exact(config=job.hf)


@pytest.mark.filterwarnings("ignore:the weights are exact")
def test_gemmas_four_norms_keep_their_places_and_their_offset(job):
    hf = job.write(Megatron(format="torch"), "gemma2")
    rank = job.rank("00")
    for ours, theirs in {
        "self_attention.linear_qkv.layer_norm_weight": "input",
        "self_attention.linear_proj.post_layernorm.weight": "post_attention",
        "mlp.linear_fc1.layer_norm_weight": "pre_feedforward",
        "mlp.linear_fc2.post_layernorm.weight": "post_feedforward",
    }.items():
        assert np.array_equal(rank[LAYER + ours], hf[f"model.layers.0.{theirs}_layernorm.weight"])
    assert all("--apply-layernorm-1p" in note for note in job.report.notes)


def test_a_users_family_is_mapped_by_its_roles(job, monkeypatch):
    llama = families()["llama"]
    rows = [row._replace(name=row.name.replace("model.layers", "blocks")) for row in llama.rows]
    family = replace(llama, model_type="mine", rows=rows)
    monkeypatch.setitem(sys.modules["neuronpar.models.families"]._FAMILIES, "mine", family)
    hf = job.write(Megatron(tp=2, format="torch"), "mine")
    ours = job.rank("01")["decoder.layers.1.mlp.linear_fc2.weight"]
    assert np.array_equal(ours, hf["blocks.1.mlp.down_proj.weight"][:, 24:])
    job.assert_exact()


def test_the_flags_for_a_layout(job):
    job.write(Megatron(tp=2, pp=2, ep=2, etp=1, format="torch"), "qwen3_moe")
    every, beside_args = (note.partition(": ")[2] for note in job.report.notes)
    assert every.startswith("--num-layers 2 --hidden-size 32 ") and " --num-experts 4 " in every
    assert beside_args == (
        "--norm-epsilon 1e-06 --qk-layernorm --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
        "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1 --sequence-parallel "
        "--transformer-impl transformer_engine --fp16 --ckpt-format torch "
        "--no-use-tokenizer-model-from-checkpoint-args --finetune"
    )


def test_a_multimodal_models_tower_waits_beside_the_language_model(job):
    generate(job.hf, "qwen2", dtype="fp16")
    tensors = {"language_model." + name: x for name, x in load_file(job.hf / "model.safetensors").items()}
    save_file(
        tensors | {"vision_tower.proj.weight": np.ones((2, 3), np.float16)}, job.hf / "model.safetensors"
    )
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
    (job.hf / "config.json").write_text(json.dumps(config | {"text_config": tiny_config("qwen2")}))
    npar.convert(job.hf, job.out, Megatron(tp=2, format="torch"), fsync=False)
    job.assert_exact()
    job.edit("00", lambda saved: saved["model"].update({"vision_model.weight": np.zeros(4, np.uint16)}))
    with pytest.raises(CheckpointError, match=r"only the language model .* vision_model\.weight"):
        job.back()


@pytest.mark.parametrize("family", families())
def test_every_size_that_is_offered_works(family):
    model = Model(tiny_config(family))
    sizes = Megatron.sizes(model)
    fewer = {"granite": None, "minimax_m2": [1, 2], "mimo_v2_flash": [1, 2], "deepseek_v4": [1]}
    assert sizes.get("tp") == fewer.get(family, [1, 2, 4])
    for option, values in sizes.items():
        for value in values:
            Megatron(**{"etp": 1, option: value}).check(model)
