"""Rows with their own role, shape, cut and kind. The shards are compared with NumPy's slices."""

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import Custom, Megatron, Neuron, Rank, Role, Row, Split
from neuronpar.models import Companion, Model
from neuronpar.models.companions import SplitBlock
from neuronpar.plan import compose, whole
from neuronpar.testing.generate import tiny_config
from tests.support import reference
from tests.support.folders import FP8, assert_same, edit_json, edit_weights, load
from tests.support.pieces import realized
from tests.support.tables import LAYER, like_llama

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
LAYOUTS = [Neuron(tp=2), Neuron(tp=4, pp=2), Megatron(tp=2), Megatron(tp=4, pp=2, format="torch")]


def custom(name, scope="layer"):
    return Custom(name, scope, names={"neuron": name + ".{}", "megatron": name + ".{}"})


def cut(array, parts, rank, axis, sections=()):
    own = [
        np.split(section, parts, axis)[rank]
        for section in np.split(array, np.cumsum(sections[:-1], dtype=int), axis)
    ]
    return np.concatenate(own, axis)


def ending(shard, suffix):
    return [array for name, array in shard.items() if name.endswith(suffix)]


def assert_returns(source, layout, tmp_path):
    npar.convert(source, tmp_path / "shards", layout, fsync=False)
    npar.convert(tmp_path / "shards", tmp_path / "back", config=source, fsync=False)
    assert_same(load(tmp_path / "back"), load(source))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("shape", "split"),
    [
        ((6, 5), None),
        (("hidden_size",), Split(0)),
        ((lambda s: s.size("num_attention_heads") * 3 + 4, "hidden_size"), Split(0, unit=4)),
        ((28, 1, 4), Split(0, sections=(16, 8, "num_attention_heads"))),
        ((3, 24, 2), Split(1, unit=2, sections=(8, 16))),
        ((2, 3, 2, 8), Split(3)),
    ],
)
def test_a_custom_role_is_cut_as_its_row_says(monkeypatch, tiny_checkpoint, tmp_path, layout, shape, split):
    row = Row(LAYER + "mixer.weight", custom("conv"), bias=True, shape=shape, cut=split)
    source = tiny_checkpoint(like_llama(monkeypatch, row))
    weight, bias = (load(source)[f"model.layers.0.mixer.{kind}"] for kind in ("weight", "bias"))
    sections = [4 if size == "num_attention_heads" else size for size in split.sections] if split else ()
    for tp in range(layout.tp):
        shard = npar.load_shard(source, layout, Rank(tp=tp))
        own = cut(weight, layout.tp, tp, split.axis, sections) if split else weight
        np.testing.assert_array_equal(ending(shard, "layers.0.conv.weight")[0], own)
        own = cut(bias, layout.tp, tp, 0, sections) if split and split.axis == 0 else bias
        np.testing.assert_array_equal(ending(shard, "layers.0.conv.bias")[0], own)
    assert_returns(source, layout, tmp_path)


@pytest.mark.parametrize("layout", [Neuron(tp=2, pp=2), Megatron(tp=2, pp=2)], ids=str)
@pytest.mark.parametrize(("scope", "stage"), [("first", 0), ("last", 1)])
def test_a_custom_role_outside_the_layers_is_on_one_stage(
    monkeypatch, tiny_checkpoint, tmp_path, layout, scope, stage
):
    row = Row("model.gain.weight", custom("gain", scope), shape=(8, 3), cut=Split(0))
    source = tiny_checkpoint(like_llama(monkeypatch, row))
    assert "gain.weight" not in npar.load_shard(source, layout, Rank(pp=1 - stage))
    shard = npar.load_shard(source, layout, Rank(tp=1, pp=stage))
    np.testing.assert_array_equal(shard["gain.weight"], load(source)["model.gain.weight"][4:])
    assert_returns(source, layout, tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_layers_of_two_kinds_have_their_own_rows_and_shapes(monkeypatch, tiny_checkpoint, tmp_path, layout):
    state = custom("state")
    rows = (
        Row(LAYER + "state.weight", state, kind="wide", shape=(16, 3), cut=Split(0)),
        Row(LAYER + "state.weight", state, kind="narrow", shape=(3, 4), cut=Split(1)),
        Row(LAYER + "decay.weight", custom("decay"), kind="narrow", shape=(5,)),
    )
    family = like_llama(monkeypatch, *rows, kind=lambda settings, layer: settings["pattern"][layer])
    source = tiny_checkpoint(family, num_hidden_layers=4, pattern=["narrow", "wide", "wide", "narrow"])
    stored = load(source)
    assert [name for name in stored if "decay" in name] == [f"model.layers.{i}.decay.weight" for i in (0, 3)]
    shards = [npar.load_shard(source, layout, Rank(tp=1, pp=pp)) for pp in range(layout.pp)]
    states = [array for shard in shards for array in ending(shard, "state.weight")]
    for layer, (array, axis) in enumerate(zip(states, (1, 0, 0, 1), strict=True)):
        np.testing.assert_array_equal(
            array, cut(stored[f"model.layers.{layer}.state.weight"], layout.tp, 1, axis)
        )
    assert_returns(source, layout, tmp_path)


@pytest.mark.parametrize("layout", [Neuron, Megatron])
@pytest.mark.parametrize("split", [Split(0, unit=8), Split(0, sections=(10, 6))])
def test_no_cut_falls_inside_a_unit_or_across_a_section(monkeypatch, tiny_checkpoint, out, layout, split):
    source = tiny_checkpoint(
        like_llama(monkeypatch, Row(LAYER + "mixer.weight", custom("conv"), shape=(16,), cut=split))
    )
    assert npar.inspect(source).works[layout.name]["tp"] == [1, 2]
    with pytest.raises(npar.LayoutError, match=r"mixer.weight does not divide over tp=4"):
        npar.convert(source, out, layout(tp=4))


@pytest.mark.parametrize(
    "layout", [Neuron(tp=2, ep=2), Megatron(tp=2, ep=2), Megatron(tp=2, ep=2, format="torch")], ids=str
)
def test_a_custom_role_of_an_expert_goes_with_its_expert(monkeypatch, tiny_checkpoint, tmp_path, layout):
    role = Custom("gain", "expert", {"neuron": "mlp.expert_mlps.gain.{}", "megatron": "gain.{}"})
    row = Row(LAYER + "gains.{expert}.weight", role, shape=(8,), cut=Split(0))
    source = tiny_checkpoint(like_llama(monkeypatch, row, base="mixtral"), num_hidden_layers=1)
    shard = npar.load_shard(source, layout, Rank(tp=1, ep=1))
    gains = np.vstack([array for name, array in shard.items() if "gain" in name])
    np.testing.assert_array_equal(
        gains, [load(source)[f"model.layers.0.gains.{e}.weight"][4:] for e in (2, 3)]
    )
    assert_returns(source, layout, tmp_path)


def test_sections_must_add_up_to_their_axis(monkeypatch):
    row = Row(LAYER + "mixer.weight", custom("conv"), shape=(16,), cut=Split(0, sections=(8, 4)))
    with pytest.raises(npar.CheckpointError, match=r"mixer.weight has 16 on axis 0.*\[8, 4\]"):
        Model(tiny_config(like_llama(monkeypatch, row)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row(LAYER + "a", Custom("a")), "needs a shape"),
        (Row(LAYER + "a", Role.UP, cut=Split(0)), "needs a shape"),
        (Row(LAYER + "a", Role.Q, shape=(4, 4)), "cut by heads or tokens"),
        (Row(LAYER + "a", Custom("a"), shape=(4,), cut=Split(1)), "axis can be 0 to 0"),
        (Row(LAYER + "a", Custom("a"), shape=(4,), kind="wide"), "needs the family's `kind`"),
        (Row("model.a", Custom("a"), shape=(4,)), "exactly when its role belongs to a layer"),
    ],
)
def test_a_row_that_makes_no_sense_is_refused_with_its_table(monkeypatch, row, message):
    with pytest.raises(ValueError, match=message):
        like_llama(monkeypatch, row)


