"""The Trainer, FSDP2, DeepSpeed and torch-xla's ZeRO go on from what we write, and arrive where they would have."""

import os
import shutil
import sys
import types
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

import neuronpar as npar
from tests.optimizer.helpers import BUCKETS, carried, expected
from tests.support.folders import assert_same, load, snapshot

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
pytest.importorskip("peft")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")]

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402

from tests.support import gradients  # noqa: E402
from tests.support import sharded_runs as runs  # noqa: E402

SIZES = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 14}
TIED = runs.random_config("qwen2", 1, tie_word_embeddings=True, vocab_size=46, **SIZES)
EXPERTS = runs.random_config("qwen3_moe", 2, moe_intermediate_size=6, vocab_size=46, **SIZES)


class SameGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **others):
        gradients.step(model, mock.Mock(), state.global_step)


def trainer(model, folder, fsdp=False):
    from accelerate import DistributedType, PartialState

    sharded = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}} if fsdp else {}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, max_steps=5, save_steps=3, per_device_train_batch_size=2, disable_tqdm=True,
        report_to=[], learning_rate=0.01, warmup_steps=1, weight_decay=0.1, optim="adamw_torch", **sharded,
    )  # fmt: skip
    if fsdp:  # which accelerate offers only where it believes that there are GPUs
        PartialState().distributed_type = DistributedType.MULTI_GPU
    data = [{"input_ids": runs.IDS[0] + i, "labels": runs.IDS[0] + i} for i in range(30)]
    return transformers.Trainer(
        model, arguments, train_dataset=data, callbacks=[SameGradients()] if fsdp else []
    )


@pytest.mark.parametrize("config", [TIED, EXPERTS], ids=["tied", "experts"])
def test_the_trainer_goes_on_after_megatron_neuron_and_dcp(config, tmp_path):
    unbroken = trainer(runs.build(config), tmp_path / "run")
    unbroken.train()
    stopped = here = tmp_path / "run/checkpoint-3"
    layouts = (npar.Megatron(tp=2, pp=2), npar.Neuron(tp=2, pp=2, dp=3), npar.DCP(), npar.HuggingFace())
    for layout in layouts:
        npar.convert(here, here := tmp_path / layout.name, layout, optimizer=True, fsync=False)
    assert npar.inspect(tmp_path / "megatron").optimizer.samples == 6
    for name in ("trainer_state.json", "scheduler.pt", "training_args.bin", "rng_state.pth"):
        assert snapshot(here)[name] == snapshot(stopped)[name]
    resumed = trainer(runs.build(config, seed=1), tmp_path / "second run")
    resumed.train(resume_from_checkpoint=str(here))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_the_trainer_takes_over_a_megatron_run(tmp_path, out):
    report, wanted, seen = carried(BUCKETS, out), expected(BUCKETS), {}

    class Look(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **others):
            if not seen:
                for name, x in model.named_parameters():
                    own = {**optimizer.state[x], "master": x.data}
                    assert own.pop("step") == state.global_step == 3
                    seen.update((f"{name}:{kind}", one.numpy().copy()) for kind, one in own.items())

    resumed = trainer(transformers.AutoModelForCausalLM.from_pretrained(out), tmp_path / "run")
    resumed.add_callback(Look())
    assert resumed.train(resume_from_checkpoint=str(out)).global_step == 5
    assert_same(seen, wanted)
    assert "lr_scheduler_type='cosine_with_min_lr', lr_scheduler_kwargs={'min_lr': 0.001}" in " ".join(
        report.notes
    )


def _under_fsdp(root, name, resume):
    run = trainer(runs.build(EXPERTS, seed=bool(resume)), root / name, fsdp=True)
    run.train(resume_from_checkpoint=resume)
    runs.save_whole(runs.gathered(run.model), runs.build(EXPERTS), root / name / "hf")


def test_the_trainer_under_fsdp_goes_from_2_ranks_to_3(tmp_path):
    runs.on_exact_ranks(_under_fsdp, 2, tmp_path, "first", None)
    stopped, config = tmp_path / "first/checkpoint-3", tmp_path / "first/hf"
    npar.convert(stopped, tmp_path / "megatron", npar.Megatron(ep=2), config=config, optimizer=True)
    npar.convert(tmp_path / "megatron", tmp_path / "ours", npar.DCP(), optimizer=True)
    runs.on_exact_ranks(_under_fsdp, 3, tmp_path, "second", str(tmp_path / "ours"))
    assert_same(load(tmp_path / "second/hf"), load(config))


