"""Checkpoints with an optimizer: converting one, planning for DeepSeek-V3's, and saving and loading under FSDP2."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import neuronpar as npar
from benchmarks import models
from benchmarks.convert import OUT, SHARDS, against, side_by_side
from benchmarks.figures import Figure, table
from benchmarks.process import NEURONPAR, remove, run
from benchmarks.scale import DEEPSEEK_V3, with_holes, write_sparsely
from neuronpar.checkpoint.blueprint import draw
from neuronpar.checkpoint.open import open_model
from neuronpar.checkpoint.write import Target, write
from neuronpar.dtypes import FLOAT32
from neuronpar.formats import distcp
from neuronpar.layouts.contents import Contents, renamed
from neuronpar.layouts.disk import Output
from neuronpar.layouts.megatron import write as megatron
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.optimizer import order
from neuronpar.layouts.optimizer.adam import in_float32
from neuronpar.layouts.training import Group, Training
from neuronpar.models.companions import STATES
from neuronpar.plan import Entry, Tensor
from neuronpar.plan.compose import concat, flatten, part
from neuronpar.ranks.team import Team
from neuronpar.testing import run_on_ranks

LLAMA = {**models.LLAMA_1B, "num_hidden_layers": 6}  # 628 million parameters
SMALL = {
    **models.LLAMA_1B,
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "head_dim": 32,
}
ROUNDS = 5
REPLICAS = 4


def trained(folder: Path) -> Contents:
    """A model whose every state is a float32 copy of its weights."""
    weights = open_model(folder)
    names = [name for name in weights.model.params if "correction" not in name]
    own = {one.pieces[0].name: one for one in weights.held}
    held = [one for state in STATES.values() for n in names for one in renamed([own[n]], n + state.suffix)]
    settings = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
    return replace(
        weights,
        model=weights.model.having(states=dict.fromkeys(STATES, dict.fromkeys(names))),
        held=[*weights.held, *held],
        types={one.pieces[0].name: FLOAT32 for one in held},
        training=Training(form="", groups=[Group(settings, names)], step=9, iteration=9, samples=900),
    )


class InBuckets(npar.Megatron):
    """Megatron's default form, which neuronpar only reads. Each of the replicas has a stretch of a rank's buffer."""

    def training_output(self, contents: Contents) -> Output:
        output, cutter = super().training_output(contents), MegatronCutter(self, contents.model)
        files = megatron._chunks(cutter, contents.entries, None)
        groups = {"param_groups": [{**contents.training.groups[0].settings, "step": 9}]}  # type: ignore[union-attr]
        objects = {}
        for tp in range(self.tp):
            prefix = f"optimizer.distributed.dp_group_idx_{tp}."
            objects[prefix + "optimizer/shard_0_1"] = [groups]
            own = order.parameters(cutter, npar.Rank(tp), 0, range(contents.model.layers))[::-1]
            total = concat("", list(map(flatten, own))).shape[0]
            for replica, start, piece in _stretches(own, total // REPLICAS):
                entry = Entry("", FLOAT32, piece.shape, piece.pieces)
                for kind in STATES:
                    key = f"{prefix}gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0.{kind}"
                    chunk = distcp.Chunk(
                        key.replace("master", "param"), (total,), (start,), in_float32(contents, kind, entry)
                    )
                    files.setdefault(f"__{replica * self.tp + tp}_9.distcp", []).append(chunk)
        others = {name: frame for name, frame in output.files.items() if not name.endswith(".distcp")}
        output.files = others | {
            f"iter_0000009/{name}": one for name, one in distcp.frames(files, objects).items()
        }
        return output


def _stretches(parameters: list[Tensor], share: int) -> Iterator[tuple[int, int, Tensor]]:
    start = 0
    for flat in map(flatten, parameters):
        stop = start + flat.shape[0]
        for replica in range(start // share, -(-stop // share)):
            low, high = max(start, replica * share), min(stop, (replica + 1) * share)
            yield replica, low, part(flat, (low - start,), (high - low,))
        start = stop


def converting() -> Iterator[Figure]:
    contents = trained(models.cached("llama-6-layers", LLAMA))
    for form, layout, to in (
        ("Megatron's buckets", InBuckets(tp=8), "megatron"),
        ("Megatron's reshardable form", npar.Megatron(tp=8), "megatron"),
        ("Neuron's ZeRO-1", npar.Neuron(tp=8, dp=REPLICAS), "neuron"),
    ):
        remove(SHARDS)
        write(contents, Target(path=str(SHARDS), layout=layout, fsync=False), Team())
        remove(SHARDS / "neuronpar_run")
        size = sum(path.stat().st_size for path in SHARDS.rglob("*") if path.is_file())
        command = [*NEURONPAR, "convert", SHARDS, OUT, "--to", to, "--tp", "2", "--optimizer", "--no-fsync"]
        run(command)
        run([*NEURONPAR, "verify", SHARDS, OUT, "--optimizer"])
        ours, copy = side_by_side(command, ["cp", "-r", SHARDS, OUT], rounds=3, touched=10 << 30)
        name = f"{form}, {size / 1e9:.1f} GB, TP 8 to TP 2"
        yield against(name, ours, "`cp -r`", copy, 1.2)
        yield Figure(
            f"{name}, memory", ours.megabytes, "MB", target="at most 128 MB", met=ours.megabytes <= 128
        )
    remove(SHARDS)


def trained_with_holes(folder: Path, layout: npar.Megatron) -> None:
    with_holes(OUT, DEEPSEEK_V3)
    write_sparsely(folder, draw(trained(OUT), layout).files)
    remove(OUT, folder / "neuronpar_run")


def planning() -> Iterator[Figure]:
    remove(SHARDS)
    trained_with_holes(SHARDS, npar.Megatron(tp=2, ep=32, etp=1))
    command = [
        *NEURONPAR,
        "convert",
        SHARDS,
        OUT,
        "--dry-run",
        *["--to", "megatron", "--tp", "4", "--ep", "8", "--etp", "1"],
    ]
    ours, weights = side_by_side([*command, "--optimizer"], command, rounds=1)
    yield against("Dry run for DeepSeek-V3, EP 32 to EP 8", ours, "its weights", weights, 2)
    yield Figure("Dry run for DeepSeek-V3, memory", ours.megabytes, "MB", "its weights", weights.megabytes)
    remove(SHARDS)


def _under_fsdp(root: Path) -> dict[str, float]:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL), dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def load(folder: Path) -> None:
        dcp.load(own := state(), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=own["model"], optim_state_dict=own["optimizer"])

    def ours(folder: Path) -> None:
        npar.load_into(model, folder, optimizer=optimizer)

    ways: dict[str, tuple[Callable[[Path], object], Callable[[Path], object]]] = {
        "torch": (lambda folder: dcp.save(state(), checkpoint_id=folder), load),
        "dcp": (lambda folder: npar.save_shard(model, folder, to="dcp", optimizer=optimizer), ours),
        "hf": (lambda folder: npar.save_shard(model, folder, optimizer=optimizer), ours),
    }
    times: dict[str, list[float]] = {}
    for _ in range(1 + ROUNDS):
        for way, calls in ways.items():
            for what, call in zip(("save", "load"), calls, strict=True):
                dist.barrier()
                started = time.perf_counter()
                call(root)
                dist.barrier()
                times.setdefault(f"{what} {way}", []).append(time.perf_counter() - started)
            if dist.get_rank() == 0:
                remove(root)
    return {name: median(taken[1:]) for name, taken in times.items()}


def in_a_trainer() -> Iterator[Figure]:
    remove(OUT)
    times = run_on_ranks(_under_fsdp, 2, OUT, timeout=900)[0]
    for call, what in (("save_shard", "save"), ("load_into", "load")):
        for way in ("dcp", "hf"):
            ours, theirs = times[f"{what} {way}"], times[f"{what} torch"]
            yield Figure(
                f"`{call}`, as {way}", ours, "s", f"`dcp.{what}`", theirs, "no slower", ours <= theirs
            )


def measure() -> list[Figure]:
    return [*converting(), *planning(), *in_a_trainer()]


if __name__ == "__main__":
    models.SCRATCH.mkdir(parents=True, exist_ok=True)
    print(table(globals()[sys.argv[1]]() if sys.argv[1:] else measure()))
