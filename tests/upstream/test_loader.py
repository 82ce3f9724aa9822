"""The patched loader beside the stock one."""

import gc
import json
import re
import warnings
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pytest
import torch
from neuronx_distributed.parallel_layers import layers

import neuronpar
from neuronpar import CheckpointError, CheckpointWarning
from neuronpar.compat.patch import hook
from neuronpar.compat.patch.targets import LOADER
from tests.upstream.loading import (
    differing,
    divide,
    make,
    model_class,
    own_tensors,
    save,
    training,
    whole,
)
from tests.upstream.loading import load as stock

pytestmark = pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(autouse=True, scope="module")
def quick():
    """Only the loader is patched here, and stock's collections of garbage skip what has been imported."""
    model_class("LlamaForCausalLM")
    gc.freeze()
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(hook, "SUBJECTS", (LOADER,))
        yield
    gc.unfreeze()


def patched(*args, **options):
    with neuronpar.patch() as report:
        assert report.swapped, report
        return stock(*args, **options)


def assert_as_stock(*args, **options):
    (ours, our_info), (theirs, their_info) = patched(*args, **options), stock(*args, **options)
    assert differing(own_tensors(ours), own_tensors(theirs)) == []
    for key in ("unexpected_keys", "mismatched_keys", "error_msgs"):
        assert sorted(our_info[key]) == sorted(their_info[key])
    return ours, theirs


def attributes(model):
    return {
        name: (p.requires_grad, {key: value for key, value in vars(p).items() if key != "_is_hf_initialized"})
        for name, p in model.named_parameters(remove_duplicate=False)
    }


