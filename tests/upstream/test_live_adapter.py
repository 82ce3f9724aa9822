"""The calls in a trainer on optimum-neuron's PEFT models, against PEFT on the whole model."""

import json

import peft
import pytest
import torch
from optimum.neuron.models.training.transformations_utils import create_parameter_metadata
from optimum.neuron.peft import get_peft_model
from safetensors.torch import load_file

import neuronpar as npar
from tests.upstream.slicing import assert_same, patched
from tests.upstream.test_slicing_models import (
    ALL,
    LAYOUTS,
    adapter,
    llama,
    quick,  # noqa: F401
    ranks,
    saved,
    with_adapter,
)

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_ranks_load_save_and_merge_an_adapter(world, tmp_path, layout):
    tp, kv_heads, fuse = layout
    base, cut = llama(tmp_path / "base", kv_heads), npar.Neuron(tp=tp, fuse_qkv=fuse)
    adapter(tmp_path / "other", base, ALL)
    whole = adapter(tmp_path / "adapter", base, ALL)
    with patched():
        expected = ranks(world, tmp_path / "base", tp, fuse, with_adapter(tmp_path / "adapter"))
        models = ranks(world, tmp_path / "base", tp, fuse, with_adapter(tmp_path / "other"))
    for rank, model in enumerate(models):
        at = cut, npar.Rank(tp=rank)
        for one in model.parameters():
            one.data.fill_(float("nan"))
        npar.load_into(model, tmp_path / "base", *at)
        npar.load_into(model, tmp_path / "adapter", *at)
        assert_same(model.state_dict(), expected[rank].state_dict())
        options = {"collective": False, "save_id": 0, "fsync": False, "config": tmp_path / "base"}
        npar.save_shard(model, tmp_path / "shards", *at, **options)
        npar.save_shard(model, tmp_path / "hf", *at, to="hf", **options)
        npar.save_shard(model, tmp_path / "merged", *at, to="hf", merge_adapter=True, **options)
    assert npar.verify(tmp_path / "shards", tmp_path / "adapter")
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), whole.state_dict())
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "hf")
    assert_same(saved(loaded), load_file(tmp_path / "adapter/adapter_model.safetensors"))


@pytest.mark.releases("0.4.5")
def test_an_embeddings_factors_are_whole_on_every_rank(world, tmp_path):
    base, cut = llama(tmp_path / "base", 2), npar.Neuron(tp=2)
    whole = adapter(tmp_path / "adapter", base, ["embed_tokens"])
    lora = peft.LoraConfig(r=3, lora_alpha=3, target_modules=["embed_tokens"], task_type="CAUSAL_LM")
    with patched():
        models = ranks(world, tmp_path / "base", 2, False, lambda model: get_peft_model(model, lora))
    for rank, model in enumerate(models):
        at, options = (cut, npar.Rank(tp=rank)), {"collective": False, "save_id": 0, "fsync": False}
        npar.load_into(model, tmp_path / "adapter", *at)
        npar.save_shard(model, tmp_path / "shards", *at, **options)
        npar.save_shard(model, tmp_path / "hf", *at, to="hf", **options)
        npar.save_shard(model, tmp_path / "merged", *at, to="hf", merge_adapter=True, **options)
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), whole.state_dict())
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "hf")
    assert_same(saved(loaded), load_file(tmp_path / "adapter/adapter_model.safetensors"))
    assert npar.verify(tmp_path / "shards", tmp_path / "hf")
    (described,) = (tmp_path / "shards").rglob("mp_metadata*.json")
    assert json.loads(described.read_text())["parameters"] == create_parameter_metadata(model)["parameters"]


def test_a_fused_layer_takes_no_adapter_whose_parts_differ(world, tmp_path):
    base = llama(tmp_path / "base", 2)
    adapter(tmp_path / "adapter", base, ALL)
    adapter(tmp_path / "apart", base, ALL, equal=False)
    with patched():
        (model,) = ranks(world, tmp_path / "base", 1, False, with_adapter(tmp_path / "adapter"))
    at = npar.Neuron(), npar.Rank()
    with pytest.raises(npar.LayoutError, match=r"one tensor for .*up_proj.lora_A"):
        npar.load_into(model, tmp_path / "apart", *at)
    whole = peft.PeftModel.from_pretrained(base, tmp_path / "apart")
    with pytest.raises(npar.LayoutError, match=r"one tensor for .*up_proj.lora_A"):
        npar.Sync(whole, (model, *at))
    npar.Sync((model, *at), whole)()
    assert_same(saved(whole), load_file(tmp_path / "adapter/adapter_model.safetensors"))
