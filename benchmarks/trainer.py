"""Loading one rank, and syncing between two processes, on the 2.47 GB model. Needs Linux and torch."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import neuronpar as npar
from benchmarks import models
from benchmarks.figures import Figure, paired, table
from benchmarks.process import resident, touch_memory
from neuronpar.testing import run_on_ranks

ROUNDS = 11
TP, RANK = 8, 3
HF, TP2 = (npar.HuggingFace(), npar.Rank()), npar.Neuron(tp=2)
MEGATRON = npar.Megatron(), npar.Rank()
Shard = dict[str, torch.Tensor]


def cut_axis(name: str) -> int | None:
    return None if "norm" in name else int(name.endswith(("o_proj.weight", "down_proj.weight")))


def keep_share(tensors: Iterable[tuple[str, torch.Tensor]]) -> Shard:
    """Slices each tensor and copies the slice, once. Gate and up are copied straight into their fused form."""
    shard = {}
    for name, tensor in tensors:
        axis = cut_axis(name)
        part = tensor if axis is None else tensor.chunk(TP, axis)[RANK]
        if half := re.search("(gate|up)_proj", name):
            fused = name.replace(half[0], "gate_up_proj")
            if fused not in shard:
                shard[fused] = part.new_empty(2 * len(part), part.shape[1])
            shard[fused].chunk(2)[half[1] == "up"].copy_(part)
        else:
            shard[name] = part.clone(memory_format=torch.contiguous_format)
    return shard


def with_neuronpar(file: Path) -> Shard:
    shard = npar.load_shard(file.parent, npar.Neuron(tp=TP), npar.Rank(tp=RANK), framework="torch")
    del shard["lm_head.weight"]  # another name for the embedding
    return shard


def with_safetensors(file: Path) -> Shard:
    from safetensors import safe_open

    with safe_open(file, "pt") as mapped:
        return keep_share((name, mapped.get_tensor(name)) for name in mapped.offset_keys())


def with_safetensors_on_one_thread(file: Path) -> Shard:
    """The faster of the two where cores are shared, since torch's threads spin while they wait for each other."""
    torch.set_num_threads(1)
    return with_safetensors(file)


