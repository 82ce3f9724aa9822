"""Conversions on storage where every read and write takes 2 ms more, with more and more threads."""

from benchmarks import models
from benchmarks.convert import OUT, SHARDS, against, side_by_side
from benchmarks.figures import Figure, table
from benchmarks.process import NEURONPAR, compiled, remove, run

THREADS = (2, 4, 8, 16)
SMALL = {**models.LLAMA_1B, "num_hidden_layers": 4, "vocab_size": 32768}  # 0.62 GB


def measure() -> list[Figure]:
    model, shim = models.cached("llama-small", SMALL), compiled("slow_storage.c", "-shared", "-fPIC")
    to_shards = ("--to", "megatron", "--tp", "8")
    remove(SHARDS)
    run([*NEURONPAR, "convert", model, SHARDS, *to_shards])
    figures = []
    for name, source, options in (("To Megatron TP 8", model, to_shards), ("To one file", SHARDS, ())):
        command = ["env", f"LD_PRELOAD={shim}", *NEURONPAR, "convert", source, OUT, *options, "--no-fsync"]
        costs = side_by_side(*([*command, "--threads", count] for count in THREADS), rounds=1)
        figures += [
            against(f"{name}, {count} threads", ours, f"{count // 2} threads", fewer, 0.9)
            for count, ours, fewer in zip(THREADS[1:], costs[1:], costs, strict=False)
        ]
    remove(SHARDS)
    return figures


if __name__ == "__main__":
    print(table(measure()))
