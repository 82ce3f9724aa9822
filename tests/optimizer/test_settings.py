"""What a run has besides its tensors: its settings, its schedule and its loop's own values."""

import shutil

import pytest

import neuronpar as npar
from tests.optimizer.helpers import TRAINER, carried, config, source

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


def edit(path, change):
    saved = torch.load(path)
    change(saved)
    torch.save(saved, path)


def retune(saved):
    for group in saved["param_groups"]:
        group.update(lr=0.5, betas=(0.25, 0.75))


def test_verify_warns_of_other_settings(cli, out):
    shutil.copytree(source(TRAINER), out)
    assert not npar.verify(source(TRAINER), out, optimizer=True).warnings
    assert "compared only with --optimizer" in cli.ok("verify", source(TRAINER), out).err
    edit(out / "optimizer.pt", retune)
    edit(out / "scheduler.pt", lambda saved: saved.update(last_epoch=0))
    stale, warning = npar.verify(out, source(TRAINER), optimizer=True).warnings
    assert "scheduler.pt is at step 0" in stale
    assert all(
        part in warning for part in ("lr (0.5 against", "betas ((0.25, 0.75)", "scheduler's step (0 against")
    )


def test_settings_that_were_edited_after_a_conversion(out):
    carried(TRAINER, out)
    assert not npar.inspect(out).warnings
    edit(out / "optimizer.pt", retune)
    (warning,) = npar.inspect(out).warnings
    assert "lr 0.5 against" in warning and "betas (0.25, 0.75) against" in warning
    (out / "neuronpar_run/run.json").unlink()
    assert npar.inspect(out).optimizer.groups[0]["lr"] == 0.5


def test_a_loops_own_values_come_back_to_dcp_by_way_of_another_trainer(tmp_path, out):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = transformers.AutoModelForCausalLM.from_pretrained(config(TRAINER), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=9)
    model(ids := torch.arange(6)[None], labels=ids).loss.backward()
    optimizer.step()
    scheduler.step()
    own = {"scheduler": scheduler.state_dict(), "step": 1}
    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state, "random": {"cpu": torch.get_rng_state(), "seed": 3}, **own}
    dcp.save(saved, checkpoint_id=tmp_path / "run")

    report = npar.convert(
        tmp_path / "run", tmp_path / "between", "megatron", config=config(TRAINER), optimizer=True
    )
    assert list(report.left_out) == ["random.*"]
    npar.convert(tmp_path / "between", out, "dcp", optimizer=True)
    fresh = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(fresh, max_lr=0.5, total_steps=4).state_dict()
    loaded = {"optimizer": get_state_dict(model, fresh)[1], "scheduler": schedule, "step": 0}
    dcp.load(loaded, checkpoint_id=out)
    assert loaded.pop("optimizer")["param_groups"] == state["param_groups"]
    assert loaded == own
    assert any(
        "Trainer's 2 groups" in note for note in npar.convert(out, tmp_path / "hf", optimizer=True).notes
    )
