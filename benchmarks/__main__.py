"""Runs the benchmarks and rewrites their tables and the chart in docs/: `python -m benchmarks [NAME ...]`."""

import importlib
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import chart, models
from benchmarks.figures import table
from benchmarks.process import alone

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
SECTIONS = {
    "convert": ("convert", "measure"),
    "hybrid": ("hybrid", "measure"),
    "sharded": ("sharded", "measure"),
    "optimizer": ("optimizer", "measure"),
    "quantized": ("quantized", "measure"),
    "scale": ("scale", "measure"),
    "indexes": ("indexes", "measure"),
    "share": ("share", "measure"),
    "slow": ("slow", "measure"),
    "large": ("scale", "measure_large"),
    "trainer": ("trainer", "measure"),
    "adapter": ("adapter", "measure"),
    "many_ranks": ("many_ranks", "measure"),
    "kernels": ("kernels", "measure"),
    "keys": ("keys", "measure"),
    "pretrained": ("pretrained", "measure"),
}
ONLY_BY_NAME = {"pretrained"}  # it needs optimum-neuron, which pins other releases of the libraries
PEERS = (
    "numpy",
    "torch",
    "safetensors",
    "accelerate",
    "deepspeed",
    "xxhash",
    "fastsafetensors",
    "runai-model-streamer",
)


def machine() -> str:
    def output(*command: str) -> list[str]:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    from neuronpar import _core

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    return (
        f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores "
        f"({_core.get_isa()}), {memory:.0f} GiB, {output('df', '--output=fstype', str(models.SCRATCH))[1]}, "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}.\n"
        f"Peers: coreutils {output('cp', '--version')[0].split()[-1]}, "
        f"{', '.join(f'{name} {installed[name]}' for name in PEERS if name in installed)}."
    )


def rewrite(section: str, text: str) -> None:
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    before, _, rest = PAGE.read_text().partition(start)
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")


def main() -> None:
    models.SCRATCH.mkdir(parents=True, exist_ok=True)
    for section in sys.argv[1:] or [name for name in SECTIONS if name not in ONLY_BY_NAME]:
        module, function = SECTIONS[section]
        measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        figures = alone(measure)
        print(table(figures), end="\n\n", flush=True)
        rewrite(section, table(figures))
        if section == "convert":
            chart.draw(figures, DOCS / "performance.svg")
        if section not in ONLY_BY_NAME:
            rewrite("machine", machine())


if __name__ == "__main__":
    main()