def _sharded(config, seed):
    model = runs.shard(runs.build(config, seed), init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 + seed)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def _steps(model, optimizer, scheduler, numbers):
    for number in numbers:
        gradients.step(model, optimizer, number)
        scheduler.step()


def _save_on_2(config, root):
    model, optimizer, scheduler = run = _sharded(config, 0)
    _steps(*run, range(2))
    options = {"optimizer": optimizer, "extra": {"scheduler": scheduler, "step": 2}}
    assert npar.save_shard(model, root / "dcp", to=npar.DCP(), **options).bytes
    assert (root / f"dcp/optimizer_0/__{dist.get_rank()}_2.distcp").exists()
    npar.save_shard(model, root / "megatron", to=npar.Megatron(tp=2), **options)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=root / "torch's")
    saving = npar.save_shard(model, root / "hf", async_save=True, **options)
    _steps(*run, range(2, 4))
    saving.result()
    runs.save_whole(runs.gathered(model), runs.build(config), root / "unbroken")


def _resume_on_3(config, root):
    warnings.simplefilter("error", npar.CheckpointWarning)
    for name in ("hf", "dcp", "megatron", "torch's"):
        model, optimizer, scheduler = run = _sharded(config, 1)
        extra = {"scheduler": scheduler} | ({} if name == "torch's" else {"step": 0})
        npar.load_into(model, root / name, optimizer=optimizer, extra=extra)
        _steps(*run, range(extra.get("step", 2), 4))
        runs.assert_holds(runs.gathered(model), root / "unbroken")

    model, optimizer, scheduler = run = _sharded(config, 1)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=root / "dcp")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    _steps(*run, range(2, 4))
    runs.assert_holds(runs.gathered(model), root / "unbroken")


@pytest.mark.parametrize("config", [TIED, EXPERTS], ids=["tied", "experts"])
def test_fsdp2_goes_from_2_ranks_to_3(config, tmp_path):
    runs.on_exact_ranks(_save_on_2, 2, config, tmp_path)
    runs.on_exact_ranks(_resume_on_3, 3, config, tmp_path)


def _engine_steps(engine, numbers):
    for number in numbers:
        hooks = [
            x.register_hook(
                lambda own, name=name, number=number: gradients.gradient(name, own.shape, number).to(own)
            )
            for name, x in engine.module.named_parameters()
        ]
        runs.train(engine)
        for hook in hooks:
            hook.remove()


CLIENT = {"epoch": 1, "sampler": {"position": 18, "order": [2, 0, 1]}}


def _under_zero_3(config, root):
    engine = runs.engine(runs.build(config), 3, groups=2, bf16=True, sub_group_size=300)
    _engine_steps(engine, range(2))
    engine.save_checkpoint(root / "zero", client_state={**CLIENT, "seen": torch.ones(2)})
    _engine_steps(engine, range(2, 6))
    runs.save_whole(runs.masters(engine), runs.build(config), root / "unbroken")


def _two_steps_of_fsdp(config, root):
    model, optimizer, _ = _sharded(config, 1)
    npar.load_into(model, root / "dcp", optimizer=optimizer)
    for number in range(2, 4):
        gradients.step(model, optimizer, number)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=root / "fsdp")


def _back_under_zero(config, root):
    constant = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 1.0)
    for stage, written in ((3, 3), (3, 2), (2, 2), (1, 3)):
        engine = runs.engine(
            runs.build(config, seed=1), stage, groups=3, bf16=True, universal=True, schedule=constant
        )
        engine.load_checkpoint(root / f"universal {written}")
        assert engine.global_steps == engine.lr_scheduler.last_epoch == 4
        _engine_steps(engine, range(4, 6))
        runs.assert_holds(runs.masters(engine), root / "unbroken")
        engine.destroy()
    engine = runs.engine(runs.build(config, seed=1), 2, groups=2, bf16=True, universal=True)
    assert CLIENT.items() <= engine.load_checkpoint(root / "direct")[1].items()
    engine.destroy()


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
@pytest.mark.parametrize("config", [TIED, EXPERTS], ids=["tied", "experts"])
def test_zero_3_goes_to_fsdp_and_back(config, tmp_path):
    runs.on_exact_ranks(_under_zero_3, 2, config, tmp_path)
    stated = {"config": tmp_path / "unbroken", "optimizer": True}
    npar.convert(tmp_path / "zero", tmp_path / "dcp", npar.DCP(), **stated)
    with pytest.warns(npar.CheckpointWarning, match="client_state .*: seen"):
        report = npar.convert(tmp_path / "zero", tmp_path / "direct", npar.DeepSpeed(), **stated)
    model, extra = runs.build(config), {"epoch": 0, "step": 0}
    npar.load_into(model, tmp_path / "direct", optimizer=torch.optim.AdamW(model.parameters()), extra=extra)
    assert extra == {"epoch": 1, "step": 2}
    assert [name for name in report.left_out if "client" in name] == ["client_state.seen"]
    runs.on_exact_ranks(_two_steps_of_fsdp, 3, config, tmp_path)
    for stage in (2, 3):
        npar.convert(
            tmp_path / "fsdp",
            tmp_path / f"universal {stage}",
            npar.DeepSpeed(zero_stage=stage, groups=3),
            **stated,
        )
    runs.on_exact_ranks(_back_under_zero, 4, config, tmp_path)


