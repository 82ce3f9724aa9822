"""Distances, tolerances and the check for NaN. The oracle is torch."""

import json

import pytest

import neuronpar as npar
from tests.support.folders import edit_weights, load

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

from safetensors.torch import save_file  # noqa: E402

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
WHOLE = ["bool", "uint8", "int8", "int16", "int32", "int64"]
SHAPES = [(), (3,), (5, 7), (2, 3, 1030), (300, 1111)]
Q, NORM = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"


def drawn(dtype, seed):
    torch.manual_seed(seed)
    return {str(shape): (torch.randn(shape) * 5).clamp(min=0).to(getattr(torch, dtype)) for shape in SHAPES}


def signed(tensors):
    return {name: (x.double() * torch.randn(x.shape).sign()).to(x.dtype) for name, x in tensors.items()}


def saved(path, tensors):
    save_file(tensors, path)
    return path


def first_of(mask):
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None


@pytest.mark.parametrize("dtype", [*FLOATS, *WHOLE])
def test_ranges_norms_and_faults_are_torchs(dtype, tmp_path):
    tensors = signed(drawn(dtype, 0)) if dtype in FLOATS else drawn(dtype, 0)
    if dtype in FLOATS:
        tensors["(2, 3, 1030)"][1, 1, 1029] = tensors["(300, 1111)"][200, 5] = float("nan")
        tensors["(300, 1111)"][17, 1110] = float("-inf")
    tensors["zeros"] = torch.zeros(40, 40).to(tensors["()"].dtype)
    report = npar.inspect(saved(tmp_path / "a.safetensors", tensors), check=True)
    for name, x in ((name, x.double()) for name, x in tensors.items()):
        finite = x[x.isfinite()]
        expected = (finite.min(), finite.max(), pytest.approx(finite.norm().item(), rel=1e-12))
        assert report.health[name] == (*expected, x.isnan().sum(), x.isinf().sum(), first_of(~x.isfinite()))
    assert sorted(report.faults) == (["(2, 3, 1030)", "(300, 1111)"] if dtype in FLOATS else [])
    assert report.health["zeros"].all_zeros and not report.health["(5, 7)"].all_zeros


@pytest.mark.parametrize(
    "types",
    [
        *((one, one) for one in FLOATS + WHOLE),
        ("bfloat16", "float32"),
        ("float64", "float16"),
        ("int32", "float32"),
    ],
    ids="-".join,
)
def test_distances_and_closeness_are_torchs(types, tmp_path):
    a = drawn(types[0], 0)
    moved = {name: x.double() + torch.randn(x.shape) * (torch.rand(x.shape) < 0.7) for name, x in a.items()}
    b = {name: x.clamp(min=0).to(getattr(torch, types[1])) for name, x in moved.items()}
    paths = saved(tmp_path / "a.safetensors", a), saved(tmp_path / "b.safetensors", b)
    exact, close = npar.verify(*paths), npar.verify(*paths, rtol=0.125, atol=0.5)
    far = {one.name: (one.index, one.count) for one in close.differences}
    for name in a:
        x, y = a[name].double(), b[name].double()
        gaps, mask = (x - y).abs(), ~torch.isclose(x, y, rtol=0.125, atol=0.5)
        assert far.get(name, (None, 0)) == (first_of(mask), mask.sum())
        expected = gaps.any() and (gaps.max().item(), (gaps / y.abs())[gaps > 0].max().item())
        for report in (close, exact) if "int32" not in types or types[0] == types[1] else (close,):
            assert report.distances.get(name) == (pytest.approx(expected, rel=1e-6) if expected else None)
    sizes = [close.distances[one.name].absolute for one in close.differences]
    assert sizes == sorted(sizes, reverse=True) and not exact


@pytest.mark.parametrize("size", [1, 2000])
@pytest.mark.parametrize(
    ("a", "b"), [("nan", "nan"), ("inf", "inf"), ("inf", "-inf"), ("nan", "1"), ("1", "inf"), ("0", "-0")]
)
def test_what_is_not_finite_is_close_as_in_torch(a, b, size, tmp_path):
    x, y = (torch.full((size,), float(value)) for value in (a, b))
    paths = saved(tmp_path / "a.safetensors", {"x": x}), saved(tmp_path / "b.safetensors", {"x": y})
    assert bool(npar.verify(*paths, rtol=1)) == torch.allclose(x, y, rtol=1)
    assert ("NaN on both sides" in str(npar.verify(*paths, rtol=1))) == (a == b == "nan")
    report = npar.verify(*paths)
    assert bool(report) == (a == b)
    assert ("the sign of a zero" in str(report)) == (a == "0")
    for path, value in zip(paths, (a, b), strict=True):
        kind = {"nan": "NaN", "inf": "infinit", "-inf": "infinit"}.get(value) if a != b else None
        assert (f"{path} has {size:,} {kind or ''}" in str(report)) == bool(kind)
    assert json.dumps(report.to_dict(), allow_nan=False)


def test_a_cast_is_close_across_layouts(cli, tiny_checkpoint, out):
    model = tiny_checkpoint(dtype="fp32")
    npar.convert(model, out, npar.Megatron(tp=2), "bf16", fsync=False)
    assert "bfloat16 against float32; the values differ by up to" in cli("verify", out, model).out
    assert cli("verify", out, model, "--rtol", 2**-8).out.startswith("close: all")
    assert cli("verify", out, model, "--rtol", 2**-11).status == 1
    assert cli("verify", out, model, "--atol", -1).status == 2


