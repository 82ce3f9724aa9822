"""Quantized releases, dequantized beside transformers' and compressed-tensors' own results."""

import re

import ml_dtypes
import numpy as np
import pytest

import neuronpar as npar
from neuronpar.formats import nibbles
from tests.support.folders import BF16, FP8, assert_same, edit_json, edit_weights, load, read_json

pytestmark = pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")
UP = "model.layers.0.mlp.up_proj.weight"
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 16}


def compressed(weights, format="pack-quantized"):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }  # fmt: skip


def quantize(folder, config, pack, wanted=lambda name: "proj" in name):
    """`pack` gives what stands for a weight, and its plain values. Returns the plain model."""
    plain, changes, random = load(folder), {}, np.random.default_rng(0)
    for name in filter(wanted, plain):
        stored, values = pack(plain[name].shape, random)
        changes |= {name: None, **{name + ending: x for ending, x in stored.items()}}
        plain[name] = values.astype(BF16)
    edit_weights(folder, changes)
    edit_json(folder / "config.json", quantization_config=config)
    return plain


def mxfp4(shape, random):
    experts, inputs, outputs = shape
    blocks = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype="u1")
    scales = random.integers(110, 135, size=blocks.shape[:-1], dtype="u1")
    values = E2M1[np.stack([blocks & 15, blocks >> 4], -1)].reshape(*scales.shape, 32)
    values = np.ldexp(values, scales[..., None].astype("i4") - 127).reshape(experts, outputs, inputs)
    return {"_blocks": blocks, "_scales": scales}, values.swapaxes(1, 2).copy()