def _xla_zero(folder):
    """torch-xla's class, without its check for an XLA device and with its collectives over gloo."""

    def gather(tensor, **others):
        every = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(every, tensor)
        return torch.cat(every)

    xla = mock.Mock()
    xla.runtime.global_device_count, xla.runtime.global_ordinal = dist.get_world_size, dist.get_rank
    xla.core.xla_model.all_gather = gather
    xla.core.xla_model.reduce_scatter = lambda _, x, shard_count, **others: x.chunk(shard_count)[
        dist.get_rank()
    ]
    names = {"": xla, ".core": xla.core, ".core.xla_model": xla.core.xla_model, ".runtime": xla.runtime}
    source = (folder / "distributed/zero_redundancy_optimizer.py").read_text()
    module = types.ModuleType("zero")
    with mock.patch.dict(sys.modules, {f"torch_xla{name}": one for name, one in names.items()}):
        exec(source.replace("assert self.device.type == 'xla'", "pass"), vars(module))
    return module.ZeroRedundancyOptimizer


def _under_xla(xla, root, src, dst, layout, numbers):
    """Each process is a replica, and does every tensor-parallel rank's work in turn."""
    zero = _xla_zero(xla)
    for tp in range(layout.tp):
        rank, name = npar.Rank(tp), f"dp_rank_{dist.get_rank():02}_tp_rank_{tp:02}_pp_rank_00.pt"
        own = npar.load_shard(root / "hf", layout, rank, framework="torch")
        own = {key: torch.nn.Parameter(x) for key, x in own.items()}
        groups = [[x for key, x in own.items() if ("norm" in key) is side] for side in (False, True)]
        optimizer = zero(
            [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "weight_decay": 0.0}],
            torch.optim.AdamW, grad_clipping=False, save_master_weights=True, lr=0.01, betas=(0.9, 0.95), eps=1e-8,
        )  # fmt: skip
        if src:
            optimizer.load_state_dict(torch.load(root / src / "optim" / name))
        for number in numbers:
            for key, x in npar.load_shard(
                root / str(number), layout, rank, dtype="bf16", framework="torch"
            ).items():
                own[key].grad = x
            optimizer.step()
        for part, saved in (("optim", optimizer.state_dict()), ("model", own)):
            (root / dst / part).mkdir(parents=True, exist_ok=True)
            if part == "optim" or dist.get_rank() == 0:
                torch.save(saved, root / dst / part / name)


def test_torch_xlas_zero_goes_on_at_another_tp_and_dp(tiny_checkpoint, tmp_path):
    if not (xla := os.environ.get("NEURONPAR_TORCH_XLA")):
        pytest.skip("needs NEURONPAR_TORCH_XLA, the folder of torch-xla's package")
    hf = Path(shutil.copytree(tiny_checkpoint(vocab_size=100), tmp_path / "hf"))
    for number in range(3):
        gradients.save_gradients(hf, tmp_path / str(number), number)
    first, second = npar.Neuron(tp=2), npar.Neuron(tp=4, dp=3, xser=False, format="nxd", fuse_qkv=True)
    runs.on_exact_ranks(_under_xla, 2, Path(xla), tmp_path, None, "stopped", first, range(2))
    runs.on_exact_ranks(_under_xla, 2, Path(xla), tmp_path, None, "unbroken", first, range(3))
    npar.convert(tmp_path / "stopped", tmp_path / "ours", second, config=hf, optimizer=True)
    runs.on_exact_ranks(_under_xla, 3, Path(xla), tmp_path, "ours", "resumed", second, range(2, 3))
    assert npar.verify(tmp_path / "resumed", tmp_path / "unbroken", hf, optimizer=True)
    assert not npar.verify(tmp_path / "resumed", tmp_path / "stopped", hf, optimizer=True)
