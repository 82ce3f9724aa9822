"""An optimizer in a trainer's memory, in one process."""

import os
import shutil
import warnings
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import storage
from tests.optimizer.helpers import BUCKETS, TRAINER, config, expected, source, state
from tests.support.folders import assert_same, load

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")]

from tests.support import gradients  # noqa: E402


def model_of(name, **options):
    stated = transformers.AutoConfig.from_pretrained(config(name))
    return transformers.AutoModelForCausalLM.from_config(stated, **{"dtype": torch.float32, **options})


def by_rank(named):
    groups = [[x for x in named.values() if (x.ndim > 1) is side] for side in (True, False)]
    return torch.optim.AdamW([{"params": group} for group in groups])


def live_state(named, optimizer):
    return {
        f"{name}:{kind}": x.detach().numpy()
        for name, weight in named.items()
        for kind, x in {**optimizer.state[weight], "master": weight}.items()
        if kind != "step"
    }


def test_a_meta_model_and_an_empty_optimizer_take_over_a_megatron_run():
    with torch.device("meta"):
        model = model_of(BUCKETS)
    optimizer = by_rank(dict(model.named_parameters()))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    npar.load_into(model, source(BUCKETS), optimizer=optimizer, extra={"scheduler": scheduler})
    assert_same(live_state(dict(model.named_parameters()), optimizer), expected(BUCKETS))
    assert [(g["weight_decay"], g["betas"]) for g in optimizer.param_groups] == [
        (0.1, (0.9, 0.95)),
        (0.0, (0.9, 0.95)),
    ]
    gradients.step(model, optimizer, 0)
    scheduler.step()
    assert {float(one["step"]) for one in optimizer.state.values()} == {4.0}
    assert scheduler.get_last_lr() == [0.01 / 5] * 2


@pytest.mark.parametrize("to", [None, "hf"])
@pytest.mark.parametrize(
    "layout",
    [
        npar.Neuron(tp=2, pp=2, format="nxd", parallelize_embeddings=False),
        npar.Megatron(tp=2, pp=2, global_batch_size=4),
    ],
)
def test_ranks_of_a_layout_load_and_save_their_shares(layout, to, out):
    for rank in (npar.Rank(tp, pp) for tp in (1, 0) for pp in (0, 1)):
        own = npar.load_shard(source(TRAINER), layout, rank, framework="torch")
        optimizer = by_rank(own)
        npar.load_into(own, source(TRAINER), layout, rank, optimizer=optimizer)
        saved = npar.save_shard(
            own, out, layout, rank, config(TRAINER), to=to, optimizer=optimizer, collective=False, save_id=3
        )
    assert saved.complete and npar.verify(source(TRAINER), out, optimizer=True)


