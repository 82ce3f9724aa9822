"""Planning for the largest models, on sparse files; and converting more than fits in memory."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.convert import OUT, SHARDS, against, side_by_side
from benchmarks.figures import Figure, table
from benchmarks.models import DEEPSEEK_V3
from benchmarks.process import NEURONPAR, Cost, remove, run
from neuronpar import HuggingFace
from neuronpar.dtypes import BFLOAT16
from neuronpar.formats import jsonfile
from neuronpar.layouts import OnDisk
from neuronpar.models import Model
from neuronpar.plan import Entry, Frame

LLAMA_405B = {
    **models.LLAMA_1B,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
# 26 GB, with an embedding and a head of 4.4 GB each.
LARGE = {
    **LLAMA_405B,
    "vocab_size": 270336,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 10,
    "num_attention_heads": 64,
}
DISK_NEEDED = 54e9
MEMORY = 256  # MB
FEW_FILES = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "-"]


def with_holes(folder: Path, config: dict[str, Any], layout: OnDisk = HuggingFace()) -> int:  # noqa: B008
    """Writes a checkpoint whose tensors are holes, and returns the number of its files."""
    remove(folder)
    output = layout.output(Model(config), lambda t: [Entry(t.name, BFLOAT16, t.shape, t.pieces)])
    write_sparsely(folder, {**output.files, "config.json": Frame(jsonfile.dumps(config))})
    return len(output.files) + 1


def write_sparsely(folder: Path, files: Mapping[str, Frame]) -> None:
    for name, frame in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            done = 0
            for slot in frame.slots:
                file.write(frame.data[done : slot.position])
                file.seek(slot.entry.nbytes, 1)
                done = slot.position
            file.write(frame.data[done:])
            file.truncate()


def memory(name: str, cost: Cost, most: int = MEMORY) -> Figure:
    return Figure(
        f"{name}, memory", cost.megabytes, "MB", target=f"under {most} MB", met=cost.megabytes < most
    )


def measure() -> list[Figure]:
    folder, figures = models.SCRATCH / "sparse", []

    def dry_run(config: dict[str, Any], options: str, rounds: int = 3) -> tuple[int, Cost]:
        with_holes(folder, config)
        command = [*FEW_FILES, *NEURONPAR, "convert", folder, OUT, "--dry-run", *options.split()]
        return len(Model(config).params), side_by_side(command, rounds=rounds, touched=1 << 30)[0]

    megatron = "--to megatron --tp 2 --ep 32 --etp 1"
    for name, config, options, most in (
        ("Llama-3.1-405B to Neuron TP 64, PP 7", LLAMA_405B, "--to neuron --tp 64 --pp 7", 5),
        ("DeepSeek-V3 to Megatron TP 2, EP 32", DEEPSEEK_V3, megatron, 1.5),
    ):
        count, cost = dry_run(config, options)
        figures += [
            Figure(name, cost.seconds, "s", target=f"at most {most} s", met=cost.seconds <= most),
            memory(name, cost),
        ]
    more, longer = dry_run({**DEEPSEEK_V3, "num_hidden_layers": 584}, megatron, rounds=1)
    figures.append(
        against(f"The same with {more:,} tensors", longer, f"{count:,} tensors", cost._replace(rounds=()), 12)
    )
    remove(folder)
    return figures


def cold(command: list[object], *folders: Path) -> Cost:
    for file in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return run(command)


def one_way(name: str, source: Path, target: Path, *options: str) -> Iterator[Figure]:
    """Leaves `target`, and removes `source` once the two have been compared."""
    copy = cold(["sh", "-c", 'cp -r "$0" "$1" && sync', source, target], source)
    remove(target)
    ours = cold([*FEW_FILES, *NEURONPAR, "convert", source, target, *options], source)
    checked = cold([*NEURONPAR, "verify", source, target], source, target)
    remove(source)
    yield against(name, ours, "`cp -r` and `sync`", copy, 1.2)
    yield memory(name, ours)
    yield Figure(f"{name}, `verify`", checked.seconds, "s")
    yield memory(f"{name}, `verify`", checked)


def measure_large() -> list[Figure]:
    remove(SHARDS, OUT)
    if (free := shutil.disk_usage(models.SCRATCH).free) < DISK_NEEDED:
        raise RuntimeError(
            f"this needs {DISK_NEEDED / 1e9:.0f} GB free in {models.SCRATCH}, not {free / 1e9:.0f}"
        )
    figures = [
        *one_way("To Neuron TP 8", models.cached("large", LARGE), SHARDS, "--to", "neuron", "--tp", "8"),
        *one_way("Back, with `--max-memory 4MB`", SHARDS, OUT, "--max-memory", "4MB"),
    ]
    remove(OUT)
    return figures


if __name__ == "__main__":
    print(table(measure_large() if "--large" in sys.argv else measure()))
