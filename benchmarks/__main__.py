"""Runs the benchmarks, and rewrites their tables in results.md and the performance page with its chart."""

import argparse
import importlib
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

from benchmarks import chart, models
from benchmarks.figures import table
from benchmarks.process import alone

DOCS = Path(__file__).parents[1] / "docs"
PAGE, RESULTS = DOCS / "performance.md", Path(__file__).with_name("results.md")
# The rows of the results that the page repeats, by their name and the beginning of their peer's.
HEADLINE = (
    ("The limit: a bare C loop copies the Llama's file", "`cp"),
    ("Llama to Neuron TP 8", "`cp"),
    ("Llama from Neuron TP 8", "`cp"),
    ("Llama from Neuron TP 8, flushed", "`cp"),
    ("Llama from Neuron TP 8", "torch"),
    ("MoE to Megatron torch_dist EP 8", "`cp"),
    ("MoE from Megatron torch_dist EP 8", "`cp"),
    ("`verify`, different values, with `--rtol`", "`cmp"),
    ("`--merge-adapter`", "PEFT"),
    ("Load one rank of 8, warm cache", "safetensors"),
    ("Sync, Megatron to Hugging Face", "gloo"),
)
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


def rewrite(page: Path, section: str, text: str) -> None:
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")


def headline() -> str:
    """Without the targets, which are the project's own."""
    rows = [line.split(" | ") for line in RESULTS.read_text().splitlines() if line.startswith("| ")]
    chosen = (
        row for name, peer in HEADLINE for row in rows if row[0][2:] == name and row[2].startswith(peer)
    )
    return "\n".join(" | ".join(row[:-1]) + " |" for row in (*rows[:2], *chosen))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    models.SCRATCH.mkdir(parents=True, exist_ok=True)
    for section in parser.parse_args().names or [name for name in SECTIONS if name not in ONLY_BY_NAME]:
        module, function = SECTIONS[section]
        figures = alone(getattr(importlib.import_module(f"benchmarks.{module}"), function))
        print(table(figures), end="\n\n", flush=True)
        rewrite(RESULTS, section, table(figures))
        rewrite(PAGE, "headline", headline())
        if section == "convert":
            chart.draw(figures, DOCS / "performance.svg")
            rewrite(PAGE, "machine", machine())


if __name__ == "__main__":
    main()
