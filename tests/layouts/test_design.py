"""No tensor vanishes on the way to a layout, and a layout from outside the package is like one within."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import Custom, Megatron, Neuron, Rank, Role, Row
from neuronpar.formats import safetensors
from neuronpar.layouts import LAYOUTS, OnDisk
from neuronpar.layouts.base import option
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.disk import Output, Place
from neuronpar.layouts.rules import Rule, place, share
from neuronpar.models import Model
from neuronpar.plan.compose import part
from tests.support.folders import assert_same, load, load_file
from tests.support.tables import LAYER, like_llama

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
SHARDED = [Neuron(tp=2), Neuron(tp=2, pp=2), Megatron(tp=2), Megatron(tp=2, pp=2, format="torch")]


def held_by_the_ranks(source, layout):
    ranks = [Rank(tp, pp) for tp in range(layout.tp) for pp in range(layout.pp)]
    return {array.tobytes() for rank in ranks for array in npar.load_shard(source, layout, rank).values()}


def assert_returns(source, layout, tmp_path):
    npar.convert(source, tmp_path / "shards", layout, fsync=False)
    assert not list(tmp_path.glob("shards/*extras*"))
    npar.convert(tmp_path / "shards", tmp_path / "back", fsync=False)
    assert_same(load(tmp_path / "back"), load(source))


@pytest.mark.parametrize("layout", SHARDED[:2], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_a_heads_bias_reaches_the_ranks(monkeypatch, tiny_checkpoint, tmp_path, layout, tied):
    family = like_llama(monkeypatch, Row("lm_head.weight", Role.HEAD, bias=True))
    source = tiny_checkpoint(family, vocab_size=256, tie_word_embeddings=tied)
    assert {half.tobytes() for half in np.split(load(source)["lm_head.bias"], 2)} <= held_by_the_ranks(
        source, layout
    )
    assert_returns(source, layout, tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_megatron_refuses_a_heads_bias(cli, monkeypatch, tiny_checkpoint, out, tied):
    family = like_llama(monkeypatch, Row("lm_head.weight", Role.HEAD, bias=True))
    cli.refuses(
        tiny_checkpoint(family, tie_word_embeddings=tied), out, "--to", "megatron", naming=["bias", "head"]
    )


@pytest.mark.parametrize("layout", SHARDED, ids=str)
def test_two_norms_with_alike_names_stay_two(monkeypatch, tiny_checkpoint, tmp_path, layout):
    rows = (
        Row(LAYER + "attention.norm.weight", Role.ATTENTION_NORM),
        Row(LAYER + "ffn.norm.weight", Role.MLP_NORM),
    )
    source = tiny_checkpoint(like_llama(monkeypatch, *rows))
    norms = {array.tobytes() for name, array in load(source).items() if "norm" in name}
    assert len(norms) == 5 and norms <= held_by_the_ranks(source, layout)
    assert_returns(source, layout, tmp_path)


@pytest.mark.parametrize(
    ("to", "row", "role"),
    [
        ("neuron", Row(LAYER + "self_attn.sinks", Role.SINKS), "sinks"),
        ("neuron", Row("model.embed_tokens.weight", Role.EMBEDDING, bias=True), "embedding bias"),
        ("neuron", Row(LAYER + "x.weight", Custom("decay", names={"megatron": "x.{}"}), shape=(4,)), "decay"),
        ("megatron", Row(LAYER + "x.weight", Custom("decay", names={"neuron": "x.{}"}), shape=(4,)), "decay"),
    ],
)
def test_a_role_with_no_rule_is_refused_by_name(cli, monkeypatch, tiny_checkpoint, out, to, row, role):
    source = tiny_checkpoint(like_llama(monkeypatch, row))
    cli.refuses(source, out, "--to", to, naming=[f"no place for the {role} tensors of toy"])
    with pytest.raises(npar.LayoutError, match=role):
        npar.load_shard(source, to)
    assert to not in npar.inspect(source).works


@pytest.mark.parametrize(
    ("to", "taken"),
    [
        ("neuron", "input_layernorm.weight"),
        ("megatron", "mlp.linear_fc2.weight"),
        ("megatron", "self_attention.linear_qkv.layer_norm_weight"),
    ],
)
def test_a_name_that_is_taken_is_refused(cli, monkeypatch, tiny_checkpoint, out, to, taken):
    row = Row(LAYER + "x.weight", Custom("decay", names={to: taken}), shape=("hidden_size",))
    source = tiny_checkpoint(like_llama(monkeypatch, row))
    cli.refuses(source, out, "--to", to, naming=["several tensors the name", taken])
    with pytest.raises(npar.LayoutError, match="several tensors"):
        npar.load_shard(source, to)


@dataclass(frozen=True)
class Slices(OnDisk):
    """A file for each rank, with every tensor under the name of its role."""

    slices: int = option(1, "how many ranks share each matrix", least=1)

    name = "slices"
    owned = ("slice*.st",)

    @property
    def tp(self):
        return self.slices

    def ranks(self, model):
        return [Rank(tp) for tp in range(self.slices)]

    def tensors(self, model, rank):
        rules = [Rule(role.name.lower(), (role,), self._share) for role in Role]
        placed = place(self, model, rules, self._share)
        tensors = [one.tensor(model, rank) for one in (*placed["first"], *placed["last"])]
        for layer, kind in enumerate(model.kinds):
            tensors += [one.tensor(model, rank, f"{layer}.", layer) for one in placed[kind]]
        return tensors

    def _share(self, name, params, rank):
        return share(name, params, self.slices, rank.tp)

    def output(self, model, entries_of):
        files = {
            f"slice{rank.tp}.st": safetensors.frame(
                [e for t in self.tensors(model, rank) for e in entries_of(t)]
            )
            for rank in self.ranks(model)
        }
        return Output(files, markers=["slice0.st"])

    @classmethod
    def locate(cls, path):
        return [Place(path, path)] if Path(path, "slice0.st").exists() else []

    @classmethod
    def read(cls, place, hints):
        model, layout = Model(hints.config), cls(len(list(Path(place.weights).glob("slice*.st"))))
        binder = Binder(model, layout)
        for rank in layout.ranks(model):
            file = f"slice{rank.tp}.st"
            binder.bind(layout.tensors(model, rank), safetensors.read(f"{place.weights}/{file}"), file)
        return binder.finish()


@pytest.fixture
def slices(monkeypatch):
    monkeypatch.setitem(LAYOUTS, "slices", Slices)


def test_a_new_layout_converts_to_and_from_every_other(slices, tiny_checkpoint, tmp_path, out):
    source = tiny_checkpoint(layout=Neuron(tp=4, pp=2))
    expected = load(tiny_checkpoint())
    npar.convert(source, out, Slices(2), fsync=False)
    second = load_file(out / "slice1.st")
    np.testing.assert_array_equal(second["1.down"], expected["model.layers.1.mlp.down_proj.weight"][:, 24:])
    assert_same(npar.load_shard(source, Slices(2), Rank(1)), second)
    assert npar.inspect(out).layout == Slices(2)
    npar.convert(out, tmp_path / "megatron", Megatron(tp=2), fsync=False)
    npar.convert(tmp_path / "megatron", tmp_path / "back", fsync=False)
    assert_same(load(tmp_path / "back"), expected)


def test_a_new_layouts_ranks_save_it(slices, tiny_checkpoint, out):
    source = tiny_checkpoint()
    for rank in Rank(0), Rank(1):
        shard = npar.load_shard(source, Slices(2), rank)
        npar.save_shard(shard, out, Slices(2), rank, config=source, save_id=0, fsync=False)
    assert npar.verify(source, out)


def test_a_new_layouts_option_is_a_flag(slices, cli, tiny_checkpoint, tmp_path, out):
    source = tiny_checkpoint()
    cli.refuses(source, out, "--to", "neuron", "--slices", 2, naming=["--slices", "goes with --to slices"])
    cli.refuses(source, out, "--to", "slices", "--slices", 0, naming=["slices", "0"])
    cli.convert(source, out, "--to", "slices", "--slices", 4)
    assert "slices (slices=4)" in cli.ok("inspect", out).out
    cli.ok("consolidate", out, tmp_path / "back")
    assert_same(load(tmp_path / "back"), load(source))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors[1:], "no place for all of model.embed_tokens.weight"),
        (
            lambda tensors: [part(tensors[0], (0, 0), (47, 32)), *tensors[1:]],
            "no place for all of model.embed",
        ),
        (lambda tensors: [tensors[0]._replace(name="head"), *tensors[1:]], "the name head"),
    ],
)
def test_a_layout_that_loses_anything_writes_nothing(tiny_checkpoint, out, spoil, message):
    class Lossy(Slices):
        def tensors(self, model, rank):
            return spoil(super().tensors(model, rank))

    source = tiny_checkpoint()
    with pytest.raises(ValueError, match=message):
        npar.convert(source, out, Lossy(2))
    assert not out.exists()
    with pytest.raises(npar.LayoutError, match=message):
        npar.load_shard(source, Lossy(2), Rank())
