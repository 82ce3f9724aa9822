"""Real lazy tensors, on torch-xla's CPU device. docs/migration.md has the commands for its environment."""

import pytest

import neuronpar as npar
from neuronpar import Megatron, Neuron
from neuronpar.live import fill
from tests.live.helpers import assert_same

torch_xla = pytest.importorskip("torch_xla")
pytestmark = pytest.mark.torch

import torch  # noqa: E402

LAYOUT = Neuron(fuse_qkv=True)


def module_like(shard, device):
    """Parameters full of NaN under the names of `shard`, and tied as there."""
    root, made = torch.nn.Module(), {}
    for name, tensor in shard.items():
        *path, key = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        new = torch.nn.Parameter(torch.full(tensor.shape, torch.nan, dtype=tensor.dtype, device=device))
        module.register_parameter(key, made.setdefault(id(tensor), new))
    return root


def on_host(model):
    torch_xla.sync()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("start", ["xla", "meta"])
@pytest.mark.parametrize("buffer", [4000, 1 << 20])
def test_load_check_save_and_sync(tiny_checkpoint, tmp_path, monkeypatch, start, buffer):
    monkeypatch.setattr(fill, "HOST_BUFFER", buffer)
    first, second = (tiny_checkpoint(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    shard = npar.load_shard(first, LAYOUT, framework="torch")
    model = module_like(shard, start)
    npar.load_into(model, first, LAYOUT, device="xla")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.device.type == "xla"
    assert_same(on_host(model), shard)

    npar.Sync((npar.load_shard(second, Megatron()), Megatron()), (model, LAYOUT), second)()
    assert npar.verify_shards(model, second, LAYOUT)
    assert_same(on_host(model), npar.load_shard(second, LAYOUT, framework="torch"))

    with torch.no_grad():  # left pending, as an optimizer's step may be
        for parameter in model.parameters():
            parameter.neg_()
    npar.save_shard(model, tmp_path / "saved", LAYOUT, config=second, to="hf", fsync=False)
    negated = {name: -tensor for name, tensor in npar.load_shard(second, framework="torch").items()}
    assert_same(npar.load_shard(tmp_path / "saved", framework="torch"), negated)
