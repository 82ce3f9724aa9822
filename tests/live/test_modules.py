"""Real modules, and tensors on another device, in one process."""

import pytest

import neuronpar as npar
from neuronpar import Megatron, Neuron, Rank
from neuronpar.live import fill
from neuronpar.models import families
from tests.live.helpers import NORM, K, assert_same, converted, files_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from tests.live.device import OnDevice, on_device, on_host  # noqa: E402

IDS = torch.arange(12).reshape(2, 6)


def build(folder, device="cpu", **changes):
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(folder, **changes)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("family", sorted(families()))
def test_a_meta_model_becomes_what_transformers_loads_and_is_saved_as_it(tiny_checkpoint, tmp_path, family):
    folder = tiny_checkpoint(family, dtype="fp32")
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model, theirs = build(folder, "meta"), pretrained(folder)
    npar.load_into(model, folder)
    assert_same(model.state_dict(), theirs.state_dict())
    assert torch.equal(model(IDS).logits, theirs(IDS).logits)
    assert npar.save_shard(model, tmp_path / "saved", fsync=False).complete
    assert npar.verify(folder, tmp_path / "saved")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_parameters_keep_their_ties_types_and_marks(tiny_checkpoint, device):
    folder = tiny_checkpoint(tie_word_embeddings=True, layout=Neuron(tp=2, pp=2))
    model = build(folder, device).float()
    model.lm_head.weight.partition_dim = 0
    model.model.norm.requires_grad_(False)
    before = list(model.parameters())
    npar.load_into(torch.nn.DataParallel(torch.compile(model)), folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.partition_dim == 0 and model.lm_head.weight.requires_grad
    assert not model.model.norm.weight.requires_grad
    assert all((a is b) == (device == "cpu") for a, b in zip(before, model.parameters(), strict=True))
    assert_same(
        model.state_dict(), pretrained(tiny_checkpoint(tie_word_embeddings=True)).float().state_dict()
    )


def test_meta_tensors(tiny_checkpoint, tmp_path):
    tied, untied = tiny_checkpoint(tie_word_embeddings=True), tiny_checkpoint()
    model = build(tied, "meta")
    with pytest.raises(npar.LayoutError, match="shares memory"):
        npar.load_into(model, untied)
    with pytest.raises(npar.LayoutError, match="has no values"):
        npar.save_shard(model, tmp_path / "saved")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))

    state = model.state_dict()
    npar.load_into(state, tied)
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    assert_same(state, npar.load_shard(tied, framework="torch"))

    model.register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(npar.CheckpointWarning, match="LlamaForCausalLM.mask are still on the meta device"):
        npar.load_into(model, tied)
    assert model.mask.is_meta


def test_a_computed_buffer_is_not_given_memory_that_nothing_fills(tiny_checkpoint):
    folder, name = tiny_checkpoint(), "model.layers.0.self_attn.rotary_emb.inv_freq"
    state = build(folder, "meta").state_dict() | {name: torch.ones(4, device="meta")}
    with pytest.warns(npar.CheckpointWarning, match=f"{name} are still on the meta device"):
        npar.load_into(state, folder)
    assert [key for key, tensor in state.items() if tensor.is_meta] == [name]


def test_computing_buffers_spares_ignored_parameters(tiny_checkpoint):
    folder = tiny_checkpoint()
    model = build(folder, "meta")
    model.score = torch.nn.Linear(2, 2)
    model.score.register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    before = model.score.weight.clone()
    with pytest.warns(npar.CheckpointWarning, match="Linear.mask"):
        npar.load_into(model, folder, ignore=["score.*"])
    assert torch.equal(model.score.weight, before)


def test_sync_follows_reallocated_parameters_and_buffers(tiny_checkpoint):
    folder = tiny_checkpoint()
    trainer, generator = pretrained(folder), build(folder, "meta")
    trainer.register_buffer("steps", torch.tensor(0))
    generator.register_buffer("steps", torch.tensor(0, device="meta"))
    with npar.Sync(trainer, generator) as sync:
        for _ in range(2):
            for parameter in trainer.parameters():
                parameter.data = parameter.data + 1
            trainer.steps = trainer.steps + 1
            sync()
            assert_same(generator.state_dict(), trainer.state_dict())


