"""Checkpoints that Megatron-Bridge imported and saved, each beside the Hugging Face model that it was given."""

import json
import shutil

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.checkpoint.boxes import read_box
from neuronpar.formats import distcp
from neuronpar.layouts.contents import Contents
from neuronpar.models import Model
from neuronpar.plan import Entry, Limits, whole
from neuronpar.plan.chunked import Chunked, holding
from tests.support.folders import assert_same, load
from tests.support.reference import cases

CASES = cases("bridge")
ROUNDED = "linear_attn.norm.weight"


def stored(folder):
    """Megatron's global tensors, by their keys."""
    index = distcp.read(str(folder / "iter_0000000"))
    held = [
        one
        for name, (dtype, shape, _) in index.tensors.items()
        for one in holding(name, Chunked(shape, dtype, index.chunks(name)))
    ]
    model = Model({}).having(extras={name: one.shape for name, one in index.tensors.items()})
    contents = Contents(model=model, layout=npar.HuggingFace(), held=held)
    entries = (
        Entry(name, contents.dtypes[name], *whole(name, shape)[1:]) for name, shape in model.extras.items()
    )
    return {
        one.name: read_box(contents, one, (0,) * len(one.shape), one.shape, "numpy", Limits())
        for one in entries
    }


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_reads_back_to_its_source_with_no_option(case, out):
    report = npar.convert(case / "sharded", out, fsync=False)
    ours, theirs = load(out), load(case / "hf")
    for name in json.loads((case / "case.json").read_text())["bridge_export"]["changed"]:
        if name.endswith(ROUNDED):  # the import lost bits
            np.testing.assert_allclose(ours.pop(name).astype("f"), theirs.pop(name).astype("f"), atol=0.004)
    assert_same(ours, theirs)
    assert [one for one in report.warnings if "the tokenizer has" not in one] == []  # which is a toy
    assert (out / "tokenizer.json").exists()
    assert json.loads((out / "config.json").read_text()) == json.loads((case / "hf/config.json").read_text())


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_writes_the_keys_and_tensors_of_bridge(case, out):
    said = json.loads((case / "case.json").read_text())
    older = {"split_layers": False} if "bridge06" in case.name else {}
    layout = npar.Megatron(format="bridge", tp=said["tp"], ep=said["ep"], **older)
    report = npar.convert(case / "hf", out, layout, fsync=False)
    assert_same(stored(out), stored(case / "sharded"))
    lost = any("Bits were lost" in warning for warning in report.warnings)
    assert lost == (case.name == "qwen35-tp2")
    theirs = {
        path.relative_to(case / "sharded")
        for path in (case / "sharded").rglob("*")
        if path.suffix != ".distcp"
    }
    assert theirs <= {path.relative_to(out) for path in out.rglob("*")}
    assert npar.verify(out, case / "sharded")


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize("format", ["torch_dist", "torch"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_megatron_lms_formats_hold_the_same(case, format, out, tmp_path):
    """From Bridge's files, so that a norm which is held less one must pass unchanged."""
    shutil.copytree(case / "sharded", tmp_path / "run")
    layout = npar.Megatron(format=format, tp=2, pp=2, first_stage_layers=1, prediction_layers=True)
    npar.convert(tmp_path / "run", out, layout, config=case / "hf", fsync=False)
    assert npar.verify(out, case / "sharded")