@pytest.mark.parametrize(
    ("place", "trn", "sizes"),
    [
        ({}, {}, {}),
        ({"tp": 2, "tp_rank": 1}, {"fuse_qkv": True}, {"num_key_value_heads": 4}),
        ({"tp": 4, "tp_rank": 2}, {}, {}),
        ({"tp": 4, "tp_rank": 1}, {"fuse_qkv": True}, {}),
        ({"tp": 2, "tp_rank": 1, "pp": 2, "pp_rank": 1}, {}, {}),
        ({"tp": 2, "tp_rank": 1}, {}, {"tie_word_embeddings": True}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_is_as_stock_leaves_it(tmp_path, world, place, trn, sizes, dtype):
    make(tmp_path, **sizes)
    world.become(**place)
    ours, theirs = assert_as_stock(
        tmp_path, trn={"sequence_parallel_enabled": True, **trn}, torch_dtype=dtype
    )
    assert attributes(ours) == attributes(theirs)
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    describe = training("transformations_utils").create_parameter_metadata
    assert describe(ours) == describe(theirs)
    assert (ours.config.to_dict(), ours.training) == (theirs.config.to_dict(), False)
    loaded = {name: tensor.clone() for name, tensor in own_tensors(ours).items()}
    ours.init_weights()
    assert differing(own_tensors(ours), loaded) == []


def test_subfolder_and_variant(tmp_path, world):
    make(tmp_path, hidden_size=8)
    tensors = make(tmp_path / "inner")
    save(tmp_path / "inner", {name: -tensor for name, tensor in tensors.items()}, "model.negated.safetensors")
    ours, _ = assert_as_stock(tmp_path, subfolder="inner", variant="negated")
    assert ours.lm_head.weight.equal(-tensors[HEAD])


def test_a_revision_in_the_hub_cache(tmp_path):
    repository = tmp_path / "models--me--tiny"
    for revision, commit, layer_count in (("main", "a" * 40, 1), ("deeper", "b" * 40, 3)):
        tensors = make(repository / "blobs" / commit, num_hidden_layers=layer_count)
        divide(repository / "blobs" / commit, lambda name: "up_proj" in name and ".0." in name)
        for folder in (repository / "refs", repository / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        for blob in (repository / "blobs" / commit).iterdir():
            (repository / "snapshots" / commit / blob.name).symlink_to(blob)
    ours, _ = patched("me/tiny", revision="deeper", cache_dir=tmp_path, local_files_only=True)
    assert differing(whole(ours), tensors) == []


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files(tmp_path, world, zipped, recwarn):
    torch.save(make(tmp_path), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (tmp_path / "model.safetensors").unlink()
    world.become(tp=2, tp_rank=1)
    assert_as_stock(tmp_path)
    assert not any("slower loader" in str(warning.message) for warning in recwarn)


def test_a_headless_model_from_a_causal_checkpoint(tmp_path):
    tensors = make(tmp_path)
    ours, info = patched(tmp_path, "LlamaModel")
    del tensors[HEAD]
    assert differing({f"model.{name}": tensor for name, tensor in whole(ours).items()}, tensors) == []
    assert (info["missing_keys"], info["unexpected_keys"]) == ([], [HEAD])
    assert sorted(stock(tmp_path, "LlamaModel")[1]["unexpected_keys"]) == [HEAD]


def test_a_causal_model_from_a_headless_checkpoint(tmp_path):
    tensors = make(tmp_path)
    del tensors[HEAD]
    save(tmp_path, {name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    with pytest.warns(CheckpointWarning, match=f"lacks.*{HEAD}"):
        ours, info = patched(tmp_path)
    assert differing(whole(ours), {**tensors, HEAD: ours.lm_head.weight.data}) == []
    assert info["missing_keys"] == stock(tmp_path)[1]["missing_keys"] == [HEAD]


@pytest.mark.parametrize("dropped", [None, HEAD, EMBEDDING])
def test_a_config_that_ties(tmp_path, dropped):
    tensors = make(tmp_path)
    save(tmp_path, {name: tensor for name, tensor in tensors.items() if name != dropped})
    if dropped == EMBEDDING:  # stock loads neither, and says nothing
        ours, _ = patched(tmp_path, tie_word_embeddings=True)
    else:
        ours, _ = assert_as_stock(tmp_path, tie_word_embeddings=True)
    kept = tensors[HEAD if dropped == EMBEDDING else EMBEDDING]
    assert ours.lm_head.weight.equal(kept) and ours.model.embed_tokens.weight.equal(kept)


def test_unexpected_tensors(tmp_path):
    extra = {
        "value_head.weight": torch.ones(3),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2),
    }
    save(tmp_path, make(tmp_path) | extra)
    with pytest.warns(CheckpointWarning, match=r"no place.*: value_head.weight$"):
        assert_as_stock(tmp_path)


def test_biases_that_the_model_drops_are_reported(tmp_path):
    make(tmp_path, mlp_bias=True)
    with pytest.warns(CheckpointWarning, match="no place.*down_proj.bias"):
        assert len(patched(tmp_path)[1]["unexpected_keys"]) == 6


def test_missing_tensors_are_listed_as_stock_lists_them(tmp_path):
    absent = [HEAD, "model.layers.1.mlp.down_proj.weight", "model.norm.weight"]
    save(tmp_path, {name: tensor for name, tensor in make(tmp_path).items() if name not in absent})
    with pytest.warns(CheckpointWarning, match="lacks"):
        assert patched(tmp_path)[1]["missing_keys"] == stock(tmp_path)[1]["missing_keys"] == absent


@pytest.mark.parametrize(("cls", "pp"), [("LlamaForCausalLM", 2), ("GraniteForCausalLM", 1)])
def test_missing_tensors_start_as_one_model_however_ranks_are_seeded(tmp_path, world, cls, pp):
    warnings.filterwarnings("ignore", ".* lacks tensors")
    tensors = make(tmp_path / "partial", initializer_range=0.5)
    config = {
        "config": training("granite.modeling_granite").GraniteConfig.from_pretrained(tmp_path / "partial")
    }
    absent = [name for name in tensors if re.search("embed|head|k_proj|up_proj|input_layernorm", name)]
    save(tmp_path / "partial", {name: tensor for name, tensor in tensors.items() if name not in absent})
    model, info = patched(tmp_path / "partial", cls, **config)
    first = whole(model)
    assert sorted(differing(first, tensors)) == info["missing_keys"] == sorted(absent)
    for name in absent:
        assert first[name].eq(1).all() if "norm" in name else 0.4 < first[name].std() < 0.6
    assert not first[HEAD].equal(first[EMBEDDING])
    make(tmp_path / "complete")
    save(tmp_path / "complete", {name: tensor.clone() for name, tensor in first.items()})
    for tp_rank, pp_rank in product(range(4), range(pp)):
        world.become(tp=4, tp_rank=tp_rank, pp=pp, pp_rank=pp_rank)
        generator = torch.manual_seed(world.rank).get_state()
        ours, _ = patched(tmp_path / "partial", cls, **config)
        assert torch.get_rng_state().equal(generator)
        assert differing(own_tensors(ours), own_tensors(stock(tmp_path / "complete", cls, **config)[0])) == []


def test_mismatched_sizes(tmp_path, world):
    tensors = make(tmp_path)
    for load in (stock, patched):
        with pytest.raises(RuntimeError, match=r"(?s)size mismatch.*ignore_mismatched_sizes"):
            load(tmp_path, vocab_size=40)
    options = {"vocab_size": 40, "ignore_mismatched_sizes": True}
    with pytest.warns(CheckpointWarning, match=r"lm_head.weight is \[32, 16\], not \[40, 16\]"):
        ours, info = patched(tmp_path, **options)
    assert sorted(info["mismatched_keys"]) == sorted(stock(tmp_path, **options)[1]["mismatched_keys"])
    assert differing(whole(ours), tensors) == [EMBEDDING, HEAD]
    assert 0.015 < ours.lm_head.weight.std() < 0.025

    # Stock compares a rank's shapes with the whole ones, and so discards every tensor that is cut.
    world.become(tp=2, tp_rank=1)
    with pytest.warns(CheckpointWarning, match="other shapes"):
        ours, _ = patched(tmp_path, **options)
    assert differing(own_tensors(ours), own_tensors(stock(tmp_path)[0])) == [EMBEDDING, HEAD]
    assert differing(own_tensors(stock(tmp_path, ignore_mismatched_sizes=True)[0]), own_tensors(ours))[2:]


@pytest.mark.parametrize(
    ("place", "trn", "sizes", "start"),
    [
        ({"pp": 2}, {}, {}, "layers.1.input_layernorm"),
        ({}, {}, {"num_hidden_layers": 12}, "layers.10.mlp.up_proj"),
        ({}, {"fuse_qkv": True}, {"num_key_value_heads": 4}, "layers.0.self_attn.o_proj"),
        ({"tp": 4, "tp_rank": 1}, {}, {}, "layers.1.input_layernorm"),
    ],
    ids=["pipeline", "between gate and up", "after k", "copied KV heads"],
)
def test_several_files_that_stock_gets_wrong(tmp_path, world, place, trn, sizes, start):
    # Negated between the loads, so that memory which is left unwritten cannot hold the right values.
    tensors = make(tmp_path, **sizes)
    world.become(**place)
    negated = {name: -t for name, t in own_tensors(stock(tmp_path, trn=trn)[0]).items()}
    save(tmp_path, {name: -tensor for name, tensor in tensors.items()})
    divide(tmp_path, lambda name: start in name)
    if trn or world.tp > 1:
        with pytest.raises(KeyError):
            stock(tmp_path, trn=trn)
    else:
        assert differing(own_tensors(stock(tmp_path, trn=trn)[0]), negated)
    assert differing(own_tensors(patched(tmp_path, trn=trn)[0]), negated) == []


def test_the_index_decides_between_two_files(tmp_path):
    tensors = make(tmp_path)
    divide(tmp_path, lambda name: name == "model.norm.weight")
    stale = {"model.norm.weight": tensors["model.norm.weight"], HEAD: -tensors[HEAD]}
    save(tmp_path, stale, "model-00001.safetensors")
    assert differing(whole(patched(tmp_path)[0]), tensors) == []


def test_no_dtype_is_warned_of_only_with_tensor_parallelism(tmp_path, world):
    make(tmp_path)
    patched(tmp_path, torch_dtype=None)
    world.become(tp=2)
    with pytest.warns(CheckpointWarning, match="dtype=torch.float32") as caught:
        assert_as_stock(tmp_path, torch_dtype=None)
    assert sum(warning.category is CheckpointWarning for warning in caught) == 1


def resident():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.parametrize("fuse_qkv", [False, True])
def test_other_stages_take_no_memory(tmp_path, world, fuse_qkv):
    # The matrices are too large for the allocator to take from memory that it has used before.
    make(tmp_path)
    save(tmp_path, {"model.norm.weight": torch.ones(4096)})
    sizes = {"hidden_size": 4096, "head_dim": 4096, "intermediate_size": 8192, "num_key_value_heads": 1}
    world.become(tp=2, pp=2)

    class Empty(model_class("LlamaForCausalLM")):
        parameters_for_current_stage = frozenset(["model.norm.weight"])

    before = resident()
    model, _ = patched(tmp_path, Empty, {"fuse_qkv": fuse_qkv}, **sizes)
    assert sum(p.nbytes for p in model.parameters()) > 1 << 30
    assert resident() - before < 50 << 20


def test_an_nxd_with_other_private_names(tmp_path, world, monkeypatch):
    warnings.filterwarnings("ignore", ".* lacks tensors")
    tensors = make(tmp_path, initializer_range=0.5)
    save(tmp_path, {name: tensor for name, tensor in tensors.items() if name != HEAD})
    for layer in (layers.BaseParallelLinear, layers.ParallelEmbedding):
        monkeypatch.setattr(layer, "init_weight_cpu", lambda self: None)
    monkeypatch.delattr(layers, "_initialize_parameter_cpu")
    monkeypatch.delattr(layers.BaseParallelLinear, "_init_weight")
    loaded = whole(patched(tmp_path)[0])
    assert differing(loaded, tensors) == [HEAD]
    assert 0.4 < loaded[HEAD].std() < 0.6


def test_nothing_stays_replaced_after_a_failure(tmp_path):
    with pytest.raises(OSError):
        patched(tmp_path)
    assert layers.ColumnParallelLinear(8, 8, init_method=torch.nn.init.ones_).weight.eq(1).all()


def customized():
    """A Llama whose spec doubles the MLP's input weights, with an embedding that no checkpoint has."""
    specs = training("transformations_utils")

    @dataclass
    class Doubling(specs.FusedLinearsSpec):
        def _adapt_state_dict(self, module, *args, **options):
            state, name = super()._adapt_state_dict(module, *args, **options), f"{module}.gate_up_proj.weight"
            if name in state:
                state[name] = 2 * state[name]
            return state

    class LlamaForCausalLM(model_class("LlamaForCausalLM")):
        def __init__(self, config, trn_config):
            super().__init__(config, trn_config)
            self.extra = layers.ParallelEmbedding(8, 4, init_method=lambda weight: weight.data.fill_(0.25))
            for layer in self.model.layers:
                layer.mlp.specs.specs[0].__class__ = Doubling

    return LlamaForCausalLM


@pytest.mark.parametrize("pp", [1, 2])
def test_a_spec_of_the_users_own_is_handed_back(tmp_path, world, pp):
    make(tmp_path)
    world.become(tp=2, tp_rank=1, pp=pp, pp_rank=pp - 1)
    plain = own_tensors(stock(tmp_path)[0])
    expected = {name: 2 * t if "gate_up" in name else t for name, t in plain.items()}
    divide(tmp_path, lambda name: name == "model.norm.weight")
    with pytest.warns(CheckpointWarning, match="spec of its own, Doubling"):
        ours, _ = patched(tmp_path, customized())
    assert differing(own_tensors(ours), {**expected, "extra.weight": torch.full((4, 4), 0.25)}) == []


def test_a_loading_hook_is_handed_back(tmp_path):
    class LlamaForCausalLM(model_class("LlamaForCausalLM")):
        def __init__(self, config, trn_config):
            super().__init__(config, trn_config)
            self._register_load_state_dict_pre_hook(lambda state, *_: state.update({HEAD: -state[HEAD]}))

    tensors = make(tmp_path)
    with pytest.warns(CheckpointWarning, match="its own way"):
        ours, _ = assert_as_stock(tmp_path, LlamaForCausalLM)
    assert ours.lm_head.weight.equal(-tensors[HEAD])


def test_a_subclass_with_its_own_loader_gets_initialized_layers(tmp_path):
    class LlamaForCausalLM(customized()):
        @classmethod
        def _load_pretrained_model(cls, model, *args, **options):
            return model, [], [], [], []

    make(tmp_path)
    assert patched(tmp_path, LlamaForCausalLM)[0].extra.weight.eq(0.25).all()


@pytest.mark.parametrize(
    "layout", [neuronpar.Neuron(tp=2, pp=2), neuronpar.Megatron(tp=2)], ids=lambda layout: layout.name
)
def test_shards_of_another_size(tmp_path, world, layout):
    make(tmp_path / "hf")
    neuronpar.convert(tmp_path / "hf", tmp_path / "run/inner", to=layout, dtype="bf16")
    config = json.loads((tmp_path / "run/inner/config.json").read_text())
    untyped = {key: value for key, value in config.items() if "dtype" not in key}
    (tmp_path / "run/inner/config.json").write_text(json.dumps(untyped))
    world.become(tp=4, tp_rank=3)
    with pytest.raises(OSError):
        stock(tmp_path / "run", subfolder="inner")
    ours, info = patched(tmp_path / "run", subfolder="inner", torch_dtype="auto")
    theirs, _ = stock(tmp_path / "hf", torch_dtype=torch.bfloat16)
    assert differing(own_tensors(ours), own_tensors(theirs)) == []
    assert {ours.config._name_or_path, ours.name_or_path, ours.model.name_or_path} == {str(tmp_path / "run")}
    assert not any(info.values())
    with pytest.raises(CheckpointError, match=r"Doubling.*neuronpar consolidate"):
        patched(tmp_path / "run/inner", customized())


def test_shards_with_a_padded_vocabulary_load_at_the_size_they_were_padded_for(tmp_path, world):
    tensors = make(tmp_path / "odd", vocab_size=29)
    neuronpar.convert(tmp_path / "odd", tmp_path / "shards", neuronpar.Neuron(tp=2, padded_vocab_size=32))
    world.become(tp=4, tp_rank=3)
    model, _ = patched(tmp_path / "shards")
    assert own_tensors(model)[HEAD].equal(torch.cat([tensors[HEAD][24:], torch.zeros(3, 16)]))
    world.become()
    assert own_tensors(patched(tmp_path / "shards", vocab_size=29)[0])[HEAD].equal(tensors[HEAD])


def test_shards_without_a_config_take_the_callers(tmp_path):
    tensors = make(tmp_path / "hf")
    neuronpar.convert(tmp_path / "hf", tmp_path / "shards", to=neuronpar.Neuron(tp=2))
    (tmp_path / "shards/config.json").unlink()
    assert differing(whole(patched(tmp_path / "shards", config=tmp_path / "hf")[0]), tensors) == []


def test_shards_whose_copies_should_not_differ_are_refused(tmp_path):
    make(tmp_path / "hf")
    neuronpar.convert(tmp_path / "hf", tmp_path / "shards", to=neuronpar.Neuron(tp=4, xser=False))
    path = tmp_path / "shards/shards/model/dp_rank_00_tp_rank_03_pp_rank_00.pt"
    rank = torch.load(path)
    rank["model.layers.0.self_attn.qkv_proj.weight_k"][0, 0] = float("nan")
    torch.save(rank, path)
    with pytest.raises(CheckpointError, match=r"copies of .*k_proj"):
        patched(tmp_path / "shards")
