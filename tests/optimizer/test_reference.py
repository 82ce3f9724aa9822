"""The state in checkpoints that the trainers themselves saved, read and carried to every layout."""

import pytest

import neuronpar as npar
from tests.optimizer.helpers import CASES, SOUND, carried, config, expected, kinds_of, source, state, widened
from tests.support.folders import assert_same, load, read_json

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")

TARGETS = {
    "hf": npar.HuggingFace(),
    "hf with separate experts": npar.HuggingFace(experts="separate"),
    "megatron": npar.Megatron(tp=2, pp=2),
    "neuron": npar.Neuron(pp=2, dp=3, xser=False),
    "neuron plain": npar.Neuron(zero1=False),
    "dcp": npar.DCP(),
    "deepspeed": npar.DeepSpeed(),
    "deepspeed 3": npar.DeepSpeed(zero_stage=3),
}


@pytest.mark.parametrize("name", SOUND)
def test_the_state_is_read_bit_for_bit(name):
    wanted, case = expected(name), read_json(CASES[name] / "case.json")
    assert_same(state(source(name), kinds_of(wanted), config=config(name)), wanted)
    opened = npar.open_checkpoint(source(name), config(name), state="exp_avg")
    shown = npar.inspect(source(name), config(name)).optimizer
    assert opened.step == shown.step == case["step"]
    assert shown.samples == case.get("consumed_train_samples", shown.samples)
    for key in ("lr", "eps", "weight_decay") if "param_groups" in case else ():
        assert {group[key] for group in shown.groups} == {group[key] for group in case["param_groups"]}


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", [name for name in SOUND if "lora" not in name])
def test_every_layout_takes_it(name, to, out):
    layout, wanted = TARGETS[to], expected(name)
    sizes = npar.inspect(source(name), config(name))
    if sizes.dimensions["layers"] % 2 or 2 not in sizes.works["megatron"]["tp"]:
        layout = {"megatron": npar.Megatron(), "neuron": npar.Neuron(dp=3, xser=False)}.get(to, layout)
    carried(name, out, layout)
    assert npar.verify(source(name), out, config(name), optimizer=True)
    if "separate" not in to:
        assert_same(widened(state(out, kinds_of(wanted))), widened(wanted))


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", [name for name in SOUND if "lora" not in name and "frozen" not in name][::3])
def test_the_trainers_own_files_suffice(name, to, out):
    """Without the record, as when the trainer has saved the folder again."""
    carried(name, out, {"megatron": "megatron", "neuron": npar.Neuron(dp=2)}.get(to, TARGETS[to]))
    (out / "neuronpar_run" / "run.json").unlink()
    assert npar.verify(source(name), out, config(name), optimizer=True)


@pytest.mark.parametrize("name", [name for name in CASES if name not in SOUND])
def test_what_upstream_damaged_is_refused_and_its_weights_convert(cli, name, out):
    cause = "fully_reshardable" if "megatron" in name else "ZeRO-1"
    words = {"fully_reshardable": ["16 of 21 masters", "shift"], "ZeRO-1": ["one replica's share"]}[cause]
    cli.refuses(
        source(name), out, "--config", config(name), "--optimizer", naming=[*words, "without --optimizer"]
    )
    with pytest.raises(npar.CheckpointError, match=words[0]):
        npar.open_checkpoint(source(name), config(name), state="exp_avg")
    cli.convert(source(name), out, "--config", config(name))
    assert_same(load(out), load(CASES[name] / "hf"))