def test_a_widened_copy_is_said_to_have_equal_values(cli, tiny_checkpoint, out):
    model = tiny_checkpoint(dtype="bf16")
    npar.convert(model, out, dtype="fp32", fsync=False)
    result = cli("verify", model, out)
    assert result.status == 1 and "bfloat16 against float32; the values are equal" in result.out
    assert (
        "only types differ" in result.err and cli("verify", model, out, "--rtol", 0, "--atol", 0).status == 0
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("float32", "bfloat16"), ("float32", "float16"), ("float16", "float64"), ("bfloat16", "float16")],
)
def test_torchs_casts_are_within_rounding_and_nothing_larger_is(ours, theirs, tmp_path):
    torch.manual_seed(0)
    values = torch.randn(300, 1111) * 10 ** torch.empty(300, 1111).uniform_(-10, 2)
    values[9, 9] = float("inf")
    x, y = values.to(getattr(torch, ours)), values.to(getattr(torch, theirs))
    a = saved(tmp_path / "a.safetensors", {"x": x, "y": x.clone()})
    report = npar.verify(a, saved(tmp_path / "b.safetensors", {"x": y, "y": y.clone()}))
    assert all(one.detail.endswith("which is within rounding") for one in report.differences)
    assert len(report.differences) == 2 and "as if one side were a cast" in report.notes[-1]
    assert npar.verify(a, tmp_path / "b.safetensors", rtol=0.005, atol=1e-7)
    for size, factor in ((1, 1.02), (1e-7, 3)):
        moved = y.clone()
        moved.view(-1)[(values.abs() - size).abs().argmin()] *= factor
        report = npar.verify(a, saved(tmp_path / "b.safetensors", {"x": y, "y": moved}))
        found = [(one.name, "within rounding" in one.detail) for one in report.differences]
        assert found == [("y", False), ("x", True)] and "for the last 1 tensor," in report.notes[-1]


@pytest.mark.parametrize("value", [1, 1.001])
def test_a_cast_of_a_diverged_run_is_not_passed_off_as_sound(value, tmp_path):
    x = torch.tensor([value, float("nan")] * 4).bfloat16().float()
    x[0] = value
    paths = (
        saved(tmp_path / "a.safetensors", {"x": x}),
        saved(tmp_path / "b.safetensors", {"x": x.bfloat16()}),
    )
    with pytest.warns(npar.CheckpointWarning, match="both sides have NaNs.* in x"):
        npar.verify(*paths)
    (far,) = npar.verify(*paths, rtol=0.005).differences
    assert far.count == 4 and ("being NaN on both" if value == 1 else "counts 4 NaNs on both") in far.detail


def test_rounding_is_no_excuse_within_one_type(tmp_path):
    x = torch.full((8,), 1.999).bfloat16()
    a = saved(tmp_path / "a.safetensors", {"x": x})
    report = npar.verify(a, saved(tmp_path / "b.safetensors", {"x": x.nextafter(x * 0)}))
    assert not report and "rounding" not in f"{report} {report.notes}"


def test_two_files_of_one_folder_are_told_apart(tmp_path):
    a = saved(tmp_path / "a.safetensors", {"x": torch.ones(1), "y": torch.ones(1)})
    b = saved(tmp_path / "b.safetensors", {"x": torch.ones(1)})
    assert f"y: only in {a}" in str(npar.verify(b, a))


def test_the_check_names_faults_in_any_layout(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    assert cli("inspect", model, "--check").status == 0
    weights = load(model)
    broken = weights[Q].copy()
    broken[19, 3] = float("nan")
    edit_weights(model, {Q: broken, NORM: weights[NORM] * 0})
    npar.convert(model, out, npar.Neuron(tp=2, pp=2), fsync=False)
    result = cli("inspect", out, "--check", "--tensors")
    assert result.status == 1
    assert f"{Q}: 1 NaN, first at [19, 3]" in result.out and f"all zeros    {NORM}" in result.out
    assert ", norm " in result.out


def test_the_check_goes_on_past_a_missing_tensor(cli, tiny_checkpoint):
    model = tiny_checkpoint()
    edit_weights(model, {Q: load(model)[Q] * float("inf"), NORM: None})
    result = cli("inspect", model, "--check")
    assert result.status == 1 and f"check        missing or damaged: {NORM}" in result.out
    assert f"{Q}: " in result.out and "no table" not in result.out
    assert "copies differ" not in result.out and "The config describes a llama" in result.err
    assert cli("inspect", model).status == 2


@pytest.mark.parametrize(
    ("values", "start"),
    [
        ([1], "equal: 1 tensor"),
        ([2], "close: 1 tensor\n  1 differs: w0, by"),
        ([1, 2], "close: all 2 tensors\n  1 differs: w1, by"),
        ([2, 3], "close: all 2 tensors\n  2 differ, most of all w1, by"),
    ],
)
def test_the_verdict_agrees_with_its_numbers(values, start, tmp_path):
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file({f"w{i}": torch.full((2,), float(value)) for i, value in enumerate(values)}, a)
    save_file({f"w{i}": torch.ones(2) for i in range(len(values))}, b)
    assert str(npar.verify(a, b, atol=5)).startswith(start)
