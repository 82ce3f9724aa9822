"""Tensors that are tied, extra, missing, mixed in type or quantized."""

import numpy as np
import pytest

import neuronpar as npar
from tests.support.folders import (
    BF16,
    FP8,
    assert_same,
    edit_json,
    edit_weights,
    flip_in_torch_file,
    load,
    load_torch,
    read_json,
    save_parts,
    snapshot,
)  # fmt: skip

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def neuron(tp=1, pp=1):
    return "--to", "neuron", "--tp", tp, "--pp", pp, "--no-xser"


def rank_file(folder, tp=0, pp=0):
    return folder / f"shards/model/dp_rank_00_tp_rank_{tp:02}_pp_rank_{pp:02}.pt"


def test_tied_head_absent(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint(tie_word_embeddings=True, num_hidden_layers=4)
    cli.convert(model, out, *neuron(pp=4))
    stages = [load_torch(rank_file(out, pp=stage)) for stage in range(4)]
    assert [sorted({EMBEDDING, HEAD} & stage.keys()) for stage in stages] == [[EMBEDDING], [], [], [HEAD]]
    assert stages[3][HEAD].tobytes() == load(model)[EMBEDDING].tobytes()
    cli.convert(out, tmp_path / "back")
    assert_same(load(tmp_path / "back"), load(model))


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_tied_head_duplicated(cli, tiny_checkpoint, out, keep_embedding):
    model = tiny_checkpoint(tie_word_embeddings=True)
    full = load(model)
    edit_weights(model, {HEAD: full[EMBEDDING], EMBEDDING: full[EMBEDDING] if keep_embedding else None})
    assert not cli.convert(model, out).err
    assert_same(load(out), full)


def test_tied_in_name_only(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    edit_json(model / "config.json", tie_word_embeddings=True)
    with pytest.warns(npar.CheckpointWarning, match="lm_head.weight"):
        npar.convert(model, out)
    assert_same(load(out), load(model))
    assert read_json(out / "config.json")["tie_word_embeddings"] is False


def test_tied_stages_that_drifted_apart(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint(tie_word_embeddings=True)
    cli.convert(model, tmp_path / "shards", *neuron(pp=2))
    flip_in_torch_file(rank_file(tmp_path / "shards"))
    assert "tie_word_embeddings" in cli.convert(tmp_path / "shards", out).err
    assert load(out)[HEAD].tobytes() == load(model)[EMBEDDING].tobytes() != load(out)[EMBEDDING].tobytes()
    assert [difference.name for difference in npar.verify(out, model).differences] == [EMBEDDING]


def test_no_head_or_another_head(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint()
    edit_weights(model, {HEAD: None})
    cli.refuses(model, out, naming=[HEAD])
    full = edit_weights(model, {"score.weight": np.ones((1, 32), BF16)})
    edit_json(model / "config.json", architectures=["LlamaForSequenceClassification"])
    cli.convert(model, tmp_path / "shards", *neuron(tp=2))
    cli.convert(tmp_path / "shards", out)
    assert_same(load(out), full)


def test_derived_buffers(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    full = load(model)
    edit_weights(
        model, {f"model.layers.{i}.self_attn.rotary_emb.inv_freq": np.ones(4, "f4") for i in range(2)}
    )
    assert "layers.1.self_attn.rotary_emb.inv_freq" in cli.convert(model, out).err
    assert_same(load(out), full)


def test_unknown_or_missing_tensor(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint()
    full = load(model)
    edit_weights(model, {"model.layers.0.mlp.scale": np.ones(1, "f4")})
    cli.refuses(model, out, naming=["model.layers.0.mlp.scale", "--drop"])
    assert "model.layers.0.mlp.scale" in cli.convert(model, tmp_path / "dropped", "--drop", "*").err
    assert_same(load(tmp_path / "dropped"), full)
    edit_weights(model, {UP: None})
    cli.refuses(model, out, "--drop", "*", naming=[UP])


def test_biases_and_small_norms(cli, tiny_checkpoint, out):
    model = tiny_checkpoint("qwen3", attention_bias=True)
    full = {name.removeprefix("model.layers.0.self_attn."): x for name, x in load(model).items()}
    cli.convert(model, out, *neuron(tp=4), "--fuse-qkv")
    state = {
        n.removeprefix("model.layers.0.self_attn."): x for n, x in load_torch(rank_file(out, tp=1)).items()
    }
    expected = np.concatenate([full["q_proj.bias"][16:24], full["k_proj.bias"][8:], full["v_proj.bias"][8:]])
    assert state["qkv_proj.bias_qkv"].tobytes() == expected.tobytes()
    for name in ("o_proj.bias", "q_norm.weight"):
        assert state[name].tobytes() == full[name].tobytes()


def test_mixed_precision(cli, tiny_checkpoint, tmp_path):
    model = tiny_checkpoint("deepseek_v3")
    spared = {
        "model.layers.1.mlp.gate.e_score_correction_bias": np.array([7.0, 7.005, 7.01, 0], "f4"),
        "score.ids": np.arange(3),
        "score.input_scale": np.array([1.001], "f4"),
    }
    full = edit_weights(model, spared)
    cli.convert(model, tmp_path / "kept")
    assert_same(load(tmp_path / "kept"), full)
    cli.convert(model, tmp_path / "cast", "--dtype", "fp16")
    assert_same(load(tmp_path / "cast"), {name: x.astype("f2") for name, x in full.items()} | spared)


def test_parts_of_a_fused_tensor_must_have_one_type(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    edit_weights(model, {UP: load(model)[UP].astype("f4")})
    cli.refuses(model, out, *neuron(), naming=[UP, "float32", "bfloat16", "--dtype"])


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_narrowing_cast(cli, tiny_checkpoint, tmp_path):
    model = tiny_checkpoint()
    x = load(model)[UP]
    x[0, :3] = [70000, -0.0, np.inf]
    x.view("u2")[0, 3] = 0x7FC1
    full = edit_weights(model, {UP: x})
    error = cli.convert(model, tmp_path / "cast", "--dtype", "fp16").err
    assert "overflow" in error
    assert UP in error
    cast = load(tmp_path / "cast")[UP]
    np.testing.assert_array_equal(cast, x.astype("f4").astype("f2"))
    assert np.signbit(cast[0, 1])
    cli.convert(model, tmp_path / "kept")
    assert_same(load(tmp_path / "kept"), full)


def test_per_expert_or_fused_experts(cli, tiny_checkpoint, tmp_path):
    model = tiny_checkpoint("qwen3_moe", num_experts=12)
    cli.convert(model, tmp_path / "fused", "--experts", "fused")
    full, at = load(model), "model.layers.1.mlp.experts."
    parts = [np.vstack([full[f"{at}{e}.{part}_proj.weight"] for part in ("gate", "up")]) for e in range(12)]
    assert load(tmp_path / "fused")[at + "gate_up_proj"].tobytes() == np.stack(parts).tobytes()
    for source in (model, tmp_path / "fused"):
        cli.convert(source, tmp_path / f"{source.name}-shards", *neuron(tp=2), "--ep", 2)
    assert snapshot(tmp_path / "fused-shards/shards") == snapshot(tmp_path / f"{model.name}-shards/shards")
    cli.convert(tmp_path / "fused-shards", tmp_path / "as-before")
    assert_same(load(tmp_path / "as-before"), load(tmp_path / "fused"))
    cli.convert(tmp_path / "fused", tmp_path / "separate", "--experts", "separate")
    assert_same(load(tmp_path / "separate"), full)


@pytest.mark.parametrize("prefix", ["model.layers.2.", "mtp."])
def test_prediction_layers(cli, tiny_checkpoint, tmp_path, prefix):
    model = tiny_checkpoint("deepseek_v3", num_nextn_predict_layers=1)
    main = load(model)
    full = edit_weights(model, {prefix + "eh_proj.weight": np.ones((32, 64), BF16)})
    cli.convert(model, tmp_path / "carried")
    assert_same(load(tmp_path / "carried"), full)
    cli.convert(model, tmp_path / "dropped", "--drop", prefix + "*")
    assert_same(load(tmp_path / "dropped"), main)
    assert read_json(tmp_path / "dropped/config.json")["num_nextn_predict_layers"] == 0
    cli.convert(tmp_path / "dropped", tmp_path / "restored", "--extras-from", model)
    assert_same(load(tmp_path / "restored"), full)
    assert read_json(tmp_path / "restored/config.json")["num_nextn_predict_layers"] == 1


def quantize(model, block, keep=("embed", "lm_head", "o_proj", "gate.weight")):
    """Makes a checkpoint FP8, with the scales in a file of their own. Returns it dequantized as float32."""
    rng = np.random.default_rng(0)
    weights, scales, expected = {}, {}, {}
    for name, x in load(model).items():
        weights[name], expected[name] = x, x.astype("f4")
        if x.ndim >= 2 and not any(word in name for word in keep):
            weights[name] = (x.astype("f4") * 100).astype(FP8)
            shape = (*x.shape[:-2], -(-x.shape[-2] // block), -(-x.shape[-1] // block))
            scale = scales[name + "_scale_inv"] = rng.random(shape, "f4") / 50
            spread = scale.repeat(block, -2).repeat(block, -1)[..., : x.shape[-2], : x.shape[-1]]
            expected[name] = weights[name].astype("f4") * spread
    save_parts(model, {"weights.safetensors": weights, "scales.safetensors": scales})
    edit_json(
        model / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": [block, block]},
    )
    return expected


def test_fp8_block_scales(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint(hidden_size=256, intermediate_size=200, num_hidden_layers=1)
    expected = {name: x.astype(BF16) for name, x in quantize(model, 128).items()}
    cli.convert(model, tmp_path / "shards", *neuron(tp=2), "--dtype", "bf16")
    cli.convert(tmp_path / "shards", tmp_path / "plain")
    assert_same(load(tmp_path / "plain"), expected)
    assert "quantization_config" not in read_json(tmp_path / "plain/config.json")
    cli.convert(model, tmp_path / "kept")
    assert_same(load(tmp_path / "kept"), load(model))

    scale = "model.layers.0.mlp.up_proj.weight_scale_inv"
    save_parts(model, {"weights.safetensors": {name: x for name, x in load(model).items() if name != scale}})
    cli.refuses(model, out, "--dtype", "bf16", naming=[scale])


def test_fused_fp8_experts_are_dequantized(cli, tiny_checkpoint, tmp_path, out):
    cli.convert(tiny_checkpoint("qwen3_moe"), tmp_path / "fused", "--experts", "fused")
    (tmp_path / "fused").rename(model := tmp_path / "model")
    expected = quantize(model, 8)
    cli.convert(model, out, "--dtype", "fp32")
    assert_same(load(out), expected)


def test_cut_through_an_fp8_block(cli, tiny_checkpoint, tmp_path, out):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 128, "num_hidden_layers": 1}
    model = tiny_checkpoint(num_attention_heads=6, num_key_value_heads=6, **sizes)
    expected = quantize(model, 128)
    cli.refuses(
        model, out, *neuron(tp=2), naming=["gate_proj", "128 x 128", "tp can be 1 or 3", "--dtype bf16"]
    )
    cli.convert(model, tmp_path / "shards", *neuron(tp=3))
    cli.ok("verify", model, tmp_path / "shards")
    cli.convert(tmp_path / "shards", out, "--dtype", "fp32")
    assert_same(load(out), expected)


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4", "bitsandbytes", "compressed-tensors"])
def test_packed_quantization(cli, tiny_checkpoint, out, method):
    model = tiny_checkpoint()
    edit_json(model / "config.json", quantization_config={"quant_method": method})
    packed = edit_weights(model, {UP: np.zeros((48, 16), "u1"), UP + "_scale": np.ones((48, 1), "f4")})
    for options in (["--dtype", "bf16"], neuron(), ["--to", "megatron"]):
        cli.refuses(model, out, *options, naming=[method])
    cli.refuses(model, out, "--drop", "*_scale", naming=[UP + "_scale", "quantized"])
    cli.convert(model, out, "--max-file-size", "20kB")
    assert_same(load(out), packed)
    assert read_json(out / "config.json") == read_json(model / "config.json")


def test_packed_weights_under_a_plain_config(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    edit_weights(model, {UP: None, UP.replace("weight", "qweight"): np.zeros((4, 48), "i4")})
    cli.refuses(model, out, naming=["GPTQ"])
