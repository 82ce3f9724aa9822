"""The public names' docstrings: their examples run, they name every argument, and the reference is made of them."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import neuronpar
import neuronpar.testing
from neuronpar.layouts import Layout
from tests import reference_page

EXAMPLES = Path(__file__).parents[1] / "examples"
NEEDS_TORCH = {"clean_state", "consolidate_model_parallel_checkpoints", "pretend_world", "run_on_ranks"} | {
    name for module in neuronpar._NEEDS for name in neuronpar._EXPORTS[module]
}
NAMES = [
    pytest.param(module, name, id=name, marks=[pytest.mark.torch] if name in NEEDS_TORCH else [])
    for module in (neuronpar, neuronpar.testing)
    for name in module.__all__
]


def require_torch():
    for needed in ("torch", "transformers", "accelerate"):
        pytest.importorskip(needed)


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_a_docstring_is_whole_and_its_example_runs(module, name, tmp_path, monkeypatch):
    if name in NEEDS_TORCH:
        require_torch()
    thing = getattr(module, name)
    if not reference_page.is_ours(thing):
        return
    text = reference_page.docstring(thing)
    assert text and not text.startswith(f"{name}(")

    is_layout = inspect.isclass(thing) and issubclass(thing, Layout)
    if inspect.isfunction(thing) or is_layout:
        assert ">>>" in text
    if inspect.isfunction(thing) or "Arguments:" in text or "Fields:" in text:
        inherited = neuronpar.Report.__dataclass_fields__ if thing is not neuronpar.Report else ()
        arguments = () if name == "Checkpoint" else inspect.signature(thing).parameters
        words = set(re.findall(r"\w+", text.partition(">>>")[0]))
        assert [one for one in arguments if one not in words and one not in inherited] == []

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inspect.getmodule(neuronpar.register_family), "_FAMILIES", {})
    (tmp_path / "examples").symlink_to(EXAMPLES)
    example = doctest.DocTestParser().get_doctest(text, {"npar": neuronpar, "np": np}, name, None, None)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


@pytest.mark.torch
def test_the_reference_is_what_the_docstrings_give():
    require_torch()
    assert reference_page.page() == reference_page.PAGE.read_text(), "run python -m tests.reference_page"
