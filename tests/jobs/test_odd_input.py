"""Rare types and formats, and options and names of absurd size."""

import json

import numpy as np
import pytest

import neuronpar as npar
from tests.support.folders import assert_same, edit_json, edit_weights, load

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    "option",
    ["--threads", "--padded-vocab-size", "--tp", "--pp", "--vpp", "--ep", "--etp", "--first-stage-layers"],
)
def test_an_absurd_count_is_refused(cli, tiny_checkpoint, out, option):
    naming = [option[2:].replace("-", "_"), "2,147,483,647"]
    cli.refuses(tiny_checkpoint(), out, "--to", "megatron", option, 10**30, naming=naming)


def test_large_bounds_bound_nothing(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    cli.convert(model, out, "--threads", 10**9, "--max-memory", "9" * 400, "--max-file-size", 10**30)
    assert_same(load(out), load(model))


@pytest.mark.parametrize("letters", ["x", "x ", "x\n"])
def test_a_long_name_is_cut_short(cli, tiny_checkpoint, out, letters):
    edit_weights(model := tiny_checkpoint(), {"model.layers.0." + letters * 1_000_000: np.ones(1, "f4")})
    result = cli("convert", model, out)
    assert result.status == 2 and "characters in all" in result.err and len(result.err) < 3000


def test_six_bit_tensors_can_be_dropped(cli, tmp_path, out):
    header = {
        "other.w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [1, 4]},
    }
    text, path = json.dumps(header).encode(), tmp_path / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"abcd")
    cli.refuses(path, out, naming=["six", "F6_E2M3", "--drop six"])
    cli.convert(path, out, "--drop", "six")
    assert load(out)["other.w"].tobytes() == b"a"


@pytest.mark.torch
@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"])
def test_types_that_are_copied_but_not_cast(torch, cli, tmp_path, out, name):
    from safetensors.torch import load_file, save_file

    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    raw, path = torch.arange(12, dtype=torch.uint8).reshape(3, 4), tmp_path / "model.safetensors"
    save_file({"odd": raw.view(getattr(torch, name)), "w": torch.ones(2)}, path)
    assert name in cli.ok("inspect", path, "--tensors").out
    cli.convert(path, tmp_path / "bin", "--format", "pytorch")
    cli.convert(tmp_path / "bin", tmp_path / "back")
    for copy in (
        torch.load(tmp_path / "bin/pytorch_model.bin"),
        load_file(tmp_path / "back/model.safetensors"),
    ):
        assert copy["odd"].dtype == getattr(torch, name) and torch.equal(copy["odd"].view(torch.uint8), raw)
    assert (
        npar.load_shard(path)["odd"].tobytes()
        == npar.open_checkpoint(path)["odd"][...].tobytes()
        == bytes(range(12))
    )
    cli.refuses(path, out, "--dtype", "bf16", naming=["odd", name, "not cast"])
    cli.convert(path, out, "--dtype", "bf16", "--drop", "odd")
    assert list(load(out)) == ["w"]


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_e8m0_scales_dequantize_as_in_torch(torch, tiny_checkpoint, dtype):
    from safetensors.torch import load_file, save_file

    model = tiny_checkpoint(hidden_size=32, intermediate_size=32)
    codes = torch.arange(256, dtype=torch.uint8)
    weight = codes.repeat(4).reshape(32, 32).view(torch.float8_e4m3fn)
    scales = codes.reshape(16, 16).view(torch.float8_e8m0fnu)
    tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    save_file(tensors | {UP: weight, UP + "_scale_inv": scales}, model / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [2, 2], "scale_fmt": "ue8m0"}
    edit_json(model / "config.json", quantization_config=settings)
    expected = weight.float() * scales.float().repeat_interleave(2, 0).repeat_interleave(2, 1)
    actual = npar.load_shard(model, dtype=dtype, framework="torch")[UP]
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.torch
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", ["sparse", "meta", "ComplexDouble"])
def test_a_tensor_that_cannot_be_read_can_be_dropped(torch, cli, tiny_checkpoint, out, kind, zipped):
    odd = {"sparse": torch.eye(2).to_sparse(), "meta": torch.ones(2, device="meta")}.get(
        kind, torch.ones(2).cdouble()
    )
    model = tiny_checkpoint()
    weights, state = load(model), npar.load_shard(model, framework="torch")
    (model / "model.safetensors").unlink()
    torch.save(state | {UP: odd}, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    cli.refuses(model, out, naming=[UP, kind])
    torch.save(state | {"score.odd": odd}, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    cli.refuses(model, out, naming=[kind, "--drop score.odd"])
    cli.convert(model, out, "--drop", "score.odd")
    assert_same(load(out), weights)
