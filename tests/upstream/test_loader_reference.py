"""Patched `from_pretrained` gives each rank what upstream's own ranks held when they saved."""

import json
import shutil
import sys
import warnings
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import GraniteConfig

from neuronpar import CheckpointWarning, Neuron, convert, patch
from tests.support import reference
from tests.support.folders import edit_json
from tests.upstream.loading import SIZES, differing, divide, load, make, own_tensors, training, whole

pytestmark = pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")


@pytest.fixture(autouse=True, scope="module")
def everything_patched():
    with patch() as report:
        assert any(name.endswith("._load_pretrained_model") for name in report.swapped), report
        yield


def facts(case):
    return json.loads((case / "case.json").read_text())


CASES = [
    case
    for case in reference.cases("neuron")
    if facts(case)["producer"].startswith("optimum-neuron 0.4") and not (case / "base").exists()
]


def saved(case, tp, pp):
    path = case / f"sharded/shards/model/dp_rank_00_tp_rank_{tp:02}_pp_rank_{pp:02}.pt"
    return {
        name: torch.load(f"{path}.tensors/tensor_{value.tid}.pt") if hasattr(value, "tid") else value
        for name, value in torch.load(path, weights_only=False).items()
    }


@pytest.mark.parametrize("source", ["one file", "a file for each tensor", "shards"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_rank_gets_its_tensors(case, source, world, release, tmp_path):
    known, folder = facts(case), case / ("sharded" if source == "shards" else "hf")
    if source == "a file for each tensor":
        folder = shutil.copytree(folder, tmp_path / "hf", copy_function=shutil.copyfile)
        folder.chmod(0o755)
        divide(folder, lambda name: True)
    if source == "shards" and known["arch"] == "granite":  # upstream saves it with Llama's model_type
        warnings.filterwarnings("ignore", "the config has model_type", CheckpointWarning)
    for tp, pp in product(range(known["tp"]), range(known["pp"])):
        world.become(tp=known["tp"], tp_rank=tp, pp=known["pp"], pp_rank=pp)
        arguments = folder, f"{known['arch'].title()}ForCausalLM", {"fuse_qkv": known["fuse_qkv"]}
        if known["tied"] and known["pp"] > 1 and release == "0.2.2":
            with pytest.raises(NotImplementedError, match="tie_word_embeddings"):  # its own refusal
                load(*arguments)
            return
        model, info = load(*arguments, torch_dtype=getattr(torch, known["dtype"]))
        ours, theirs = own_tensors(model), saved(case, tp, pp)
        listed = json.loads((case / f"sharded/shards/mp_metadata_pp_rank_{pp}.json").read_text())[
            "parameters"
        ]
        assert ours.keys() - {"lm_head.weight"} == listed.keys() - {"lm_head.weight"}
        if known["tied"] and "lm_head.weight" in ours:
            theirs["lm_head.weight"] = saved(case, tp, 0)["model.embed_tokens.weight"]
        assert differing(ours, {name: theirs[name] for name in ours}) == []
        assert not any(info.values())


def test_trained_shards_load_with_the_first_ranks_copies():
    case = reference.ROOT / "trained/qwen3-tp2-drifted"
    with pytest.warns(CheckpointWarning, match=r"q_norm|k_norm"):
        model, _ = load(case / "sharded", "Qwen3ForCausalLM", torch_dtype="auto")
    merged = load_file(case / "hf/model.safetensors")
    assert differing(whole(model), {"lm_head.weight": merged["model.embed_tokens.weight"], **merged}) == []


@pytest.mark.releases("0.3", "0.4")
def test_the_class_is_chosen_by_the_shards_true_architecture(tmp_path, monkeypatch):
    warnings.filterwarnings("ignore", "the config has model_type")
    # The choice imports every inference model too, and those have no stand-ins.
    monkeypatch.setitem(sys.modules, "optimum.neuron.models.inference", SimpleNamespace(auto_models=None))
    tensors = make(tmp_path / "hf")
    GraniteConfig(**SIZES, architectures=["GraniteForCausalLM"]).save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "run/checkpoint-3", to=Neuron(tp=2))
    edit_json(tmp_path / "run/checkpoint-3/config.json", model_type="llama")  # as upstream saves Granite
    model, _ = load(tmp_path / "run", training("modeling_auto").NeuronModelForCausalLM)
    assert (type(model).__name__, model.config._name_or_path) == ("GraniteForCausalLM", str(tmp_path / "run"))
    assert differing(whole(model), tensors) == []
