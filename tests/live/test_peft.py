"""PEFT models in a trainer. The oracles are PEFT's own save_pretrained, from_pretrained and merge_and_unload."""

import copy
import json

import pytest

import neuronpar as npar
from neuronpar import Megatron, Rank
from tests.live.helpers import assert_same, blank
from tests.support.peft_models import CASES, IDS, QV, base, settings, wrapped
from tests.support.ranks import TRANSFORMERS, run_on_ranks

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore:the model's head is no longer"),
]

from safetensors.torch import load_file  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

every_case = pytest.mark.parametrize("case", CASES)


def step(model):
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=1.0)
    for _ in range(2):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def assert_computes_as(model, other):
    torch.testing.assert_close(logits(model), logits(other), atol=2e-5, rtol=1e-4)


@every_case
def test_the_adapter_is_saved_as_peft_saves_it(case, tmp_path, out):
    model = step(wrapped(case))
    model.save_pretrained(tmp_path)
    npar.save_shard(model, out, fsync=False)
    assert_same(*(load_file(one / "adapter_model.safetensors") for one in (out, tmp_path)))
    ours, theirs = (json.loads((one / "adapter_config.json").read_text()) for one in (out, tmp_path))
    for key in ("target_modules", "target_parameters"):
        assert set(ours.pop(key) or ()) == set(theirs.pop(key) or ())
    assert ours == theirs
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(case), out)), logits(model))


@every_case
def test_the_merged_model_computes_the_same_and_the_trainers_is_untouched(case, tmp_path, out):
    model = step(wrapped(case))
    before = copy.deepcopy(model.state_dict())
    npar.save_shard(model, out, merge_adapter=True, fsync=False)
    assert_same(model.state_dict(), before)
    assert_computes_as(transformers.AutoModelForCausalLM.from_pretrained(out).eval(), model)
    base(case).save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    npar.convert(tmp_path / "base", tmp_path / "merged", merge_adapter=tmp_path / "adapter", fsync=False)
    assert npar.verify(out, tmp_path / "merged")


@pytest.mark.parametrize("case", ["plain", "patterns", "dora", "transposed", "fused", "experts"])
def test_the_merged_weights_are_pefts(case):
    model, target = step(wrapped(case)), base(case, seed=1)
    with npar.Sync(model, target) as sync:
        sync()
        assert sync.verify()
    torch.testing.assert_close(
        target.state_dict(), model.merge_and_unload().state_dict(), atol=1e-7, rtol=1e-6
    )


@every_case
def test_a_model_fills_the_base_and_an_adapter_the_adapter(case, tmp_path):
    trained = step(wrapped(case))
    base(case).save_pretrained(tmp_path / "base")
    trained.save_pretrained(tmp_path / "adapter")
    model = wrapped(case, seed=1)
    if CASES[case][1].keys() & {"use_dora", "trainable_token_indices"}:
        with pytest.warns(npar.CheckpointWarning, match="load the base first"):
            npar.load_into(model, tmp_path / "base")
    else:
        npar.load_into(model, tmp_path / "base")
        if case != "biases":  # whose first values are random
            assert_computes_as(model, base(case))
    assert not npar.verify_shards(model, tmp_path / "adapter")
    npar.load_into(model, tmp_path / "adapter")
    assert torch.equal(logits(model), logits(trained))
    assert npar.verify_shards(model, tmp_path / "adapter")


@pytest.mark.parametrize("case", list(CASES))
def test_a_whole_state_dict_fills_the_base_and_the_adapter(case, tmp_path):
    model = step(wrapped(case))
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    npar.load_into(other := wrapped(case, seed=1), tmp_path / "whole.pt")
    assert_same(other.state_dict(), model.state_dict())
    before = copy.deepcopy((narrow := wrapped(case, seed=1, r=2, lora_alpha=5)).state_dict())
    with pytest.raises(npar.LayoutError, match="misshapen"):
        npar.load_into(narrow, tmp_path / "whole.pt")
    assert_same(narrow.state_dict(), before)


def test_loading_the_base_again_keeps_what_was_trained(tmp_path):
    base("saved modules").save_pretrained(tmp_path)
    model = step(wrapped("saved modules"))
    expected = logits(model)
    npar.load_into(model, tmp_path)
    assert torch.equal(logits(model), expected)


