"""Families whose checkpoints from Megatron-Bridge are kept only as digests, of models that a seed gives."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.formats import yamlfile
from neuronpar.layouts.megatron import prediction, spare
from neuronpar.models import Model
from neuronpar.testing.generate import generate
from tests.layouts.test_bridge_reference import stored
from tests.layouts.test_megatron_bridge_files import flat
from tests.support.folders import BF16, assert_same, edit_weights, load

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
FILE = Path(__file__).parents[1] / "reference/bridge-digests.jsonl"
CASES = {case["name"]: case for case in map(json.loads, FILE.read_text().splitlines())}
RUN_CONFIG = "iter_0000000/run_config.yaml"


def rounded_once(x):
    """To bfloat16. Older releases of ml_dtypes would round to float32 first."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256), exponent - 8).astype(BF16)


def release(config, folder):
    """With its prediction layers, and with the keys and values that its layers do not use."""
    generate(folder, config)
    model = Model(config)
    extras = spare.stored(model, None)
    if config.get("num_nextn_predict_layers"):
        extras |= prediction.configured(model).shapes
    drawn = {name: np.random.default_rng(zlib.crc32(name.encode())).random(extras[name]) for name in extras}
    edit_weights(folder, {name: rounded_once(x) for name, x in drawn.items()})
    return folder


def digests(folder):
    """Of the keys, shapes and values of each tensor in all layers. Bridge's loader casts, so types do not count."""
    found = {}
    for key, x in sorted(stored(folder).items()):
        name = re.sub(r"layers\.\d+\.", "", key.removeprefix("decoder."))
        found[name] = zlib.crc32(f"{key}{x.shape}".encode() + x.astype("<f8").tobytes(), found.get(name, 0))
    return found


def fields(folder):
    return flat(yamlfile.read(str(folder / RUN_CONFIG))["model"])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    top = tmp_path_factory.mktemp("releases")
    return lambda name: top / name if (top / name).exists() else release(CASES[name]["config"], top / name)


@pytest.mark.parametrize("name", CASES)
def test_it_writes_what_bridge_wrote_and_reads_it_back(source, name, tmp_path, out):
    case = CASES[name]
    report = npar.convert(source(name), out, npar.Megatron(format="bridge", tp=case["tp"]), fsync=False)
    assert digests(out) == case["digests"]
    ours = fields(out)
    assert {key: ours.get(key) for key in case["fields"]} == case["fields"]
    assert not report.warnings
    (out / "neuronpar.json").unlink(missing_ok=True)  # which Bridge's own folders lack
    assert not npar.convert(out, tmp_path / "back", fsync=False).warnings
    assert_same(load(tmp_path / "back"), load(source(name)))


@pytest.mark.parametrize("format", ["torch_dist", "torch"])
@pytest.mark.parametrize("name", CASES)
def test_megatron_lms_flags_say_what_they_leave_out(source, name, format, tmp_path, out):
    model = Model(CASES[name]["config"])
    layout = npar.Megatron(format=format, tp=CASES[name]["tp"], pp=2, ep=2 if model.experts else 1)
    warnings = npar.convert(source(name), out, layout, fsync=False).warnings
    # EXAONE's prediction layer has no experts, unlike its last layer, and the format "torch" keeps it beside.
    suffice = name == "hy_v3" or (name, format) == ("exaone_moe", "torch")
    assert any("must supply" in one for one in warnings) != suffice
    assert not npar.convert(out, tmp_path / "back", fsync=False).warnings
    assert_same(load(tmp_path / "back"), load(source(name)))


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gemma4-dense", "attention_k_eq_v", "false"),
        ("gemma4-moe", "global_rotary_percent", "0.5"),
        ("deepseek_v4", "csa_window_size", "7"),
        ("qwen4_exp", "ple_seed", "7"),
    ],
)
def test_a_run_that_changed_its_class_is_noticed(source, name, field, value, tmp_path, out):
    npar.convert(source(name), out, npar.Megatron(format="bridge"), fsync=False)
    (out / RUN_CONFIG).write_text(re.sub(f"{field}: .*", f"{field}: {value}", (out / RUN_CONFIG).read_text()))
    (warning,) = npar.convert(out, tmp_path / "back", fsync=False).warnings
    assert f"saved with {field}=" in warning


@pytest.mark.parametrize("name", ["gemma4-dense", "gemma4-shared"])
def test_what_a_rank_holds_for_keys_and_values_that_it_does_not_use_is_not_saved(name, tiny_checkpoint, out):
    config = CASES[name]["config"]
    model = tiny_checkpoint("gemma4_text", **{key: config[key] for key in config if key != "model_type"})
    shard = npar.load_shard(model, npar.Megatron())
    fused = shard["decoder.layers.3.self_attention.linear_qkv.weight"]
    fused[-config["global_head_dim"] :] = 7  # the last group's values
    npar.save_shard(shard, out, config=model, layout=npar.Megatron(), to="hf", fsync=False)
    assert_same(load(out), load(model))
    npar.convert(model, out, npar.Megatron(format="bridge", tp=4), overwrite=True, fsync=False)
    assert npar.verify(out, model)


def test_gemma4_with_experts_and_inputs_for_each_layer_has_no_place(tiny_checkpoint, out):
    with pytest.raises(npar.LayoutError, match="no place for the per_layer_input_gate"):
        npar.convert(tiny_checkpoint("gemma4_text", enable_moe_block=True), out, npar.Megatron())
