"""Upstream's loading loop, `load_adapter` and vLLM export on our slice logic, against PEFT and real shards."""

import copy
import gc
import json

import peft
import pytest
import torch
import transformers
from optimum.neuron.models.training import transformations_utils as tu
from optimum.neuron.models.training.config import TrainingNeuronConfig
from optimum.neuron.models.training.llama.modeling_llama import LlamaForCausalLM
from optimum.neuron.peft import NeuronPeftModel
from safetensors.torch import load_file, save_file

from neuronpar import LayoutError
from tests.support import reference
from tests.upstream.slicing import assert_same, patched

QKV, MLP = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]
ALL = [*QKV, "o_proj", *MLP, "down_proj"]
# TP, KV heads of 8 heads, and fuse_qkv
SPLIT, FUSED, COPIED, COPIED_FUSED = LAYOUTS = (2, 2, False), (2, 8, True), (4, 2, False), (4, 2, True)
LORA_CASES = [case for case in reference.cases("neuron") if (case / "base").is_dir()]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # the loop spends most of its time there


def llama(folder, kv_heads, layers=2):
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=kv_heads,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return model


def adapter(folder, base, targets, equal=True, **options):
    """Saves a random adapter, and returns the model that PEFT merges from it."""
    config = peft.LoraConfig(r=3, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    factors = {name: one for name, one in model.named_parameters() if "lora_A" in name}
    firsts = {part: parts[0] for parts in (QKV, MLP) for part in parts if equal}
    for name, factor in factors.items():
        layer = name.split(".")[-4]
        factor.data = factors[name.replace(layer, firsts.get(layer, layer))].data.clone()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload()


def ranks(world, folder, tp, fuse, then=lambda model: model):
    """What `then` makes of each rank's model."""
    results = []
    for rank in range(tp):
        world.become(tp=tp, tp_rank=rank)
        config = TrainingNeuronConfig(tensor_parallel_size=tp, fuse_qkv=fuse)
        results.append(then(LlamaForCausalLM.from_pretrained(folder, config)))
    return results


def weights(model):
    return model.state_dict()


def saved(model, name="default"):
    return peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)


def merged(model, name="default"):
    """A rank's weights with its own factors multiplied in."""
    state = {key.removeprefix("base_model.model."): one for key, one in model.state_dict().items()}
    result = {key.replace(".base_layer", ""): one for key, one in state.items() if "lora_" not in key}
    for key, factor in state.items():
        layer, found, leaf = key.partition(f".lora_B.{name}.")
        if found:
            result[f"{layer}.{leaf}"] = (
                result[f"{layer}.{leaf}"] + factor @ state[f"{layer}.lora_A.{name}.weight"]
            )
    return result


def consolidated(models, name="default"):
    """As upstream's consolidation does it, from what its saver would write."""
    metadata = json.loads(json.dumps(tu.create_parameter_metadata(models[0])))
    specs = map(
        tu.ModelWeightTransformationSpecs.from_metadata, metadata["model_weight_transformation_specs"]
    )
    states = [saved(model, name) for model in models]
    shards = {key: [state[key] for state in states] for key in states[0]}
    return tu.to_original_weights(list(specs), shards, metadata["parameters"], adapter_name=name)