def test_a_model_on_the_meta_device_starts_as_its_base(tmp_path):
    base("saved modules").save_pretrained(tmp_path)
    with torch.device("meta"):
        model = wrapped("saved modules")
    npar.load_into(model, tmp_path)
    assert not any(one.is_meta for one in model.parameters())
    assert_computes_as(model, base("saved modules"))
    assert not torch.equal(logits(model), logits(step(model)))


@every_case
def test_a_target_with_an_adapter_gets_only_that(case):
    model, target = wrapped(case), wrapped(case)
    frozen = next(one for name, one in target.named_parameters() if not one.requires_grad and one.ndim == 2)
    with npar.Sync(model, target) as sync:
        step(model)
        sync()
        assert torch.equal(logits(target), logits(model)) and sync.verify()
        frozen.data.fill_(7)
        sync()
        assert (frozen == 7).all()


def test_every_call_merges_the_adapter_as_it_then_is():
    model, target = wrapped("plain"), base("plain", seed=1)
    with npar.Sync(model, target) as sync:
        for _ in range(2):
            step(model)
            sync()
            assert_computes_as(target, model)
        with model.disable_adapter():
            sync()
        assert_same(target.state_dict(), base("plain").state_dict())
        model.merge_adapter()
        sync()
        assert_computes_as(target, model)


def test_a_function_gets_the_merged_weights_rounded_once():
    model, received = step(wrapped("plain")), {}
    for one in model.parameters():
        one.data = one.data if one.requires_grad else one.data.bfloat16()
    npar.Sync(model, lambda weights: received.update(weights))()
    expected = model.float().merge_and_unload().bfloat16().state_dict()
    assert received.keys() == expected.keys()
    assert sum((received[name] != expected[name]).sum() for name in expected) < 5  # sums in another order


def test_transformers_own_adapters_and_other_kinds(tmp_path, out):
    model = base("plain")
    model.add_adapter(settings("plain"))
    step(model).save_pretrained(tmp_path)
    npar.save_shard(model, out, fsync=False)
    assert npar.verify(out, tmp_path)
    npar.Sync(model, target := base("plain", seed=1))()
    assert_computes_as(target, model)

    model = step(peft.get_peft_model(base("plain"), peft.IA3Config(task_type="CAUSAL_LM")))
    npar.save_shard(model, tmp_path / "ia3", fsync=False)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base("plain"), tmp_path / "ia3")), logits(model))
    with pytest.raises(npar.CheckpointError, match="only LORA is merged"):
        npar.Sync(model, target)


def test_only_the_active_adapter_counts(out):
    model = wrapped("plain")
    model.add_adapter("second", settings("patterns"))
    model.set_adapter("second")
    with pytest.warns(npar.CheckpointWarning, match="second, is saved, and not default"):
        npar.save_shard(step(model), out, fsync=False)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base("plain"), out)), logits(model))
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(npar.LayoutError, match="2 active adapters"):
        npar.Sync(model, base("plain"))


def test_what_would_give_other_weights_is_refused(tmp_path):
    model = step(wrapped("plain"))
    model.save_pretrained(tmp_path)
    with pytest.raises(npar.LayoutError, match="lora_alpha 10 against 5"):
        npar.load_into(wrapped("plain", lora_alpha=5), tmp_path)
    with pytest.raises(npar.LayoutError, match="lora_alpha 10 against 5"):
        npar.Sync(model, wrapped("plain", lora_alpha=5))
    with pytest.raises(npar.LayoutError, match=r"misshapen: .*lora_A"):
        npar.load_into(wrapped("plain", r=2), tmp_path)
    with pytest.raises(npar.CheckpointError, match="Wrap the model with PEFT"):
        npar.load_into(base("plain"), tmp_path)
    shared = {
        name.replace(".base_layer", ""): one for name, one in model.get_base_model().state_dict().items()
    }
    with pytest.raises(npar.SyncError, match="overlaps the source's"):
        npar.Sync(model, {name: one for name, one in shared.items() if "lora_" not in name})
    with pytest.raises(npar.LayoutError, match=r"tied|shares memory"):
        npar.Sync(wrapped("tied head"), base("tied head"))
    model.merge_adapter()
    with pytest.raises(npar.LayoutError, match="unmerge_adapter"):
        npar.load_into(model, tmp_path)


