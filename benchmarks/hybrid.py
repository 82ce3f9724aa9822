"""A hybrid mixture of experts, to Megatron-Bridge's files and back, each beside `cp -r`."""

from benchmarks import models
from benchmarks.convert import SHARDS, there_and_back
from benchmarks.figures import Figure, table
from benchmarks.process import remove

LAYOUTS = {
    "Bridge": ("--to", "megatron", "--format", "bridge"),
    "Bridge TP 2, EP 4": ("--to", "megatron", "--format", "bridge", "--tp", "2", "--ep", "4"),
}


def measure() -> list[Figure]:
    figures: list[Figure] = []
    for layout, options in LAYOUTS.items():
        figures += there_and_back("Hybrid", models.hybrid(), layout, options, 1.6, 128)
    remove(SHARDS)
    return figures


if __name__ == "__main__":
    print(table(measure()))
