"""Qwen3-VL's experts, which are stored either way round under the same names."""

import numpy as np
import pytest

import neuronpar as npar
from tests.layouts.test_bridge_reference import stored
from tests.layouts.test_megatron_bridge_files import written
from tests.support.folders import BF16, FP8, assert_same, edit_json, edit_weights, load, read_json
from tests.support.reference import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]
AUTO, BRIDGE = transformers.AutoModelForImageTextToText, npar.Megatron(format="bridge", tp=2, ep=2)
EXPERTS = "model.language_model.layers.1.mlp.experts."
TOKENS = torch.tensor([[1, 9, 17, 33, 7]])


def saved(folder, released, width=12, dtype=torch.float32):
    """As transformers 5 saves it, or with the experts as the releases have them."""
    dense = read_json(ROOT / "bridge/qwen35-vl-mtp-tp2/hf/config.json")["vision_config"]
    vision = {key: value for key, value in dense.items() if key != "model_type"}
    text = {
        "vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16,
        "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width,
        "initializer_range": 0.2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
    }  # fmt: skip
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model = AUTO.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder, save_original_format=False)
    if released:
        edit_weights(folder, {n: x.swapaxes(1, 2) for n, x in load(folder).items() if ".experts." in n})
    return model


@pytest.mark.parametrize("released", [True, False])
def test_either_form_gives_megatron_the_experts_that_transformers_loads(released, tmp_path, out):
    experts = saved(tmp_path / "hf", released).model.language_model.layers[1].mlp.experts.state_dict()
    assert not npar.convert(tmp_path / "hf", out, BRIDGE, fsync=False).warnings
    ours = stored(out)
    for theirs, name in (("gate_up_proj", "linear_fc1"), ("down_proj", "linear_fc2")):
        key = f"language_model.decoder.layers.mlp.experts.experts.{name}.weight"
        np.testing.assert_array_equal(ours[key][1], experts[theirs])
    shard = npar.load_shard(tmp_path / "hf", npar.Megatron(pp=2, ep=2), npar.Rank(pp=1, ep=1))
    np.testing.assert_array_equal(
        shard["decoder.layers.0.mlp.experts.linear_fc2.weight1"], experts["down_proj"][3]
    )
    npar.convert(out, tmp_path / "back", fsync=False)
    assert_same(load(tmp_path / "back"), load(tmp_path / "hf"))


def test_a_run_comes_back_as_released_and_a_live_model_is_filled_and_saved(tmp_path, out):
    model = saved(tmp_path / "hf", released=True)
    npar.convert(tmp_path / "hf", tmp_path / "run", BRIDGE, fsync=False)
    (tmp_path / "run/neuronpar.json").unlink(missing_ok=True)
    npar.convert(tmp_path / "run", tmp_path / "back", fsync=False)
    assert_same(load(tmp_path / "back"), load(tmp_path / "hf"))
    blank = AUTO.from_config(model.config).eval()
    npar.load_into(blank, tmp_path / "run")
    npar.save_shard(blank, out, fsync=False)
    for one in (blank, AUTO.from_pretrained(out)):
        assert torch.equal(one(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("released", [True, False])
def test_an_adapter_of_the_experts_merges(released, tmp_path, out):
    peft = pytest.importorskip("peft")
    targets = {
        "target_modules": ["q_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    model = peft.get_peft_model(saved(tmp_path / "hf", released), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    npar.convert(tmp_path / "hf", out, merge_adapter=tmp_path / "adapter", fsync=False)
    ours = AUTO.from_pretrained(out)(TOKENS).logits
    torch.testing.assert_close(ours, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_the_fp8_release_dequantizes(tmp_path, out):
    saved(tmp_path / "hf", released=True, dtype=torch.bfloat16)
    codes = load(tmp_path / "hf")[EXPERTS + "gate_up_proj"].astype(FP8)
    scales = np.exp2(np.arange(4 * 8 * 6) % 5).astype("f").reshape(4, 8, 6)
    edit_weights(
        tmp_path / "hf", {EXPERTS + "gate_up_proj": codes, EXPERTS + "gate_up_proj_scale_inv": scales}
    )
    edit_json(
        tmp_path / "hf/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]}
    )
    npar.convert(tmp_path / "hf", tmp_path / "copy", fsync=False)
    assert_same(load(tmp_path / "copy"), load(tmp_path / "hf"))
    npar.convert(tmp_path / "hf", tmp_path / "run", BRIDGE, dtype="bf16", fsync=False)
    npar.convert(tmp_path / "run", out, fsync=False)
    expected = (codes.astype("f") * scales.repeat(4, 1).repeat(4, 2)).astype(BF16)
    np.testing.assert_array_equal(load(out)[EXPERTS + "gate_up_proj"], expected)


@pytest.mark.parametrize("width", [16, 32])
def test_square_experts_go_by_name(width, tmp_path, out):
    saved(tmp_path / "hf", released=True, width=width)
    with pytest.raises(npar.LayoutError, match="has no table"):
        npar.convert(tmp_path / "hf", out, BRIDGE)
    npar.convert(tmp_path / "hf", out, fsync=False)
    assert_same(load(out), load(tmp_path / "hf"))


def test_experts_in_a_third_form_go_by_name(tmp_path, out):
    saved(tmp_path / "hf", released=False)
    stacks = {name: x for name, x in load(tmp_path / "hf").items() if ".experts." in name}
    apart = {
        n.replace("experts.", f"experts.{i}.") + ".weight": x[i] for n, x in stacks.items() for i in range(4)
    }
    edit_weights(tmp_path / "hf", dict.fromkeys(stacks) | apart)
    npar.convert(tmp_path / "hf", out, fsync=False)
    assert_same(load(out), load(tmp_path / "hf"))


def test_bridges_class_has_experts_in_every_layer(tmp_path):
    config = saved(tmp_path, released=True).config.to_dict()
    config["text_config"]["mlp_only_layers"] = [0]
    (warning,) = written(config).warnings
    assert warning.endswith("must supply: layers without experts")


def test_the_language_model_alone_keeps_its_config(tmp_path, out):
    saved(tmp_path / "hf", released=True)
    report = npar.convert(tmp_path / "hf", out, drop="model.visual.*", fsync=False)
    assert any("transformers has no class" in one for one in report.warnings)
    assert read_json(out / "config.json")["model_type"] == "qwen3_vl_moe"
