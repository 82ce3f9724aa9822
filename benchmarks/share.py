"""What one rank of 512 spends before its first read, on sparse files with the names and shapes of real models."""

import importlib
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import neuronpar as npar
from benchmarks import models
from benchmarks.figures import Figure, table
from benchmarks.optimizer import trained_with_holes
from benchmarks.process import alone, remove
from benchmarks.scale import LLAMA_405B, with_holes
from neuronpar.models import Model

SECONDS = 1.5
FOLDER = models.SCRATCH / "sparse"
NEURON = npar.Neuron(tp=64, pp=7), npar.Rank(tp=5, pp=3)
MEGATRON = (
    npar.Megatron(tp=2, pp=8, ep=32, etp=2, first_stage_layers=7, last_stage_layers=6),
    npar.Rank(tp=1, pp=3, ep=9),
)


class FirstRead(Exception):
    pass


def loading(folder: Path, layout: Any, rank: npar.Rank, framework: str) -> Callable[[], object]:
    importlib.import_module(framework)  # as a trainer has
    return lambda: npar.load_shard(folder, layout, rank, framework=framework)


def resuming(folder: Path, layout: Any, rank: npar.Rank) -> Callable[[], object]:
    import torch

    tensors = layout.tensors(Model.from_config(folder), rank)
    own = {tensor.name: torch.empty(tensor.shape, dtype=torch.bfloat16) for tensor in tensors}
    optimizer = torch.optim.AdamW(own.values())
    return lambda: npar.load_into(own, folder, layout, rank, optimizer=optimizer)


def until_first_read(
    prepare: Callable[..., Callable[[], object]], folder: Path, *arguments: Any
) -> tuple[float, int]:
    """CPU seconds, with the import of the call, and how many files were opened."""
    call, opened = prepare(folder, *arguments), set()
    sys.addaudithook(lambda event, args: opened.add(args[0]) if event == "open" else None)
    started = time.process_time()
    with mock.patch("neuronpar.plan.source.Transfer.run", side_effect=FirstRead):
        try:
            call()
        except FirstRead:
            return time.process_time() - started, sum(str(path).startswith(str(folder)) for path in opened)
    raise AssertionError("nothing was read")


def timed(name: str, *arguments: Any) -> tuple[Figure, int]:
    runs = [alone(until_first_read, *arguments) for _ in range(5)]
    seconds = median(run[0] for run in runs)
    return Figure(name, seconds, "s", target=f"at most {SECONDS} s", met=seconds <= SECONDS), runs[0][1]


def measure() -> list[Figure]:
    figures = []
    for name, config, stored, position in (
        ("Llama-3.1-405B from xser, TP 64, PP 7", LLAMA_405B, NEURON[0], NEURON),
        ("DeepSeek-V3 from torch_dist", models.DEEPSEEK_V3, MEGATRON[0], MEGATRON),
        (
            "DeepSeek-V3 from Megatron's `torch`",
            models.DEEPSEEK_V3,
            replace(MEGATRON[0], format="torch"),
            MEGATRON,
        ),
        ("DeepSeek-V3 from Hugging Face files", models.DEEPSEEK_V3, npar.HuggingFace(), MEGATRON),
    ):
        files = alone(with_holes, FOLDER, config, stored)
        for framework in ("torch", "numpy"):
            figure, opened = timed(f"{name}, for {framework}", loading, FOLDER, *position, framework)
            figures.append(figure)
        figures.append(Figure(f"{name}, opened", opened, "files", "all", files))
    remove(FOLDER)
    alone(trained_with_holes, FOLDER, MEGATRON[0])
    name = "DeepSeek-V3 from torch_dist, with its optimizer"
    figure, opened = timed(name, resuming, FOLDER, *MEGATRON)
    figures += [
        figure,
        Figure(f"{name}, opened", opened, "files", "all", sum(map(Path.is_file, FOLDER.rglob("*")))),
    ]
    remove(FOLDER)
    return figures


if __name__ == "__main__":
    print(table(measure()))