@pytest.mark.parametrize("to", ["hf", "dcp", "deepspeed"])
def test_any_module_keeps_its_groups_and_each_parameters_step(to, out):
    def build():
        model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(4)), torch.nn.BatchNorm1d(3))
        model[1].requires_grad_(False)
        trained = (0, 2, 3, 4)
        return model, torch.optim.Adam(
            [{"params": model[i].parameters(), "lr": 0.1 / (i + 1)} for i in trained]
        )

    model, optimizer = build()
    for number, used in enumerate([(0, 2, 4), (0, 4)]):
        model.zero_grad()
        for x in (x for i in used for x in model[i].parameters()):
            x.grad = gradients.gradient("", x.shape, number)
        optimizer.step()
    with pytest.warns(npar.CheckpointWarning, match="fewer") if to == "deepspeed" else nullcontext():
        npar.save_shard(model, out, to=to, optimizer=optimizer, extra={"seen": [5, 7]})
    other, theirs = build()
    theirs.param_groups[1]["lr"], extra = 7.0, {"seen": None}
    npar.load_into(other, out, optimizer=theirs, extra=extra)
    assert (
        extra == {"seen": [5, 7]}
        and theirs.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    )
    torch.testing.assert_close(theirs.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_what_a_live_optimizer_cannot_take_is_said():
    model = model_of(BUCKETS, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.warns(npar.CheckpointWarning) as caught:
        npar.load_into(model, source(BUCKETS), optimizer=optimizer, extra={"epoch": 0})
    said = " ".join(str(one.message) for one in caught)
    assert all(
        words in said for words in ("another weight_decay", "narrowed to torch.bfloat16", "nothing for epoch")
    )


def test_wrong_optimizers_are_refused_before_anything_is_written(out):
    model, other = model_of(TRAINER), model_of(TRAINER)
    before = model.lm_head.weight.clone()
    with pytest.raises(TypeError, match="not this SGD"):
        npar.save_shard(model, out, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match=r"extra\['odd'\], a Fraction"):
        npar.save_shard(
            model, out, optimizer=torch.optim.AdamW(model.parameters()), extra={"odd": Fraction(1, 3)}
        )
    with pytest.raises(npar.LayoutError, match="not the model's"):
        npar.load_into(model, source(TRAINER), optimizer=torch.optim.AdamW(other.parameters()))
    with pytest.raises(npar.CheckpointError, match="has no optimizer"):
        npar.load_into(model, config(TRAINER), optimizer=torch.optim.AdamW(model.parameters()))
    assert torch.equal(model.lm_head.weight, before) and not out.exists()


def test_an_optimizer_that_has_not_stepped_is_saved_too(out):
    model = model_of(TRAINER)
    npar.save_shard(model, out, optimizer=torch.optim.AdamW(model.parameters()))
    optimizer = torch.optim.AdamW(model.parameters())
    gradients.step(model, optimizer, 0)
    npar.load_into(model, out, optimizer=optimizer)
    assert not optimizer.state and not state(out)


def test_the_latest_checkpoint_is_a_finished_one(tmp_path):
    run = tmp_path / "run"
    assert npar.latest_checkpoint(run) is None
    for step in (9, 10):
        shutil.copytree(source(TRAINER), run / f"checkpoint-{step}")
    (run / "logs").mkdir()
    assert npar.latest_checkpoint(run) == str(run / "checkpoint-10")

    layout = npar.Megatron(tp=2)
    own = npar.load_shard(source(TRAINER), layout, npar.Rank())
    npar.save_shard(
        own, run / "checkpoint-11", layout, npar.Rank(), config(TRAINER), collective=False, save_id=11
    )
    assert npar.latest_checkpoint(run) == str(run / "checkpoint-10")

    cut = run / "checkpoint-10/optimizer.pt"
    cut.write_bytes(cut.read_bytes()[:5000])
    with pytest.warns(npar.CheckpointWarning, match="passing over"):
        assert npar.latest_checkpoint(run) == str(run / "checkpoint-9")
    (run / "checkpoint-9/trainer_state.json").unlink()
    with pytest.warns(npar.CheckpointWarning, match="passing over"):
        assert npar.latest_checkpoint(run) is None
    assert npar.latest_checkpoint(source(TRAINER)) == str(source(TRAINER))
    assert npar.latest_checkpoint(source(BUCKETS)) == str(source(BUCKETS) / "iter_0000003")


def stepped(model, kind=torch.optim.AdamW, **settings):
    optimizer = kind(model.parameters(), **settings)
    gradients.step(model, optimizer, 0)
    return optimizer


@pytest.mark.parametrize("to", ["hf", "dcp"])
def test_a_relative_folder_may_be_the_checkpoint_itself(to, tmp_path, monkeypatch):
    model = model_of(TRAINER)
    optimizer = stepped(model, weight_decay=0.0)
    monkeypatch.chdir(tmp_path)
    npar.save_shard(model, "run", to=to, optimizer=optimizer, extra={"loss": [np.float64(0.5)]})
    assert npar.latest_checkpoint("run") == "run"
    npar.load_into(model, "run", optimizer=optimizer, extra=(extra := {"loss": None}))
    assert extra == {"loss": [0.5]}


@pytest.mark.parametrize("folder", ["", "step-1"])
def test_a_job_does_not_start_afresh_over_a_checkpoint_that_was_being_replaced(folder, out):
    model = model_of(TRAINER)
    options = {"to": "dcp", "optimizer": stepped(model), "overwrite": True, "threads": 1}
    npar.save_shard(model, out / folder, **options)
    if not (child := os.fork()):
        rename = storage.rename
        storage.rename = lambda old, new: os._exit(0) if "partial/new" in old else rename(old, new)
        npar.save_shard(model, out / folder, **options)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(npar.CheckpointError, match="neuronpar recover"):
        npar.latest_checkpoint(out)
    assert npar.recover(out / folder) and npar.latest_checkpoint(out) == str(out / folder)


@pytest.mark.parametrize(
    "to, part, size",
    [("dcp", "optimizer_0/*.distcp", 900), ("dcp", "**/extra.pt", 90), ("hf", "optimizer.pt", None)],
)
def test_a_copy_that_lacks_some_of_the_state_is_passed_over(to, part, size, out):
    model = model_of(TRAINER)
    optimizer = stepped(model, weight_decay=0.0)
    for step in (1, 2):
        npar.save_shard(model, out / f"step-{step}", to=to, optimizer=optimizer, extra={"step": step})
    file = max((out / "step-2").glob(part), key=os.path.getsize)
    os.truncate(file, size) if size else file.unlink()
    with pytest.warns(npar.CheckpointWarning, match="passing over"):
        assert npar.latest_checkpoint(out) == str(out / "step-1")


@pytest.mark.parametrize("to", ["hf", "dcp", "deepspeed"])
@pytest.mark.parametrize("model_type", ["gpt_neox", "phimoe"])
def test_tensors_that_transformers_renames_keep_their_state(model_type, to, out):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    stated = transformers.AutoConfig.for_model(model_type, vocab_size=32, num_hidden_layers=1, **sizes)
    model, other = (transformers.AutoModelForCausalLM.from_config(stated) for _ in range(2))
    optimizer, fresh = stepped(model), torch.optim.AdamW(other.parameters())
    npar.save_shard(model, out, to=to, optimizer=optimizer)
    npar.load_into(other, out, optimizer=fresh)
    assert_same(
        live_state(dict(other.named_parameters()), fresh),
        live_state(dict(model.named_parameters()), optimizer),
    )


def test_the_other_kind_of_weight_decay_is_said(out, tmp_path):
    model = model_of(TRAINER)
    npar.save_shard(
        model, out, to="dcp", optimizer=(adam := stepped(model, torch.optim.Adam, weight_decay=0.1))
    )
    npar.load_into(model, out, optimizer=adam)
    with pytest.warns(npar.CheckpointWarning, match="as Adam does"):
        npar.load_into(model, out, optimizer=torch.optim.AdamW(model.parameters()))
    assert "as Adam does" in " ".join(npar.convert(out, tmp_path / "ds", "deepspeed", optimizer=True).notes)


def test_radam_is_not_taken_for_adam(out):
    (model := model_of(TRAINER)).save_pretrained(out)
    torch.save(stepped(model, torch.optim.RAdam).state_dict(), out / "optimizer.pt")
    with pytest.raises(npar.CheckpointError, match="is RAdam"):
        npar.open_checkpoint(out, state="exp_avg")


def _in_turn(optimizer):
    own = torch.optim.lr_scheduler
    return own.SequentialLR(optimizer, [own.LinearLR(optimizer), own.CosineAnnealingLR(optimizer, 9)], [2])


@pytest.mark.parametrize(
    "schedule", [_in_turn, lambda one: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(one, 2, 2)]
)
def test_a_scheduler_that_was_not_saved_goes_on_from_the_runs_step(schedule, out):
    model = model_of(TRAINER)
    optimizer, fresh = (torch.optim.AdamW(model.parameters(), weight_decay=0.0) for _ in range(2))
    unbroken, extra = schedule(optimizer), {"scheduler": schedule(fresh), "step": 0}
    for number in range(3):
        gradients.step(model, optimizer, number)
        unbroken.step()
    npar.save_shard(model, out, optimizer=optimizer)
    npar.load_into(model, out, optimizer=fresh, extra=extra)
    for one, scheduler in ((optimizer, unbroken), (fresh, extra["scheduler"])):
        one.step()
        scheduler.step()
    assert extra["step"] == 3 and fresh.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]


def test_groups_with_their_own_rates_are_named_for_deepspeed(out):
    model = model_of(TRAINER)
    optimizer = by_rank(dict(model.named_parameters()))
    optimizer.param_groups[1]["lr"] = 0.5
    gradients.step(model, optimizer, 0)
    npar.save_shard(model, out, to="deepspeed", optimizer=optimizer)
    saved = torch.load(out / "global_step1/zero/optimizer_state.pt")
    assert [group["lr"] for group in saved["param_groups"]] == [0.001, 0.5]
    assert {*saved["param_group_param_names"][1]} == {n for n, x in model.named_parameters() if x.ndim == 1}


def step_and_save(model, optimizer, path):
    model(ids := torch.arange(12).reshape(2, 6), labels=ids).loss.backward()
    optimizer.step()
    npar.save_shard(model, path, optimizer=optimizer, fsync=False)


@pytest.fixture(params=["outside the groups", "in a group"])
def with_frozen_embedding(request, tmp_path):
    """The weights of a run in float32, which is saved as `run`."""
    model = model_of(TRAINER)
    model.get_input_embeddings().weight.requires_grad_(False)
    named = {n: x for n, x in model.named_parameters() if x.requires_grad or request.param == "in a group"}
    step_and_save(model, by_rank(named), tmp_path / "run")
    return {name: x.detach().numpy() for name, x in model.named_parameters()}


def narrowing(src, dst, layout, dtype=None):
    """Converts, and returns the warnings about precision."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = npar.convert(src, dst, layout, dtype, optimizer=True, fsync=False)
    return [warning for warning in report.warnings if "narrowed" in warning]


def test_a_frozen_weight_comes_back_whole_from_megatron_in_bfloat16(with_frozen_embedding, tmp_path, out):
    assert not narrowing(tmp_path / "run", tmp_path / "megatron", npar.Megatron(), "bf16")
    assert not narrowing(tmp_path / "megatron", out, "hf")
    assert_same(state(out), state(tmp_path / "run"))
    assert_same(load(out), with_frozen_embedding)
    model = model_of(TRAINER)
    model.get_input_embeddings().weight.requires_grad_(False).zero_()
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    npar.load_into(model, tmp_path / "megatron", optimizer=by_rank(trained))
    assert_same({name: x.detach().numpy() for name, x in model.named_parameters()}, with_frozen_embedding)


def test_neuron_says_that_it_narrows_a_frozen_weight(with_frozen_embedding, tmp_path, out):
    (warning,) = narrowing(tmp_path / "run", out, npar.Neuron(), "bf16")
    assert warning.endswith("these are narrowed: model.embed_tokens.weight")
    assert not narrowing(tmp_path / "run", tmp_path / "wide", npar.Neuron())
    narrowing(tmp_path / "run", tmp_path / "megatron", npar.Megatron(), "bf16")
    assert narrowing(tmp_path / "megatron", tmp_path / "second", npar.Neuron()) == [warning]
    assert npar.verify(out, tmp_path / "second", optimizer=True)


def test_a_replica_whose_rows_of_a_fused_weight_are_all_frozen(tmp_path, out):
    model = model_of(TRAINER)
    model.model.layers[1].mlp.up_proj.weight.requires_grad_(False)
    optimizer = by_rank({name: x for name, x in model.named_parameters() if x.requires_grad})
    step_and_save(model, optimizer, tmp_path / "run")
    with pytest.warns(npar.CheckpointWarning) as said:
        npar.convert(tmp_path / "run", out, npar.Neuron(dp=2), optimizer=True, fsync=False)
    assert any(str(one.message).endswith("trained: model.layers.1.mlp.up_proj.weight") for one in said)
    assert_same(state(out), state(tmp_path / "run"))


def test_a_frozen_weight_that_is_fused_with_a_trained_one_keeps_its_master(tmp_path, out):
    model = model_of(TRAINER)
    model.model.layers[1].mlp.up_proj.weight.requires_grad_(False)
    step_and_save(
        model, by_rank({n: x for n, x in model.named_parameters() if x.requires_grad}), tmp_path / "run"
    )
    assert not narrowing(tmp_path / "run", tmp_path / "megatron", npar.Megatron(), "bf16")
    for start, dtype in (("run", "bf16"), ("megatron", None)):
        assert not narrowing(tmp_path / start, out / start, npar.Neuron(dp=2), dtype)
        assert not narrowing(out / start, out / f"{start}-back", "hf")
        assert_same(load(out / f"{start}-back"), load(tmp_path / "run"))


def save_classifier(path, steps):
    """`steps` has, for each step, whether the body is trained too."""
    stated = transformers.AutoConfig.from_pretrained(config(TRAINER), pad_token_id=0)
    model = transformers.AutoModelForSequenceClassification.from_config(stated, dtype=torch.float32)
    optimizer = torch.optim.AdamW((model if any(steps) else model.score).parameters())
    for with_body in steps:
        model.model.requires_grad_(with_body)
        model(torch.arange(1, 7)[None], labels=torch.tensor([1])).loss.backward()
        optimizer.step()
    npar.save_shard(model, path, to="dcp", optimizer=optimizer, fsync=False)


@pytest.mark.parametrize("steps", [[True], [False], [False, True]], ids=str)
@pytest.mark.parametrize("layout", [npar.Megatron(), npar.Neuron(dp=2)], ids=str)
def test_a_head_that_the_layout_has_no_place_for_keeps_its_state(tmp_path, out, layout, steps):
    save_classifier(tmp_path / "run", steps)
    narrowed = narrowing(tmp_path / "run", tmp_path / "narrow", layout, "bf16")
    assert bool(narrowed) == (layout.name == "neuron" and steps == [False])
    assert not narrowing(tmp_path / "narrow", out, "hf")
    assert_same(state(out), state(tmp_path / "run"))
    assert npar.open_checkpoint(out, state="exp_avg").step == len(steps)
    before, after = npar.open_checkpoint(tmp_path / "run"), load(out)
    for name in ["score.weight"] if narrowed else before:
        assert np.array_equal(after[name], before[name])


def test_the_loss_of_a_heads_state_is_not_silent(tmp_path, out):
    save_classifier(tmp_path / "run", [True])
    narrowing(tmp_path / "run", out, npar.Megatron())
    second = shutil.copytree(out, tmp_path / "second")
    (out / "neuronpar_run/extras.safetensors").unlink()
    with pytest.warns(npar.CheckpointWarning, match="is missing"):
        assert npar.inspect(out, check=True).faults
    with pytest.raises(npar.CheckpointError, match=r"extras\.safetensors"):
        state(out)
    (second / "neuronpar_run/run.json").unlink()
    with pytest.warns(npar.CheckpointWarning, match=r"state of score\.weight is left out"):
        state(second)


def test_a_value_head_comes_last_in_the_trainers_groups(out):
    def built():
        model = model_of(TRAINER)
        model.v_head = torch.nn.Linear(model.config.hidden_size, 1)
        return model, by_rank(dict(model.named_parameters()))

    model, optimizer = built()
    sum(x.square().sum() for x in model.parameters()).backward()
    optimizer.step()
    npar.save_shard(model, out, optimizer=optimizer, fsync=False)
    fresh, resumed = built()
    resumed.load_state_dict(torch.load(out / "optimizer.pt"))
    for ours, theirs in zip(model.parameters(), fresh.parameters(), strict=True):
        assert torch.equal(optimizer.state[ours]["exp_avg"], resumed.state[theirs]["exp_avg"])


def test_verify_does_not_count_the_step_among_the_tensors(tmp_path):
    model = model_of(TRAINER)
    optimizer = by_rank(dict(model.named_parameters()))
    for name in ("first", "second"):
        step_and_save(model, optimizer, tmp_path / name)
    found = npar.verify(tmp_path / "first", tmp_path / "second", optimizer=True)
    assert str(found).startswith(f"different: the step and {len(found.distances)} of {found.tensor_count} ")
