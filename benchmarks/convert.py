"""Whole commands on a warm page cache, each beside `cp -r` of the folder that it reads."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmarks import models
from benchmarks.figures import Figure, paired, table
from benchmarks.process import NEURONPAR, Cost, compiled, remove, run, touch_memory

ROUNDS = 9
TOUCHED = 6 << 30  # bytes of memory, before each run. With less, the host takes back some that a run needs
SHARDS, OUT = models.SCRATCH / "shards", models.SCRATCH / "out"
LAYOUTS = {
    "Neuron TP 8": ("--to", "neuron", "--tp", "8"),
    "Megatron torch_dist TP 8": ("--to", "megatron", "--tp", "8"),
    "Megatron torch TP 8": ("--to", "megatron", "--tp", "8", "--format", "torch"),
}
MOE_LAYOUTS = {
    "Megatron torch_dist EP 8": ("--to", "megatron", "--ep", "8"),
    "Megatron torch EP 8": ("--to", "megatron", "--ep", "8", "--format", "torch"),
}


def side_by_side(*commands: Sequence[object], rounds: int = ROUNDS, touched: int = TOUCHED) -> list[Cost]:
    """The median times and the peak memory of commands that take turns, after one unmeasured turn."""
    costs: list[list[Cost]] = [[] for _ in commands]
    for _ in range(1 + rounds):
        for command, taken in zip(commands, costs, strict=True):
            remove(OUT)
            touch_memory(touched)
            taken.append(run(command))
    remove(OUT)
    columns = (list(zip(*taken[1:], strict=True)) for taken in costs)
    return [Cost(median(seconds), max(peaks), median(cpu), seconds) for seconds, peaks, cpu, _ in columns]


def against(name: str, ours: Cost, peer: str, theirs: Cost, most: float | None = None) -> Figure:
    figure = paired(name, ours.rounds or [ours.seconds], peer, theirs.rounds or [theirs.seconds], most)
    return figure._replace(cpu=(ours.cpu, theirs.cpu))


def conversion(
    name: str, source: Path, copied: Path, options: Sequence[str], most: float, memory: int, flushed: bool
) -> Iterator[Figure]:
    command = [*NEURONPAR, "convert", source, OUT, *options]
    ours, copy = side_by_side([*command, "--no-fsync"], ["cp", "-r", copied, OUT])
    yield against(name, ours, "`cp -r`", copy, most)
    yield Figure(
        f"{name}, memory", ours.megabytes, "MB", target=f"at most {memory} MB", met=ours.megabytes <= memory
    )
    if flushed:
        ours, copy = side_by_side(command, ["sh", "-c", 'cp -r "$0" "$1" && sync', copied, OUT], rounds=5)
        yield against(f"{name}, flushed", ours, "`cp -r` and `sync`", copy, 1)


def there_and_back(
    label: str, source: Path, layout: str, options: Sequence[str], most: float, memory: int
) -> Iterator[Figure]:
    """Leaves the sharded checkpoint in SHARDS."""
    flushed = label == "Llama" and "--format" not in options
    remove(SHARDS)
    run([*NEURONPAR, "convert", source, SHARDS, *options])
    run([*NEURONPAR, "verify", source, SHARDS])
    # Where the layout has copies of the weights, `cp` gets as many bytes to write.
    copied = SHARDS if size_of(SHARDS) > 1.1 * size_of(source) else source
    yield from conversion(f"{label} to {layout}", source, copied, options, most, memory, flushed)
    yield from conversion(f"{label} from {layout}", SHARDS, SHARDS, (), most, memory, flushed)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def torch_peer(name: str, peer: str, ours: Sequence[object], job: str, source: Path) -> Iterator[Figure]:
    theirs = [sys.executable, "-m", "benchmarks.torch_peer", job, source, OUT]
    first, second = side_by_side([*NEURONPAR, "convert", *ours, "--no-fsync"], theirs, rounds=2)
    yield against(name, first, peer, second)
    yield Figure(f"{name}, memory", first.megabytes, "MB", peer, second.megabytes)


def reading(source: Path) -> Iterator[Figure]:
    """SHARDS holds the source in another layout."""
    copy, half = models.SCRATCH / "copy", models.SCRATCH / "half"
    remove(copy, half)
    run(["cp", "-r", source, copy])
    verify = [*NEURONPAR, "verify", source]
    compare = ["cmp", source / "model.safetensors", copy / "model.safetensors"]
    run([*NEURONPAR, "convert", source, half, "--dtype", "fp16", "--no-fsync"])
    same, across, rounded, close, check, theirs = side_by_side(
        [*verify, copy],
        [*verify, SHARDS],
        ["sh", "-c", '"$@"; test $? = 1', "sh", *verify, half],  # which must find a difference
        [*verify, half, "--rtol", "0.01", "--atol", "1e-6"],
        [*NEURONPAR, "inspect", source, "--check"],
        compare,
        rounds=5,
        touched=1 << 27,
    )
    remove(copy, half)
    yield against("`verify`, two copies", same, "`cmp`", theirs, 1)
    yield against("`verify`, against Neuron TP 8", across, "`cmp`", theirs)
    yield against("`verify`, different values", rounded, "`cmp`", theirs, 1)
    yield against("`verify`, different values, with `--rtol`", close, "`cmp`", theirs, 1)
    yield against("`inspect --check`", check, "`cmp`", theirs)
    for name, arguments, most in (
        ("--help", [], 100),
        ("inspect", [source], 300),
        ("inspect", [SHARDS], 300),
    ):
        ours, bare = side_by_side(
            [*NEURONPAR, name, *arguments], [sys.executable, "-c", ""], rounds=15, touched=1 << 27
        )
        what = f"`neuronpar {name}`" + (", Neuron TP 8" if SHARDS in arguments else "")
        taken = ours.seconds * 1e3
        yield Figure(what, taken, "ms", "bare Python", bare.seconds * 1e3, f"under {most} ms", taken < most)


def measure(peers: bool = True) -> list[Figure]:
    llama = models.llama_1b()
    loop = [
        "sh",
        "-c",
        'mkdir "$2" && exec "$0" "$1" "$2/copy"',
        compiled("file_loop.c"),
        llama / "model.safetensors",
        OUT,
    ]
    bare, copy = side_by_side(loop, ["cp", "-r", llama, OUT])
    figures = [against("The limit: a bare C loop copies the Llama's file", bare, "`cp -r`", copy)]
    for layout, options in LAYOUTS.items():
        figures += there_and_back("Llama", llama, layout, options, 1, 128)
        there, back = f"Llama to {layout}", f"Llama from {layout}"
        if "Neuron" in layout:
            figures += reading(llama)
        if peers and "Neuron" in layout:
            theirs = models.SCRATCH / "torch-shards"
            remove(theirs)
            run([sys.executable, "-m", "benchmarks.torch_peer", "shard", llama, theirs])
            figures += torch_peer(there, "torch script", [llama, OUT, *options], "shard", llama)
            figures += torch_peer(back, "torch script", [SHARDS, OUT], "merge", theirs)
            remove(theirs)
        elif peers and "torch_dist" in layout:
            figures += torch_peer(there, "torch's DCP", [llama, OUT, *options], "dcp-save", llama)
            figures += torch_peer(back, "torch's DCP", [SHARDS, OUT], "dcp-load", SHARDS / "release")
    for layout, options in MOE_LAYOUTS.items():
        figures += there_and_back("MoE", models.moe(), layout, options, 1.3, 128)
        if peers and "torch_dist" in layout:
            figures += torch_peer(
                f"MoE from {layout}", "torch's DCP", [SHARDS, OUT], "dcp-load", SHARDS / "release"
            )
    remove(SHARDS)
    return figures


if __name__ == "__main__":
    print(table(measure(peers="--no-peers" not in sys.argv)))