def int4(shape, random, group=16):
    rows, columns = shape
    codes = random.integers(16, size=(rows, -(-columns // 8) * 8), dtype="u1")
    scales = (random.random((rows, -(-columns // group))) / 50).astype(BF16)
    values = (codes[:, :columns] - np.float32(8)) * scales.astype("f4").repeat(group, 1)[:, :columns]
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view("i4")
    return {"_packed": packed, "_scale": scales, "_shape": np.array(shape, "i8")}, values


def fp8(ending, scale_shape):
    def pack(shape, random):
        weight = random.normal(size=shape).astype(FP8)
        scales = np.array(random.random(scale_shape(shape)) + 0.01, "f4")
        factors = scales.repeat(16, 0).repeat(16, 1) if scales.size > 1 and scales.shape[1] > 1 else scales
        return {"": weight, ending: scales}, weight.astype("f4") * factors

    return pack


def gpt_oss(tiny_checkpoint):
    model = tiny_checkpoint(
        "gpt_oss",
        hidden_size=64,
        intermediate_size=96,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4},
    )
    return model, quantize(model, {"quant_method": "mxfp4"}, mxfp4, lambda name: name.endswith("_proj"))


def test_the_codes_are_the_numbers_in_fp8():
    for codes, values in ((nibbles.E2M1, E2M1), (nibbles.OFFSET_INT4, np.arange(-8, 8))):
        assert codes == values.astype(ml_dtypes.float8_e4m3fn).tobytes()


@pytest.mark.parametrize("to", ["hf", npar.Megatron(tp=2, ep=2, etp=1)], ids=str)
@pytest.mark.parametrize("max_memory", [None, "1MB"])
def test_gpt_oss_converts_as_it_is_released(tiny_checkpoint, tmp_path, out, to, max_memory):
    model, plain = gpt_oss(tiny_checkpoint)
    npar.convert(model, tmp_path / "plain", to, "bf16", max_memory=max_memory)
    npar.convert(tmp_path / "plain", out)
    assert_same(load(out), plain)
    assert "quantization_config" not in read_json(out / "config.json")


@pytest.mark.parametrize(
    ("config", "pack"),
    [
        ({"quant_method": "fp8", "weight_block_size": None}, fp8("_scale_inv", lambda shape: ())),
        ({"quant_method": "fbgemm_fp8"}, fp8("_scale", lambda shape: (shape[0], 1))),
        (compressed({"strategy": "tensor"}, "float-quantized"), fp8("_scale", lambda shape: (1,))),
        (compressed({"strategy": "channel"}, "float-quantized"), fp8("_scale", lambda shape: (shape[0], 1))),
        (
            compressed({"block_structure": [16, 16]}),
            fp8("_scale", lambda shape: tuple(n // 16 for n in shape)),
        ),
        (compressed(INT4), int4),
        (compressed({**INT4, "group_size": None}), lambda shape, random: int4(shape, random, shape[1])),
    ],
)
def test_each_scheme_is_cut_loaded_and_read_in_part(cli, tiny_checkpoint, tmp_path, out, config, pack):
    model = tiny_checkpoint()
    plain = quantize(model, config, pack)
    stored = edit_weights(model, {UP.replace("weight", "input_scale"): np.ones(1, "f4")})
    said = cli.convert(model, tmp_path / "shards", "--to", "neuron", "--tp", "4", "--dtype", "bf16").err
    assert "input_scale (for scaling activations" in said
    cli.convert(tmp_path / "shards", out)
    assert_same(load(out), plain)
    assert_same({"": npar.open_checkpoint(model, dtype="bf16")[UP][5:9, 3:30]}, {"": plain[UP][5:9, 3:30]})
    live = {name: np.zeros_like(x) for name, x in plain.items()}
    npar.load_into(live, model)
    assert_same(live, plain)
    cli.refuses(model, tmp_path / "cut", "--to", "neuron", naming=["--dtype dequantizes"])
    cli.convert(model, tmp_path / "copy")
    assert_same(load(tmp_path / "copy"), stored)


def in_blocks(ending, height, width):
    def pack(shape, random):
        weight = random.normal(size=shape).astype(FP8)
        scales = random.random((-(-shape[0] // height), -(-shape[1] // width)), "f4") + 0.01
        factors = scales.repeat(height, 0).repeat(width, 1)[: shape[0], : shape[1]]
        return {"": weight, ending: scales}, weight.astype("f4") * factors

    return pack


def test_one_row_of_blocks_is_not_taken_for_a_factor_for_each_row(tiny_checkpoint, out):
    """As in Qwen3.5's in_proj_a, whose 32 rows of 4096 have scales of [1, 32]."""
    model = tiny_checkpoint(intermediate_size=4)
    plain = quantize(model, compressed({"block_structure": [8, 8]}), in_blocks("_scale", 8, 8))
    assert load(model)[UP + "_scale"].shape == (1, len(plain[UP]))
    npar.convert(model, out, dtype="bf16")
    assert_same(load(out), plain)


def test_scales_that_could_be_misread_are_refused(cli, tiny_checkpoint, out):
    model = tiny_checkpoint(intermediate_size=32)
    config = compressed({"group_size": 16})
    quantize(model, config, in_blocks("_scale", 32, 1), lambda name: name == UP)
    cli.refuses(model, out, "--dtype", "bf16", naming=["[1, 32]", "neither"])
    edit_weights(model, {UP + "_scale": np.ones((32, 2), "f4")})
    config["config_groups"]["group_1"] = {"weights": {"group_size": 24}}
    edit_json(model / "config.json", quantization_config=config)
    cli.refuses(model, out, "--dtype", "bf16", naming=["each 1 x 16 or each 1 x 24"])


@pytest.mark.parametrize("family", ["qwen3_next", "phi3", "gpt_neox"])
def test_blocks_may_straddle_the_parts_of_a_fused_weight(cli, tiny_checkpoint, tmp_path, out, family):
    model = tiny_checkpoint(family)
    config = {"quant_method": "fp8", "weight_block_size": [24, 24]}
    fused = re.compile(r"(in_proj_\w+|qkv_proj|query_key_value)\.weight").search
    plain = quantize(model, config, in_blocks("_scale_inv", 24, 24), fused)
    cli.convert(model, tmp_path / "copy")
    assert_same(load(tmp_path / "copy"), load(model))
    cli.refuses(model, out, "--to", "megatron", naming=["--dtype dequantizes"])
    cli.convert(model, tmp_path / "cut", "--to", "megatron", "--tp", "2", "--dtype", "fp32")
    cli.convert(tmp_path / "cut", out, "--dtype", "bf16")
    assert_same(load(out), plain)
    live = {name: np.zeros_like(x) for name, x in plain.items()}
    npar.load_into(live, model)
    assert_same(live, plain)


def test_rows_that_do_not_fill_their_last_word(tiny_checkpoint, out):
    model = tiny_checkpoint(intermediate_size=21)
    plain = quantize(model, compressed(INT4), int4)
    npar.convert(model, out, dtype="bf16")
    assert_same(load(out), plain)


def test_kimi_k2_converts_and_keeps_its_type(tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint("deepseek_v3")
    plain = quantize(model, compressed(INT4), int4, lambda name: ".experts." in name)
    edit_json(model / "config.json", model_type="kimi_k2")
    npar.convert(model, tmp_path / "megatron", npar.Megatron(tp=2, ep=2), "bf16")
    npar.convert(tmp_path / "megatron", out)
    assert_same(
        {name: x.astype(BF16) for name, x in load(out).items()}, {n: x.astype(BF16) for n, x in plain.items()}
    )
    assert read_json(out / "config.json")["model_type"] == "kimi_k2"


@pytest.mark.parametrize(
    ("changes", "config", "naming"),
    [
        ({"_zero_point": np.zeros((6, 2), "i4")}, INT4, ["zero points"]),
        ({"_g_idx": np.zeros(32, "i4")}, INT4, ["reordered groups"]),
        ({}, {**INT4, "num_bits": 8}, ["8 bits"]),
        ({"_scale": None}, INT4, ["weight_scale is missing"]),
        ({"_scale": np.ones((48, 4), "f4")}, INT4, ["[48, 4]", "quantization_config"]),
        ({"_shape": np.array([48, 64], "i8")}, INT4, ["does not hold [48, 64]"]),
    ],
)
def test_what_would_give_wrong_weights_is_refused(cli, tiny_checkpoint, out, changes, config, naming):
    model = tiny_checkpoint()
    quantize(model, compressed(config), int4)
    edit_weights(model, {UP + ending: x for ending, x in changes.items()})
    cli.refuses(model, out, "--dtype", "bf16", naming=naming)


def deepseek_v4(tiny_checkpoint):
    """As released: scales that are powers of two beside each weight, and experts of four bits."""
    model, random = tiny_checkpoint("deepseek_v4", moe_intermediate_size=64), np.random.default_rng(0)
    plain, changes = load(model), {}
    for name in (name for name in plain if re.search(r"\.(w[123]|wq_b)\.weight", name)):
        rows, columns = plain[name].shape
        if ".experts." in name:
            stored, values = mxfp4((1, columns, rows), random)
            weight, scales = stored["_blocks"].reshape(rows, -1).view("i1"), stored["_scales"][0]
            plain[name] = values[0].T.astype(BF16)
        else:
            weight = random.normal(size=(rows, columns)).astype(FP8)
            scales = random.integers(110, 135, size=(rows // 8, columns // 8), dtype="u1")
            plain[name] = np.ldexp(
                weight.astype("f4"), scales.repeat(8, 0).repeat(8, 1).astype("i4") - 127
            ).astype(BF16)
        changes |= {name: weight, name.removesuffix("weight") + "scale": scales}
    edit_weights(model, changes)
    stated = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    edit_json(model / "config.json", quantization_config=stated, expert_dtype="fp4")
    return model, plain


def test_deepseek_v4_is_copied_or_dequantized_as_it_is_released(tiny_checkpoint, tmp_path, out):
    model, plain = deepseek_v4(tiny_checkpoint)
    npar.convert(model, tmp_path / "copy", fsync=False)
    assert_same(load(tmp_path / "copy"), load(model))
    npar.convert(model, out, dtype="bf16", fsync=False)
    assert_same(load(out), plain)


def test_experts_that_a_quantizer_took_apart_go_by_name(tiny_checkpoint, out):
    model = tiny_checkpoint("gemma4_text", enable_moe_block=True)
    stack = "model.layers.0.experts.down_proj"
    apart = {f"model.layers.0.experts.{i}.down_proj.weight": x for i, x in enumerate(load(model)[stack])}
    edit_weights(model, {stack: None, **apart})
    pack = fp8("_scale", lambda shape: (shape[0], 1))
    plain = quantize(model, compressed({"num_bits": 8, "type": "float"}), pack, apart.__contains__)
    with pytest.warns(npar.CheckpointWarning, match="taken the experts apart"):
        npar.convert(model, out, dtype="bf16", fsync=False)
    assert_same(load(out), plain)


def loaded(folder, **options):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers", minversion="5")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, **options
    ).state_dict()


def assert_transformers_agrees(model, out, config):
    import torch

    npar.convert(model, out, dtype="bf16")
    ours, theirs = loaded(out), loaded(model, quantization_config=config)
    for name, x in ours.items():
        assert torch.equal(x.view(torch.int16), theirs[name].view(torch.int16)), name


@pytest.mark.torch
def test_mxfp4_is_what_transformers_makes_of_it(tiny_checkpoint, out):
    transformers = pytest.importorskip("transformers", minversion="5")
    assert_transformers_agrees(gpt_oss(tiny_checkpoint)[0], out, transformers.Mxfp4Config(dequantize=True))


@pytest.mark.torch
def test_deepseek_v4_is_what_transformers_makes_of_it(tiny_checkpoint, out):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    config = transformers.FineGrainedFP8Config(dequantize=True)
    assert_transformers_agrees(deepseek_v4(tiny_checkpoint)[0], out, config)


@pytest.mark.torch
def test_one_fp8_scale_is_what_transformers_makes_of_it(tiny_checkpoint, out):
    transformers = pytest.importorskip("transformers", minversion="5")
    model, stated = tiny_checkpoint(), {"weight_block_size": None, "activation_scheme": "static"}
    quantize(model, {"quant_method": "fp8", **stated}, fp8("_scale_inv", lambda shape: ()))
    assert_transformers_agrees(model, out, transformers.FineGrainedFP8Config(dequantize=True, **stated))


@pytest.mark.torch
@pytest.mark.parametrize("scheme", ["int4", "fp8 by rows"])
def test_compressed_tensors_gives_the_same(tiny_checkpoint, out, scheme):
    pytest.importorskip("compressed_tensors")
    transformers = pytest.importorskip("transformers", minversion="5")
    model = tiny_checkpoint()
    if scheme == "int4":
        quantize(model, compressed(INT4), int4)
    else:
        weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
        quantize(model, compressed(weights, "float-quantized"), fp8("_scale", lambda shape: (shape[0], 1)))
        edit_weights(
            model, {name: x.astype(BF16) for name, x in load(model).items() if name.endswith("_scale")}
        )
    assert_transformers_agrees(model, out, transformers.CompressedTensorsConfig(run_compressed=False))
