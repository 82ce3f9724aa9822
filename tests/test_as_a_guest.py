"""What neuronpar does to the program that imports it."""

import ast
import gc
import inspect
import subprocess
import sys
from pathlib import Path

import neuronpar as npar


def test_help_works_with_no_torch():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'accelerate']));"
        "import neuronpar; help(neuronpar)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "open_checkpoint(" in result.stdout, result.stderr


def test_the_garbage_collector_is_left_alone(tiny_checkpoint, out, monkeypatch):
    for name in ("disable", "enable", "freeze", "set_threshold"):
        monkeypatch.delattr(gc, name)
    npar.convert(tiny_checkpoint(), out, to="megatron")
    assert npar.verify(tiny_checkpoint(), out)


def test_the_types_of_results_are_public(tiny_checkpoint, out):
    model = tiny_checkpoint()
    assert isinstance(npar.convert(model, out), npar.Conversion)
    assert isinstance(npar.verify(model, out), npar.Verification)
    assert isinstance(npar.inspect(model), npar.Inspection)
    assert isinstance(npar.save_shard(npar.load_shard(model), out / "saved", config=model), npar.Saved)


def test_each_overload_of_save_shard_has_all_its_parameters():
    stub = ast.parse(Path(npar.__file__).with_suffix(".pyi").read_text())
    overloads = [node for node in stub.body if getattr(node, "name", "") == "save_shard"]
    assert [ast.unparse(node.returns) for node in overloads] == [
        "Saved",
        "Future[Saved]",
        "Saved | Future[Saved]",
    ]
    for node in overloads:
        names = [one.arg for one in (*node.args.args, *node.args.kwonlyargs)]
        assert names == list(inspect.signature(npar.save_shard).parameters)
