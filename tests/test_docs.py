"""Runs every example in the docs, and checks their links and generated tables."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from neuronpar import Megatron, Neuron
from neuronpar.dtypes import BFLOAT16
from neuronpar.models import Model, families
from neuronpar.plan import Entry
from neuronpar.testing.generate import tiny_config
from tests.support import tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)
NEEDS_TORCH = re.compile(r"\btorch\b|torchrun|transformers|TrainingNeuronConfig")
# Each page is forked from one process, so that slow imports are made once and no page sees another's state. Its Python
# blocks share a namespace, and its shell blocks run between them in the same folder.
DRIVER = """
import multiprocessing, os, subprocess, sys
{preload}
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

def run(folder, blocks):
    os.chdir(folder)
    for language, code in blocks:
        if language == "sh":
            subprocess.run(["bash", "-ec", code], check=True)
        else:
            exec(compile(code, "<example>", "exec"), vars(sys.modules["__main__"]))

failed = []
for folder, blocks in {pages!r}.items():
    page = multiprocessing.get_context("fork").Process(target=run, args=(folder, blocks), name=folder)
    page.start()
    page.join()
    if page.exitcode:
        failed.append(folder)
sys.exit(f"the examples failed in {{failed}}" if failed else 0)
"""


def examples(page):
    return [(language, code) for skipped, language, code in BLOCK.findall(page.read_text()) if not skipped]


def needs_torch(page):
    code = "\n".join(code for _, code in examples(page))
    return NEEDS_TORCH.search(re.sub(r"--format torch|  # .*", "", code))


def run_examples(pages, tmp_path, preload=""):
    for page in pages:
        shutil.copytree(ROOT / "examples", tmp_path / page.stem / "examples")
    driver = DRIVER.format(preload=preload, pages={page.stem: examples(page) for page in pages})
    assert subprocess.run([sys.executable, "-c", driver], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and not needs_torch(page) and page != TUTORIAL],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    run_examples([page], tmp_path)


@pytest.mark.torch
def test_examples_that_need_torch_run(tmp_path):
    for needed in ("torch", "transformers", "peft"):
        pytest.importorskip(needed)
    preload = "import peft; from transformers import HfArgumentParser, LlamaForCausalLM, TrainingArguments"
    run_examples([page for page in PAGES if needs_torch(page)], tmp_path, preload)


@pytest.mark.skipif(not os.environ.get("NEURONPAR_HUB_TESTS"), reason="needs NEURONPAR_HUB_TESTS=1")
def test_the_tutorial_runs(tmp_path, capfd):
    run_examples([TUTORIAL], tmp_path)
    printed = "".join(capfd.readouterr())
    for shown in re.findall(r"```text\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        for line in shown.splitlines():
            assert re.sub(r" in [\d.]+ s .*|\.\.\.$", "", line) in printed


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks/results.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def architectures():
    """The table in docs/models.md. To update it, paste what the failing test prints."""
    groups = {}
    for name in families():
        neutral = {"attention_multiplier": 8**-0.5} if name == "granite" else {}
        model = Model(tiny_config(name, **neutral))
        cells = []
        for layout in (Neuron(), Megatron()):
            if not layout.sizes(model):
                cells.append("no")
                continue
            output = layout.output(model, lambda tensor: [entry(tensor)])
            limited = output.warnings or not layout.sizes(Model(tiny_config(name)))
            cells.append("with limits" if limited else "yes")
        groups.setdefault(tuple(cells), []).append(name)
    rows = [f"| {', '.join(names)} | yes | {' | '.join(cells)} |" for cells, names in groups.items()]
    return "\n".join(
        ["| `model_type` | Hugging Face | Neuron | Megatron |", "| --- | --- | --- | --- |", *rows]
    )


def test_every_family_has_its_checks_listed():
    assert sorted(tables.documented()) == sorted(families())


def entry(tensor):
    return Entry(tensor.name, BFLOAT16, tensor.shape, tensor.pieces)


def test_the_table_of_architectures_is_what_the_tables_give():
    print(architectures())
    assert architectures() in (ROOT / "docs/models.md").read_text()
