"""The layouts that fit a number of devices, against the tensors that their ranks really load."""

import json
from math import prod

import pytest

import neuronpar as npar
from neuronpar.models import Model


def held(model, layout, rank):
    """Elements outside the experts, and in them."""
    shard = {id(x): (name, x.size) for name, x in npar.load_shard(model, layout, rank).items()}.values()
    experts = sum(size for name, size in shard if "expert" in name)
    return sum(size for _, size in shard) - experts, experts


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_bytes_are_those_of_the_fullest_rank(family, tiny_checkpoint):
    model = tiny_checkpoint(family, num_hidden_layers=3)
    config = json.loads((model / "config.json").read_text())
    sharded, *fits = npar.inspect(model / "config.json", world_size=8).fits
    assert sharded.weights == -(-sum(map(prod, Model(config).shapes.values())) // 8) * 2
    assert {fit.layout.name for fit in fits} == {"neuron", "megatron"}
    assert any(fit.layout.pp == 2 for fit in fits if fit.layout.name == "megatron")
    for layout, dp, weights, state in fits:
        assert layout.tp * layout.pp * dp == 8
        copies = 8 // layout.pp // (layout.ep * (getattr(layout, "etp", None) or layout.tp))
        ranks = [held(model, layout, npar.Rank(pp=stage)) for stage in range(layout.pp)]
        costs = [(2 * (a + b), 4 * (a + b) + 12 * (a // dp + b // copies)) for a, b in ranks]
        assert (weights, state) == max(costs, key=sum), layout


def test_a_size_that_padding_cannot_save_is_told_all_that_work(tiny_checkpoint):
    report = npar.inspect(tiny_checkpoint(), world_size=7)
    *others, last = report.works["neuron"]["tp"]
    assert last > 2 and report.excluded["neuron tp=7"].endswith(f"{', '.join(map(str, others))} or {last}")


def test_a_config_is_enough_and_exclusions_have_reasons(cli, tmp_path):
    config = {"model_type": "qwen2", "num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 28, "intermediate_size": 18944})
    )
    text = cli("inspect", tmp_path, "--world-size", 32).out
    assert "megatron --tp 4 --pp 2 " in text and "--tp 8" not in text
    assert "excluded: megatron tp=8, 16 or 32: 28 attention heads" in text
    assert json.loads(cli("inspect", tmp_path, "--world-size", 32, "--json").out)["fits"][0]["dp"] == 32
    assert cli("inspect", tmp_path, "--world-size", 0).status == 2


@pytest.mark.parametrize("stated", [{}, {"dtype": "float32"}])
def test_a_type_that_is_assumed_is_said(stated, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **stated}))
    report = npar.inspect(tmp_path, world_size=1)
    assert list(report.bytes_by_dtype) == [stated.get("dtype", "bfloat16")]
    assert any("assume bfloat16" in note for note in report.notes) == (not stated)


def test_a_config_is_not_taken_for_weights(cli, tiny_checkpoint, out):
    config = tiny_checkpoint() / "config.json"
    for result in (cli("inspect", config), cli("convert", config, out)):
        assert result.status == 2 and "is a config, not a checkpoint" in result.err


def test_inspect_says_what_padding_would_allow(tiny_checkpoint, out):
    odd = tiny_checkpoint(vocab_size=102)
    report = npar.inspect(odd)
    assert report.works["neuron"]["tp"] == [1, 2] and "tp can also be 4 for neuron" in report.notes[0]
    assert npar.convert(odd, out, npar.Neuron(tp=4, padded_vocab_size=104), dry_run=True)
    assert not npar.inspect(tiny_checkpoint()).notes


@pytest.mark.parametrize("layers", [5, 7, 30])
def test_megatron_fits_any_number_of_stages_up_to_the_layers(tiny_checkpoint, layers):
    config = tiny_checkpoint(num_hidden_layers=layers) / "config.json"
    for pp in range(1, layers + 2):
        assert (f"megatron pp={pp}" in npar.inspect(config, world_size=pp).excluded) == (pp > layers)


def test_a_config_with_no_table_is_not_enough(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    for path in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(
            npar.CheckpointError, match="t5 has no table, so its config does not tell its size"
        ):
            npar.inspect(path, world_size=8)
