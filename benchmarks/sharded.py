"""Merging what 8 ranks of ZeRO-3 and of FSDP saved, beside `cp -r` and each trainer's own merger.

Both hold float32, as those trainers keep their weights. `python -m benchmarks.sharded --small` is a quick trial.
"""

import os
import shutil
import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import neuronpar as npar
from benchmarks import models
from benchmarks.convert import OUT, SHARDS, against, side_by_side
from benchmarks.figures import Figure, table
from benchmarks.process import NEURONPAR, remove, run
from neuronpar.testing import run_on_ranks

RANKS = 8
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
SMALL = {**models.LLAMA_1B, "vocab_size": 16032, "hidden_size": 512, "intermediate_size": 2048}


def save_as_zero3(model: Path, folder: Path) -> None:
    """The files that both mergers read, one rank at a time. A real run would need 40 GB, and adds only moments."""
    import torch
    from safetensors import safe_open

    (tag := folder / "global_step1").mkdir(parents=True)
    with safe_open(model / "model.safetensors", "pt") as weights:
        shapes = OrderedDict(
            (name, torch.Size(weights.get_slice(name).get_shape())) for name in weights.offset_keys()
        )
        states = {
            "module": {name: torch.empty(0) for name in (*shapes, HEAD)},
            "buffer_names": [],
            "param_shapes": [shapes],
            "shared_params": {HEAD: EMBEDDING},
            "frozen_param_shapes": {},
            "dp_world_size": RANKS,
        }
        for rank in range(RANKS):
            masters = torch.cat([weights.get_tensor(name).view(RANKS, -1)[rank].float() for name in shapes])
            saved = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": [masters]}
            torch.save(
                {"optimizer_state_dict": saved}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            )
            torch.save(states, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    (folder / "latest").write_text(tag.name)


def _save_dcp(model: Path, folder: Path) -> None:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from safetensors import safe_open
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (RANKS,))
    with safe_open(model / "model.safetensors", "pt") as weights:
        own = {
            name: weights.get_tensor(name).chunk(RANKS)[dist.get_rank()].float()
            for name in weights.offset_keys()
        }
    state = {name: DTensor.from_local(x, mesh, [Shard(0)]) for name, x in own.items()}
    dcp.save({"model": {**state, HEAD: state[EMBEDDING]}}, checkpoint_id=folder / "pytorch_model_fsdp_0")


def save_as_dcp(model: Path, folder: Path) -> None:
    """By torch itself, with the tied head under both names as FSDP's state dict has it."""
    run_on_ranks(_save_dcp, RANKS, model, folder, timeout=900, preload=["torch.distributed.checkpoint"])


def merging(name: str, model: Path, peer: str, theirs: Sequence[object]) -> Iterator[Figure]:
    """SHARDS holds the model."""
    shutil.copy(model / "config.json", SHARDS)
    expected = models.SCRATCH / "float32"
    run([*NEURONPAR, "convert", model, expected, "--dtype", "fp32", "--no-fsync", "--overwrite"])
    assert npar.verify(SHARDS, expected)
    remove(expected)
    command = [*NEURONPAR, "consolidate", SHARDS, OUT, "--no-fsync"]
    ours, copy = side_by_side(command, ["cp", "-r", SHARDS, OUT], touched=7 << 30)
    yield against(name, ours, "`cp -r`", copy, 1.3)
    ours, merger = side_by_side(command, theirs, rounds=3)
    yield against(name, ours, peer, merger, 0.2)
    yield Figure(
        f"{name}, memory",
        ours.megabytes,
        "MB",
        peer,
        merger.megabytes,
        "at most 128 MB",
        ours.megabytes <= 128,
    )


def measure(small: bool = False) -> list[Figure]:
    deepspeed = find_spec("deepspeed")
    if not (deepspeed and deepspeed.origin and find_spec("accelerate")):
        raise SystemExit("this benchmark compares with deepspeed and accelerate; install them")
    os.environ["DS_ACCELERATOR"] = "cpu"
    model = models.cached("llama-small", SMALL) if small else models.llama_1b()
    remove(SHARDS)
    save_as_zero3(model, SHARDS)
    # DeepSpeed leaves a copy of its script beside the shards.
    script = shutil.copy(Path(deepspeed.origin).parent / "utils" / "zero_to_fp32.py", SHARDS)
    theirs = [sys.executable, script, SHARDS, OUT, "--safe_serialization"]
    figures = [*merging("Llama from ZeRO-3 on 8 ranks", model, "`zero_to_fp32.py`", theirs)]
    remove(SHARDS)
    save_as_dcp(model, SHARDS)
    theirs = [
        Path(sys.executable).with_name("accelerate"),
        "merge-weights",
        SHARDS / "pytorch_model_fsdp_0",
        OUT,
    ]
    figures += merging("Llama from DCP on 8 ranks", model, "`accelerate merge-weights`", theirs)
    remove(SHARDS)
    return figures


if __name__ == "__main__":
    models.SCRATCH.mkdir(parents=True, exist_ok=True)
    print(table(measure(small="--small" in sys.argv)))