def test_fp8_scales_follow_a_custom_cut(monkeypatch, tiny_checkpoint, tmp_path, out):
    row = Row(LAYER + "mixer.weight", custom("conv"), shape=(24, 10), cut=Split(0, sections=(16, 8)))
    source = tiny_checkpoint(like_llama(monkeypatch, row), num_hidden_layers=1)
    name, scales = "model.layers.0.mixer.weight", np.arange(1, 19, dtype="f4").reshape(6, 3)
    weight = load(source)[name].astype(FP8)
    edit_weights(source, {name: weight, name + "_scale_inv": scales})
    edit_json(
        source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]}
    )

    shard = npar.load_shard(source, Neuron(tp=2), Rank(tp=1))
    np.testing.assert_array_equal(shard["model.layers.0.conv.weight_scale_inv"], scales[[2, 3, 5]])
    assert_returns(source, Neuron(tp=2), tmp_path)
    wide = npar.open_checkpoint(tmp_path / "shards", dtype="fp32")[name][...]
    np.testing.assert_array_equal(wide, weight.astype("f4") * np.kron(scales, np.ones((4, 4)))[:, :10])
    with pytest.raises(npar.LayoutError, match=r"blocks of 4 x 4; tp can be 1 or 2"):
        npar.convert(source, out, Neuron(tp=4))


def test_a_companion_with_no_block_is_arranged_as_its_weight():
    shapes = {"a": (2, 3, 4), "b": (2, 3, 4)}
    moments = {name + ".m": np.random.default_rng(i).random(shapes[name]) for i, name in enumerate(shapes)}
    stacked = compose.stack("s", [whole(*one) for one in shapes.items()], 1)
    follower = Companion(".m").follow(compose.transpose(compose.flatten(stacked, 2)), shapes)
    assert follower.name == "s.m"
    np.testing.assert_array_equal(
        realized(follower, moments), np.stack([*moments.values()], 1).reshape(4, 3, 4).T
    )


def test_interleaved_rows_cannot_share_a_block():
    shapes = {"a": (4, 4), "b": (4, 4)}
    interleaved = compose.flatten(compose.stack("s", [whole(*one) for one in shapes.items()], 1), 2)
    with pytest.raises(SplitBlock):
        Companion("_scale", (2, 2)).follow(interleaved, shapes)


def test_olmoe_as_megatron_bridge_saved_it(out):
    case = reference.ROOT / "bridge/olmoe-tp2"
    if not case.exists():
        pytest.skip("needs NEURONPAR_REFERENCE")
    npar.convert(case / "sharded", out, config=case / "hf", fsync=False)
    expected = load(case / "hf")
    assert_same(load(out), expected)
    shard = npar.load_shard(case / "hf", Megatron(tp=2), Rank(tp=1))
    norm = shard["decoder.layers.1.self_attention.q_layernorm.weight"]
    np.testing.assert_array_equal(norm, expected["model.layers.1.self_attn.q_norm.weight"])
