"""optimum-neuron's `from_pretrained` for one rank of the 2.47 GB model, patched beside stock.

It runs on whichever `neuronx_distributed` is importable: `.ci/upstream python` supplies our stand-ins. With
any other, the environment must let `TrainingNeuronConfig` join a process group of eight.
"""

import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import neuronpar as npar
from benchmarks import models
from benchmarks.figures import Figure, table
from benchmarks.trainer import RANK, TP, resident

ROUNDS = 3
TRAINING = "optimum.neuron.models.training"


class Run(NamedTuple):
    seconds: float
    peak: float  # MB above the start
    share: float  # MB of the rank's parameters
    fingerprints: tuple[int, ...]


def load_once(folder: Path, patched: bool, threads: int) -> Run:
    if find_spec("standins"):
        import_module("standins").world.become(tp=TP, tp_rank=RANK)
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    if patched:
        npar.patch()
    torch.set_num_threads(threads)
    training = import_module(TRAINING)
    config = training.TrainingNeuronConfig(tensor_parallel_size=TP)
    before, started = resident("VmRSS"), time.perf_counter()
    model = training.LlamaForCausalLM.from_pretrained(folder, config, torch_dtype=torch.bfloat16)
    seconds, peak = time.perf_counter() - started, resident("VmHWM") - before
    weights = [parameter.detach() for parameter in model.parameters()]
    return Run(seconds, peak, sum(one.nbytes for one in weights) / 1e6, tuple(map(npar.fingerprint, weights)))


def measure() -> list[Figure]:
    """The loaders take turns on a warm cache, each time in a new process that has done its imports."""
    folder, cores = models.llama_1b(), torch.get_num_threads()
    with open(folder / "model.safetensors", "rb", buffering=0) as opened:
        while opened.read(1 << 24):
            pass
    context = get_context("forkserver")
    context.set_forkserver_preload([TRAINING])
    runs = defaultdict(list)
    for turn in [(True, cores), (False, cores), (False, 1)] * ROUNDS:
        with ProcessPoolExecutor(1, context) as pool:
            runs[turn].append(pool.submit(load_once, folder, *turn).result())
    if len({run.fingerprints for taken in runs.values() for run in taken}) > 1:
        raise AssertionError("the loaders do not agree on the weights")
    ours, *stock = runs.values()
    seconds, best = (min(median(run.seconds for run in taken) for taken in side) for side in ([ours], stock))
    peak, share = max(run.peak for run in ours), ours[0].share
    least = min(run.peak for taken in stock for run in taken)
    title = f"`from_pretrained`, one rank of {TP}"
    memory = f"{title}, growth of peak memory"
    return [
        Figure(title, seconds, "s", "stock", best, "at least 5x as fast", seconds * 5 <= best),
        Figure(memory, peak, "MB", "stock", least),
        Figure(memory, peak, "MB", "the share", share, "at most the share + 100 MB", peak <= share + 100),
    ]


if __name__ == "__main__":
    print(table(measure()))
