"""What one rank of 512 spends before its first read, on sparse files with the names and shapes of real models."""

import importlib
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import neuronpar as npar
from benchmarks import models
from benchmarks.figures import Figure, table
from benchmarks.process import alone, remove
from benchmarks.scale import LLAMA_405B, with_holes

SECONDS = 1.5
FOLDER = models.SCRATCH / "sparse"
NEURON = npar.Neuron(tp=64, pp=7), npar.Rank(tp=5, pp=3)
MEGATRON = (
    npar.Megatron(tp=2, pp=8, ep=32, etp=2, first_stage_layers=7, last_stage_layers=6),
    npar.Rank(tp=1, pp=3, ep=9),
)


class FirstRead(Exception):
    pass


def until_first_read(folder: Path, layout: Any, rank: npar.Rank, framework: str) -> tuple[float, int]:
    """CPU seconds, with the import of the call, and how many files were opened."""
    importlib.import_module(framework)  # as a trainer has
    opened = set()
    sys.addaudithook(lambda event, args: opened.add(args[0]) if event == "open" else None)
    started = time.process_time()
    with mock.patch("neuronpar.plan.source.Transfer.run", side_effect=FirstRead):
        try:
            npar.load_shard(folder, layout, rank, framework=framework)
        except FirstRead:
            return time.process_time() - started, sum(str(path).startswith(str(folder)) for path in opened)
    raise AssertionError("nothing was read")


def measure() -> list[Figure]:
    figures = []
    for name, config, stored, position in (
        ("Llama-3.1-405B from xser, TP 64, PP 7", LLAMA_405B, NEURON[0], NEURON),
        ("DeepSeek-V3 from torch_dist", models.DEEPSEEK_V3, MEGATRON[0], MEGATRON),
        ("DeepSeek-V3 from Hugging Face files", models.DEEPSEEK_V3, npar.HuggingFace(), MEGATRON),
    ):
        files = alone(with_holes, FOLDER, config, stored)
        for framework in ("torch", "numpy"):
            runs = [alone(until_first_read, FOLDER, *position, framework) for _ in range(5)]
            seconds, target = median(run[0] for run in runs), f"at most {SECONDS} s"
            figures.append(
                Figure(f"{name}, for {framework}", seconds, "s", target=target, met=seconds <= SECONDS)
            )
        figures.append(Figure(f"{name}, opened", runs[0][1], "files", "all", files))
    remove(FOLDER)
    return figures


if __name__ == "__main__":
    print(table(measure()))
