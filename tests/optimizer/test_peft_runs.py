"""Runs that train a PEFT model, saved with their optimizer."""

from itertools import product

import pytest

import neuronpar as npar
from tests.live.helpers import assert_same
from tests.support.peft_models import IDS, base, wrapped

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

import torch.distributed.checkpoint as dcp  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict  # noqa: E402


def train(model, optimizer):
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(("described", "with_frozen"), [(False, True), (True, False)])
def test_a_run_that_saved_its_whole_state_resumes(tmp_path, out, described, with_frozen):
    def adam(model):
        return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad or with_frozen])

    model, second = wrapped("plain"), wrapped("plain", seed=1)
    with torch.device("meta"):
        first = wrapped("plain")
    train(model, optimizer := adam(model))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=out
    )
    if described:
        model.config.save_pretrained(out)
        model.peft_config["default"].save_pretrained(out)
        assert npar.inspect(out).optimizer.step == 1
        npar.convert(out, tmp_path / "adapter", optimizer=True)
        moments = npar.open_checkpoint(tmp_path / "adapter", state="exp_avg")
        for name, x in (pair for pair in model.named_parameters() if pair[1].requires_grad):
            assert (moments[name.replace(".default", "")][:] == optimizer.state[x]["exp_avg"].numpy()).all()
    npar.load_into(first, out, optimizer=(fresh := adam(first)))
    assert {*map(id, fresh.param_groups[0]["params"])} <= {*map(id, first.parameters())}
    npar.save_shard(first, tmp_path / "ours", optimizer=fresh)
    npar.load_into(second, out)
    npar.load_into(second, tmp_path / "ours", optimizer=(last := adam(second)))
    for pair in ((model, optimizer), (first, fresh), (second, last)):
        train(*pair)
    assert_same(first.state_dict(), model.state_dict())
    assert_same(second.state_dict(), model.state_dict())


def test_norms_that_were_trained_with_an_adapter_stay_with_it(tmp_path, out):
    model, run, original = wrapped("plain"), tmp_path / "run", tmp_path / "base"
    base("plain").save_pretrained(original)
    model.get_submodule("base_model.model.model.norm").requires_grad_(True)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.1)
    train(model, optimizer)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=run)
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "bare")
    for folder in (run, tmp_path / "bare"):
        model.peft_config["default"].save_pretrained(folder)
    with pytest.warns(npar.CheckpointWarning, match="whether any of it was trained"):
        npar.convert(original, tmp_path / "lossy", merge_adapter=tmp_path / "bare")

    npar.convert(run, adapter := tmp_path / "adapter", optimizer=True)
    npar.convert(original, out, merge_adapter=run)
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(load_file(out / "model.safetensors"), dict(expected))
    for other, config in product((adapter, out), (None, original)):
        assert npar.verify(run, other, config, atol=1e-6) and npar.verify(other, run, config, atol=1e-6)


def test_a_whole_state_with_a_numbered_optimizer_resumes(out):
    models = wrapped("plain"), wrapped("plain", seed=1)
    first, second = (torch.optim.AdamW([x for x in one.parameters() if x.requires_grad]) for one in models)
    train(models[0], first)
    dcp.save({"model": models[0].state_dict(), "optimizer": first.state_dict()}, checkpoint_id=out)
    npar.load_into(models[1], out, optimizer=second)
    assert_same(models[1].state_dict(), models[0].state_dict())
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)


def test_training_resumes_with_the_optimizer(out):
    runs = [wrapped("plain") for _ in range(2)]
    runs = [
        (one, torch.optim.AdamW([p for p in one.parameters() if p.requires_grad], lr=0.1)) for one in runs
    ]
    train(*runs[0])
    npar.save_shard(runs[0][0], out, optimizer=runs[0][1], fsync=False)
    npar.load_into(runs[1][0], out, optimizer=runs[1][1])
    for run in runs:
        train(*run)
    assert_same(runs[0][0].state_dict(), runs[1][0].state_dict())
