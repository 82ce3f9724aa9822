"""What a run has besides its tensors: its settings, its schedule and its loop's own values."""

import shutil
from argparse import Namespace

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.testing.generate import tiny_config
from tests.optimizer.helpers import TRAINER, carried, config, source
from tests.support.folders import assert_same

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


def test_runs_that_have_decayed_to_nothing_are_told_apart_by_their_first_rates(tmp_path):
    for name, rate in (("fast", 1e-3), ("slow", 1e-5)):
        model = transformers.AutoModelForCausalLM.from_pretrained(config(TRAINER), dtype=torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step)
        model(ids := torch.arange(6)[None], labels=ids).loss.backward()
        optimizer.step()
        scheduler.step()
        npar.save_shard(model, tmp_path / name, optimizer=optimizer)
    with pytest.warns(npar.CheckpointWarning, match=r"runs differ in initial_lr \(0.001 against 1e-05"):
        npar.verify(tmp_path / "fast", tmp_path / "slow", optimizer=True)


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
        "Trainer's two groups" in note for note in npar.convert(out, tmp_path / "hf", optimizer=True).notes
    )


def save_with_own_groups(folder, groups_of, **settings):
    """Each first moment is its weight. Returns the trained ones by name."""
    stated = transformers.AutoConfig.for_model(**tiny_config("llama", tie_word_embeddings=False, **settings))
    model = transformers.AutoModelForCausalLM.from_config(stated)
    named = dict(model.named_parameters())
    groups = groups_of(list(named))
    optimizer = torch.optim.AdamW([{"params": [named[n] for n in names], "lr": lr} for lr, names in groups])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    trained = {name: named[name] for _, names in groups for name in names}
    for x in trained.values():
        x.data.normal_()
        optimizer.state[x] = {"step": torch.tensor(1.0), "exp_avg": x.data, "exp_avg_sq": x.data**2}
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(scheduler.state_dict() | {"last_epoch": 1}, folder / "scheduler.pt")
    return {name: x.detach().numpy() for name, x in trained.items()}


def test_a_head_with_a_rate_of_its_own(tmp_path, out):
    trained = save_with_own_groups(tmp_path / "run", lambda names: [(0.1, names[-1:]), (0.001, names[:-1])])
    moments = npar.open_checkpoint(tmp_path / "run", state="exp_avg")
    assert_same({name: np.asarray(x) for name, x in moments.items()}, trained)
    report = npar.convert(tmp_path / "run", out, optimizer=True)
    (warning,) = report.warnings
    assert "puts lm_head.weight in a group with another lr" in warning
    assert any("learning_rate=0.001" in note for note in report.notes)
    assert torch.load(out / "scheduler.pt")["base_lrs"] == [0.001, 0.001]


@pytest.mark.parametrize("layers", [2, 11])
def test_names_that_a_script_may_have_sorted(tmp_path, layers):
    def norms(names):
        return [(0.1, sorted(name for name in names if "norm" in name)), (0.1, [])]

    save_with_own_groups(tmp_path, norms, num_hidden_layers=layers)
    report = npar.inspect(tmp_path)
    assert (report.optimizer is None) == (layers > 10) == any("sorted names" in note for note in report.notes)
    torch.save(Namespace(learning_rate=0.1, weight_decay=0.01), tmp_path / "training_args.bin")
    edit(tmp_path / "optimizer.pt", lambda saved: saved["param_groups"][1].update(weight_decay=0.0))
    assert npar.inspect(tmp_path).optimizer  # the Trainer sorts nothing


@pytest.mark.parametrize("groups", ["the factors", "with the base", "A and B apart"])
def test_a_scripts_own_optimizer_over_an_adapter(tmp_path, out, groups):
    peft = pytest.importorskip("peft")
    stated = transformers.AutoConfig.for_model(**tiny_config("llama", num_hidden_layers=11))
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(stated), peft.LoraConfig(r=2))
    marks = {"the factors": ["lora_"], "with the base": [""], "A and B apart": ["lora_A", "lora_B"]}[groups]
    named = dict(model.named_parameters())
    optimizer = torch.optim.AdamW([{"params": [named[n] for n in named if mark in n]} for mark in marks])
    sum((x + 1).square().sum() * index for index, x in enumerate(named.values())).backward()
    optimizer.step()
    model.save_pretrained(run := tmp_path / "run")
    torch.save(optimizer.state_dict(), run / "optimizer.pt")

    report = npar.convert(run, out, config=stated, optimizer=True)
    assert any("order of sorted names" in warning for warning in report.warnings)
    moments = npar.open_checkpoint(out, state="exp_avg")
    wanted = {
        n.replace(".default", ""): optimizer.state[x]["exp_avg"].numpy()
        for n, x in named.items()
        if "lora_" in n
    }
    assert_same({name: np.asarray(x) for name, x in moments.items()}, wanted)
    assert npar.verify(run, out, stated, optimizer=True)
    assert "is_trainable=True" in report.notes[0]


def test_an_adapter_with_more_than_factors_is_refused_by_name(tmp_path):
    peft = pytest.importorskip("peft")
    stated = transformers.AutoConfig.for_model(**tiny_config("llama"))
    options = peft.LoraConfig(r=2, use_dora=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(stated), options)
    model.save_pretrained(tmp_path)
    torch.save(torch.optim.AdamW(model.parameters()).state_dict(), tmp_path / "optimizer.pt")
    with pytest.raises(npar.CheckpointError, match=r"lora_magnitude_vector.*save_shard"):
        npar.open_checkpoint(tmp_path, stated, state="exp_avg")


def test_another_batch_size_than_the_runs_is_warned_of_for_megatron(tmp_path):
    run = npar.inspect(source(TRAINER)).optimizer
    own = run.samples // run.iteration
    for batch in (None, own, own + 1):
        report = carried(TRAINER, tmp_path / str(batch), npar.Megatron(global_batch_size=batch))
        assert any("rate will jump" in warning for warning in report.warnings) == (batch == own + 1)