def with_adapter(folder):
    return lambda model: NeuronPeftModel.from_pretrained(model, str(folder))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_loading_loop_takes_files_cut_anywhere(world, tmp_path, layout):
    tp, kv_heads, fuse = layout
    state = llama(tmp_path, kv_heads, layers=3).state_dict()
    expected = ranks(world, tmp_path, tp, fuse, weights)
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"{torch.randint(4, ()).item()}.safetensors" for name in state}
    for file in set(files.values()):
        save_file(
            {name: state[name] for name in state if files[name] == file}, tmp_path / file, {"format": "pt"}
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    with patched():
        assert_same(ranks(world, tmp_path, tp, fuse, weights), expected)


@pytest.mark.parametrize(
    ("layout", "targets"),
    [
        *((layout, ALL) for layout in LAYOUTS),
        (SPLIT, ["q_proj", "v_proj"]),
        (COPIED, ["o_proj"]),
        (COPIED, MLP),
        (COPIED_FUSED, QKV),
        (COPIED_FUSED, ["o_proj", "down_proj"]),
    ],
    ids=str,
)
def test_an_adapter_loads_as_peft_merges_it_and_comes_back(world, tmp_path, layout, targets):
    tp, kv_heads, fuse = layout
    base = llama(tmp_path / "base", kv_heads)
    adapter(tmp_path / "adapter", base, targets).save_pretrained(tmp_path / "merged")
    expected = ranks(world, tmp_path / "merged", tp, fuse, weights)
    with patched():
        models = ranks(world, tmp_path / "base", tp, fuse, with_adapter(tmp_path / "adapter"))
        assert_same(consolidated(models), load_file(tmp_path / "adapter/adapter_model.safetensors"))
    torch.testing.assert_close([merged(model) for model in models], expected)


@pytest.mark.parametrize("case", LORA_CASES, ids=lambda case: case.name)
def test_an_adapter_loads_as_it_did_on_the_real_stack(world, tmp_path, case):
    facts = json.loads((case / "case.json").read_text())
    theirs = json.loads(
        (case / "hf/adapter_config.json").read_text()
    )  # of a later PEFT than some releases pin
    peft.LoraConfig(r=theirs["r"], target_modules=theirs["target_modules"]).save_pretrained(tmp_path)
    source = load_file(case / "hf/adapter_model.safetensors")
    save_file(source, tmp_path / "adapter_model.safetensors")
    with patched():
        models = ranks(world, case / "base", facts["tp"], facts["fuse_qkv"], with_adapter(tmp_path))
        assert_same(consolidated(models), source)
    files = sorted(case.glob("sharded/adapter_default/adapter_shards/model/*_00.pt"))
    for model, file in zip(models, files, strict=True):
        shard = torch.load(file, weights_only=False)
        if facts["xser"]:
            shard = {name: torch.load(f"{file}.tensors/tensor_{one.tid}.pt") for name, one in shard.items()}
        assert_same(saved(model), shard)


@pytest.mark.releases("0.4")  # earlier ones cannot build a PEFT model with PP
def test_a_stage_loads_its_own_layers_of_an_adapter(world, tmp_path):
    adapter(tmp_path / "adapter", llama(tmp_path / "base", 2), ALL)
    load = with_adapter(tmp_path / "adapter")
    with patched():
        expected = saved(ranks(world, tmp_path / "base", 4, True, load)[3])
        for stage in range(2):
            world.become(tp=4, tp_rank=3, pp=2, pp_rank=stage)
            config = TrainingNeuronConfig(tensor_parallel_size=4, pipeline_parallel_size=2, fuse_qkv=True)
            state = saved(load(LlamaForCausalLM.from_pretrained(tmp_path / "base", config)))
            own = [name for name in expected if f".layers.{stage}." in name]
            assert own
            assert_same([state[name] for name in own], [expected[name] for name in own])


def test_a_second_adapter_may_target_other_layers(world, tmp_path):
    base = llama(tmp_path / "base", 2)
    adapter(tmp_path / "first", base, ["down_proj"])
    adapter(tmp_path / "second", base, ALL).save_pretrained(tmp_path / "merged")
    expected = ranks(world, tmp_path / "merged", 4, True, weights)

    def load(model):
        model = with_adapter(tmp_path / "first")(model)
        model.load_adapter(str(tmp_path / "second"), "second")
        return model

    with patched():
        models = ranks(world, tmp_path / "base", 4, True, load)
        for name, folder in ("default", "first"), ("second", "second"):
            assert_same(
                consolidated(models, name), load_file(tmp_path / folder / "adapter_model.safetensors")
            )
    torch.testing.assert_close([merged(model, "second") for model in models], expected)


def adapter_with_biases(tmp_path, kv_heads):
    base = llama(tmp_path / "base", kv_heads)
    for module in base.modules():  # PEFT merges a LoRA bias only into a bias
        if isinstance(module, torch.nn.Linear):
            module.bias = torch.nn.Parameter(torch.zeros(module.out_features))
    adapter(tmp_path / "adapter", base, ALL, lora_bias=True)


@pytest.mark.releases("0.2", "0.3", "0.4.0", "0.4.1")
def test_lora_biases_are_refused_where_the_gqa_layer_has_none(world, tmp_path):
    adapter_with_biases(tmp_path, 2)
    with patched(), pytest.raises(LayoutError, match=r"the model has no .*lora_B\.bias_q"):
        ranks(world, tmp_path / "base", 4, False, with_adapter(tmp_path / "adapter"))


@pytest.mark.parametrize(
    "layout", [FUSED, pytest.param(COPIED, marks=pytest.mark.releases("0.4.5"))], ids=str
)
def test_lora_biases_load_and_come_back(world, tmp_path, layout):
    tp, kv_heads, fuse = layout
    adapter_with_biases(tmp_path, kv_heads)
    source = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert any(name.endswith("k_proj.lora_B.bias") for name in source)
    with patched():
        models = ranks(world, tmp_path / "base", tp, fuse, with_adapter(tmp_path / "adapter"))
        assert_same(consolidated(models), source)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (QKV, r"differ: .*q_proj\.lora_A.*--merge-adapter"),
        (MLP, r"differ: .*gate_proj\.lora_A.*--merge-adapter"),
        (["down_proj", "mlp.gate_proj", "mlp.up_proj"], "target_modules must list"),
    ],
)
def test_an_adapter_that_stock_would_change_is_refused(world, tmp_path, targets, message):
    adapter(tmp_path / "adapter", llama(tmp_path / "base", 2), targets, equal=False)
    with patched(), pytest.raises(LayoutError, match=message):
        ranks(world, tmp_path / "base", 4, False, with_adapter(tmp_path / "adapter"))


@pytest.mark.releases("0.4.5")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_vllm_export_is_what_peft_merges(world, tmp_path, monkeypatch, layout):
    from optimum.neuron.peft.utils import vllm

    tp, kv_heads, fuse = layout
    expected = adapter(tmp_path / "adapter", llama(tmp_path / "base", kv_heads), ALL).state_dict()
    with patched():
        models = ranks(world, tmp_path / "base", tp, fuse, with_adapter(tmp_path / "adapter"))
        for model in models[:-1]:
            model.merge_adapter()
        # The last rank exports, and gathers from the others' memory.
        peers = {
            each[-1].data_ptr(): each for each in zip(*(one.parameters() for one in models), strict=True)
        }

        def all_gather(tensor, dim, groups):
            return torch.cat(peers[tensor.data_ptr()], dim)

        monkeypatch.setattr(vllm.xm, "all_gather", all_gather, raising=False)
        monkeypatch.setattr(vllm.torch_xla, "sync", lambda: None, raising=False)
        monkeypatch.setattr(vllm, "get_tensor_model_parallel_group", lambda as_list: [list(range(tp))])
        torch.testing.assert_close(vllm.get_original_merged_weights_for_vllm(models[-1]), expected)