def test_tied_factors_stay_tied_and_take_no_others(tmp_path):
    base("tied factors").save_pretrained(tmp_path / "base")
    with torch.device("meta"):
        model = wrapped("tied factors")
    npar.load_into(model, tmp_path / "base")
    assert_computes_as(model, base("tied factors"))
    embedding, head = step(model).get_input_embeddings(), model.get_output_embeddings()
    assert torch.equal(head.lora_B.default.weight, embedding.lora_embedding_A.default.T)

    apart = step(wrapped("tied head", target_modules=["embed_tokens", "lm_head", *QV]))
    apart.save_pretrained(tmp_path / "apart")
    with pytest.raises(npar.LayoutError, match="without ensure_weight_tying"):
        npar.load_into(model, tmp_path / "apart")
    with pytest.raises(npar.LayoutError, match="one tensor for"):
        npar.Sync(apart, model)
    with pytest.raises(npar.LayoutError, match="tie_word_embeddings=False"):
        npar.Sync(apart, base("tied head"))


def test_a_model_with_no_embedding_loads_its_adapter(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    lora = peft.LoraConfig(target_modules=["convolution"], init_lora_weights=False)
    trained, model = (peft.get_peft_model(transformers.ResNetModel(config), lora) for _ in range(2))
    trained.save_pretrained(tmp_path)
    npar.load_into(model, tmp_path)
    assert_same(*map(peft.get_peft_model_state_dict, (model, trained)))


def test_what_an_adapter_does_not_carry_is_said(tmp_path, out):
    model = wrapped("plain")
    model.get_base_model().model.norm.requires_grad_(True)
    with pytest.warns(npar.CheckpointWarning, match="model.norm.weight are not frozen"):
        npar.save_shard(model, out, fsync=False)
    with pytest.warns(npar.CheckpointWarning, match="model.norm.weight are not frozen"):
        npar.Sync(model, wrapped("plain"))

    pissa = wrapped("plain", init_lora_weights="pissa")
    with pytest.warns(npar.CheckpointWarning, match="pissa changes the base"):
        npar.Sync(pissa, wrapped("plain"))
    with pytest.warns(npar.CheckpointWarning, match="pissa changes the base"):
        npar.load_into(pissa, out)
    base("plain").save_pretrained(tmp_path / "base")
    with pytest.warns(npar.CheckpointWarning, match="has replaced that base"):
        npar.load_into(pissa, tmp_path / "base")


def _start_on_the_meta_device(mesh, src, seed):
    with torch.device("meta"):
        model = wrapped("plain")
    fully_shard(model, mesh=mesh)
    torch.manual_seed(seed)
    npar.load_into(model, src)
    rows = torch.cat([one.full_tensor()[:, :8] for name, one in model.named_parameters() if "lora_A" in name])
    assert len(rows.unique(dim=0)) == len(rows)
    assert_computes_as(model, base("plain"))
    return rows


def _under_fsdp(folder):
    mesh, rank = init_device_mesh("cpu", (2,)), torch.distributed.get_rank()
    for case in ("plain", "dora", "experts", "saved modules"):
        trained, here = step(wrapped(case)), folder / case
        if rank == 0:
            base(case).save_pretrained(here / "base")
            trained.save_pretrained(here / "adapter")
        torch.distributed.barrier()
        model = wrapped(case, seed=1)
        for layer in model.get_base_model().model.layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
        npar.load_into(model, here / "base")
        npar.load_into(model, here / "adapter")
        assert_computes_as(model, trained)
        npar.save_shard(model, here / "saved", fsync=False)
        npar.save_shard(model, here / "merged", merge_adapter=True, async_save=True, fsync=False).result()
        assert npar.verify(here / "saved", here / "adapter")
        assert_computes_as(transformers.AutoModelForCausalLM.from_pretrained(here / "merged"), trained)

        at = Megatron(tp=2), Rank(tp=rank)
        shard = blank(expected := npar.load_shard(here / "merged", *at))
        with npar.Sync(model, (shard, *at), delta=True, bucket_size=512) as sync:
            sync()
            assert_same(shard, expected)
            for one in model.parameters():
                one.data.to_local().mul_(0.5 if one.requires_grad else 1)
            sync()
            assert sync.verify() and not npar.verify_shards(shard, here / "merged", *at)
        npar.load_into(model, here / "adapter")
        target = wrapped(case) if rank else None
        npar.Sync(model, target)()
        assert not rank or torch.equal(logits(target), logits(trained))
    assert torch.equal(*(_start_on_the_meta_device(mesh, folder / "plain/base", seed) for seed in (0, rank)))


def test_under_fsdp(tmp_path):
    run_on_ranks(_under_fsdp, 2, tmp_path, preload=TRANSFORMERS)