def with_fastsafetensors(file: Path) -> Shard:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(str(file), nogds=True) as opened:
        return keep_share((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118


def with_streamer(file: Path) -> Shard:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(file))
        return keep_share(streamer.get_tensors())


# By the module that each needs. Both read the whole file, being made for ranks that share what they read.
OPTIONAL_PEERS = {"fastsafetensors": with_fastsafetensors, "runai_model_streamer": with_streamer}


def load_once(loader: Callable[[Path], Shard], file: Path, cold: bool) -> tuple[float, float, float, int]:
    """Seconds, the MB by which the process peaked above its start, the MB of the shard, and its checksum."""
    with open(file, "rb", buffering=0) as opened:
        if cold:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, started = resident("VmRSS"), time.perf_counter()
    shard = loader(file)
    seconds, peak = time.perf_counter() - started, resident("VmHWM") - before
    size = sum(tensor.nbytes for tensor in shard.values()) / 1e6
    return seconds, peak, size, hash(tuple(npar.fingerprint(shard[name]) for name in sorted(shard)))


def loading(cold: bool) -> Iterator[Figure]:
    """Loaders take turns, each time in a new process that has done its imports."""
    file = models.llama_1b() / "model.safetensors"
    optional = {name: loader for name, loader in OPTIONAL_PEERS.items() if find_spec(name)}
    mapped = [with_safetensors, with_safetensors_on_one_thread]
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch", "neuronpar.jobs.load_shard", "safetensors", *optional])
    if not cold:
        with open(file, "rb", buffering=0) as opened:
            while opened.read(1 << 24):
                pass
    turns = [with_neuronpar, *mapped] * (5 if cold else ROUNDS) + [*optional.values()] * (1 if cold else 3)
    runs = defaultdict(list)
    for loader in turns:
        touch_memory(1 << 30)
        with ProcessPoolExecutor(1, context) as pool:
            runs[loader].append(pool.submit(load_once, loader, file, cold).result())
    if len({run[3] for taken in runs.values() for run in taken}) > 1:
        raise AssertionError("the loaders do not agree on the shard")
    seconds = {loader: median(run[0] for run in taken) for loader, taken in runs.items()}
    title = f"Load one rank of {TP}, {'cold' if cold else 'warm'} cache"
    ours, best = seconds[with_neuronpar], min(mapped, key=seconds.__getitem__)
    rounds = ([run[0] for run in runs[loader]] for loader in (with_neuronpar, best))
    yield paired(title, next(rounds), "safetensors", next(rounds), 1 if cold else 1 / 1.8)
    for name, loader in optional.items():
        yield Figure(title, ours, "s", name, seconds[loader])
    if not cold:
        peak, size = max(run[1] for run in runs[with_neuronpar]), runs[with_neuronpar][0][2]
        title = f"Load one rank of {TP}, growth of peak memory"
        yield Figure(title, peak, "MB", "the shard", size, "at most the shard + 100 MB", peak <= size + 100)


def in_turns(*steps: Callable[[], object], rounds: int = 15) -> list[list[float]]:
    """Each round's seconds until both ranks have finished, after one unmeasured turn."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, taken in zip(steps, times, strict=True):
            dist.barrier()
            started = time.perf_counter()
            step()
            dist.barrier()
            taken.append(time.perf_counter() - started)
    return [taken[1:] for taken in times]


def plain_send(size: int) -> Callable[[], object]:
    """From rank 0 to rank 1, between contiguous buffers that are already in memory."""
    data = torch.ones(size, dtype=torch.uint8)
    return lambda: dist.recv(data, 0) if dist.get_rank() else dist.send(data, 1)


def gather_then_broadcast(shard: Shard, whole: Shard | None) -> None:
    """What trainers commonly do, a tensor at a time."""
    for name, tensor in shard.items():
        if name == "lm_head.weight":
            continue
        parts = [tensor]
        if (axis := cut_axis(name)) is not None:
            parts = [torch.empty_like(tensor) for _ in range(2)]
            dist.all_gather(parts, tensor)
        names = [name.replace("gate_up", half) for half in ("gate", "up")] if "gate_up" in name else [name]
        for i, own in enumerate(names):
            blocks = [part.chunk(len(names))[i] for part in parts]
            dist.broadcast(whole[own] if whole else torch.cat(blocks, axis or 0), 0)


def ends_of(folder: Path, sources: list[tuple], target: tuple) -> tuple[tuple | None, tuple | None]:
    """`sources` has the layout and rank of each process that sends. The second one has the target, as zeros."""
    me = dist.get_rank()
    sent = (npar.load_shard(folder, *sources[me], framework="torch"), *sources[me]) if sources[me:] else None
    if not me:
        return sent, None
    weights = npar.load_shard(folder, *target, framework="torch")
    for tensor in weights.values():
        tensor.zero_()
    return sent, (weights, *target)


def first_call(sync: npar.Sync, folder: Path, target: tuple | None) -> int:
    """Checks what it delivers, and returns the bytes that it moves."""
    report = sync()
    if target:
        expected = npar.load_shard(folder, *target[1:], framework="torch")
        if not all(torch.equal(tensor, expected[name]) for name, tensor in target[0].items()):
            raise AssertionError("the sync did not deliver the checkpoint's weights")
    return report.bytes_sent + report.bytes_received


def change_two_percent(shard: Shard) -> None:
    """Each element with the same chance. Runs of 26 MB all change in the same places."""
    places = (torch.rand(50 << 18) < 0.02).to(torch.int16)
    for tensor in set(shard.values()):
        for words in tensor.view(-1).view(torch.int16).split(len(places)):
            words ^= places[: len(words)]


def against_send(folder: Path, title: str, source: tuple, target: tuple) -> list[Figure]:
    ends = ends_of(folder, [source], target)
    with npar.Sync(*ends, folder) as sync:
        size = first_call(sync, folder, ends[1])
        ours, plain = in_turns(sync, plain_send(size))
    return [paired(f"Sync, {title}", ours, "gloo send", plain, 1 / 0.9)]


def deltas(folder: Path) -> list[Figure]:
    ends, sent = ends_of(folder, [MEGATRON], HF), []
    with npar.Sync(*ends, folder) as full, npar.Sync(*ends, folder, delta=True) as sync:
        size = first_call(sync, folder, ends[1])
        _, ours, theirs = in_turns(
            lambda: ends[0] and change_two_percent(ends[0][0]), lambda: sent.append(sync().bytes_sent), full
        )
        if ends[0]:
            change_two_percent(ends[0][0])
        sync()
        if not sync.verify():
            raise AssertionError("the delta was not exact")
    title, most = "Delta sync, 2% changed", max(sent)
    return [
        Figure(f"{title}, bytes sent", most / 1e6, "MB", "all", size / 1e6, "under 0.1x", most < size / 10),
        paired(f"{title}, on loopback", ours, "full sync", theirs, 1),
    ]


def against_gather(folder: Path) -> list[Figure]:
    source, target = ends_of(folder, [(TP2, npar.Rank(tp=rank)) for rank in range(2)], HF)
    with npar.Sync(source, target, folder) as sync:
        first_call(sync, folder, target)
        ours, theirs = in_turns(
            sync, lambda: gather_then_broadcast(source[0], target and target[0]), rounds=2
        )
    title = "Sync, Neuron TP 2 to Hugging Face on one of the two"
    return [paired(title, ours, "gather, broadcast", theirs)]


def syncing() -> Iterator[Figure]:
    for function, *arguments in (
        (against_send, "Megatron to Hugging Face", MEGATRON, HF),
        (against_send, "Hugging Face to Megatron", HF, MEGATRON),
        (against_send, "Hugging Face to one rank of Neuron TP 2", HF, (TP2, npar.Rank(tp=1))),
        (deltas,),
        (against_gather,),
    ):
        yield from run_on_ranks(function, 2, models.llama_1b(), *arguments, timeout=600)[0]


def measure() -> list[Figure]:
    return [*loading(cold=False), *loading(cold=True), *syncing()]


if __name__ == "__main__":
    print(table(measure()))