def test_autograd_sees_the_write(tiny_checkpoint):
    folder = tiny_checkpoint()
    model = build(folder)
    loss = model(IDS, labels=IDS).loss
    npar.load_into(model, folder)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_list_of_modules_is_megatrons_virtual_stages(tiny_checkpoint):
    folder, at = tiny_checkpoint(num_hidden_layers=4), (Megatron(pp=2, vpp=2), Rank(pp=1))
    shard = npar.load_shard(folder, *at, framework="torch")
    chunks = [
        {name[7:]: torch.zeros_like(tensor) for name, tensor in shard.items() if name.startswith(prefix)}
        for prefix in ("model0.", "model1.")
    ]
    npar.load_into(chunks, folder, *at)
    assert_same({f"model{i}.{name}": t for i, chunk in enumerate(chunks) for name, t in chunk.items()}, shard)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", Megatron()), ("mixtral", Neuron()), ("gpt_oss", npar.HuggingFace())],
    ids=str,
)
def test_another_device_goes_through_one_small_buffer(tiny_checkpoint, tmp_path, monkeypatch, family, layout):
    monkeypatch.setattr(fill, "HOST_BUFFER", 1000)
    folder = tiny_checkpoint(family)
    shard = npar.load_shard(folder, layout, dtype="fp32", framework="torch")
    state = on_device({name: torch.full_like(tensor, torch.nan) for name, tensor in shard.items()})
    OnDevice.uploads.clear()
    npar.load_into(state, folder, layout)
    assert_same(on_host(state), shard)
    addresses, sizes = zip(*OnDevice.uploads, strict=True)
    assert len(set(addresses)) == 1 and max(sizes) <= 1000
    assert sum(sizes) == sum(tensor.nbytes for tensor in shard.values())

    assert npar.verify_shards(state, folder, layout)
    expected = converted(folder, tmp_path / "converted", layout, dtype="bf16")
    npar.save_shard(state, tmp_path / "now", layout, config=folder, dtype="bf16")
    npar.save_shard(state, tmp_path / "later", layout, config=folder, dtype="bf16", async_save=True).result()
    assert files_of(tmp_path / "now") == files_of(tmp_path / "later") == expected

    whole = npar.load_shard(folder, framework="torch")
    target = on_device({name: torch.zeros_like(tensor) for name, tensor in whole.items()})
    npar.Sync((state, layout), target, folder)()
    assert_same(on_host(target), whole)


def test_a_subclass_that_loses_writes_is_an_error(tiny_checkpoint):
    class Quantized(OnDevice):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            return cls(result.values_.clone()) if func.is_view else result

    folder = tiny_checkpoint()
    state = npar.load_shard(folder, framework="torch")
    with pytest.raises(npar.LayoutError, match=f"{K} is a Quantized, which does not keep"):
        npar.load_into(state | {K: Quantized(torch.zeros_like(state[K]))}, folder)
    with pytest.raises(npar.LayoutError, match=f"{NORM} .*sparse"):
        npar.load_into(state | {NORM: state[NORM].to_sparse()}, folder)


def test_a_live_config_that_gives_the_same_shapes_another_meaning(tiny_checkpoint):
    folder = tiny_checkpoint()
    other = build(folder, num_attention_heads=8, num_key_value_heads=4, head_dim=4)
    for call in (
        lambda: npar.load_into(other, folder),
        lambda: npar.verify_shards(other, folder),
        lambda: npar.Sync(source=build(folder), target=other),
    ):
        with pytest.raises(npar.LayoutError, match="num_attention_heads 8 against 4"):
            call()
    with pytest.warns(npar.CheckpointWarning, match="model_type granite against llama"):
        npar.load_into(build(tiny_checkpoint("granite")), folder)


def test_a_save_keeps_the_generation_config_and_an_untied_head(tiny_checkpoint, out):
    model = build(tiny_checkpoint(tie_word_embeddings=True))
    model.generation_config.eos_token_id = [2, 7]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    with pytest.raises(npar.SyncError, match="set tie_word_embeddings=False"):
        npar.save_shard(model.state_dict(), out, config=model.config)
    with pytest.warns(npar.CheckpointWarning, match="tie_word_embeddings is saved as false"):
        npar.save_shard(model, out)
    saved = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert saved.generation_config.eos_token_id == [2, 7]
    assert torch.equal(saved.lm_head.weight, model.lm_head.weight)


def test_buffers_that_hold_garbage_are_pointed_out(tiny_checkpoint, recwarn):
    folder = tiny_checkpoint()
    model = build(folder).to(torch.bfloat16)
    npar.load_into(model, folder)
    assert not [one for one in recwarn if one.category is npar.CheckpointWarning]
    model.model.rotary_emb.inv_freq.zero_()
    with pytest.warns(npar.CheckpointWarning, match="inv_freq are not what the model computes"):
        npar.load_into(model, folder)
