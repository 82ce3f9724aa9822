"""Runs every example in the docs, and checks their links and generated tables."""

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
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)
NEEDS_TORCH = re.compile(r"\btorch\b|torchrun|transformers|TrainingNeuronConfig")
# Python blocks share one namespace, and shell blocks run between them in the same folder.
DRIVER = """
import os, subprocess, sys
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
for _language, _code in {blocks!r}:
    if _language == "sh":
        subprocess.run(["bash", "-ec", _code], check=True)
    else:
        exec(compile(_code, "<example>", "exec"))
"""


def examples(page):
    return [(language, code) for skipped, language, code in BLOCK.findall(page.read_text()) if not skipped]


def needs_torch(page):
    return any(NEEDS_TORCH.search(code.replace("--format torch", "")) for _, code in examples(page))


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.torch] * needs_torch(p)) for p in PAGES if examples(p)],
)
def test_examples_run(page, tmp_path):
    if needs_torch(page):
        pytest.importorskip("torch")
        pytest.importorskip("transformers")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    subprocess.run([sys.executable, "-c", DRIVER.format(blocks=examples(page))], cwd=tmp_path, check=True)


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
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def architectures():
    """The README's table. To update it, paste what the failing test prints."""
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
    assert architectures() in (ROOT / "README.md").read_text()
