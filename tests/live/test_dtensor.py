"""FSDP2 and torch's tensor parallelism. The oracle is torch's own `full_tensor`."""

import shutil

import pytest

import neuronpar as npar
from neuronpar import Megatron, Neuron, Rank
from tests.live.helpers import NORM, K, assert_same, blank, converted, files_of
from tests.support.ranks import TRANSFORMERS, run_on_ranks

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from safetensors.torch import load_file  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # noqa: E402

IDS = torch.arange(12).reshape(2, 6)


def gathered(state):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in state.items()}


def sharded(folder, mesh, tensor_parallel):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder))
    for layer in model.model.layers:
        if tensor_parallel:
            plan = {
                "gate_proj": ColwiseParallel(),
                "up_proj": ColwiseParallel(),
                "down_proj": RowwiseParallel(),
            }
            parallelize_module(layer.mlp, mesh["tp"], plan)
            fully_shard(layer.mlp, mesh=mesh["dp"])
        fully_shard(layer, mesh=mesh["dp"] if tensor_parallel else mesh)
    return fully_shard(model, mesh=mesh["dp"] if tensor_parallel else mesh)


def _check(first, second, out):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    line = init_device_mesh("cpu", (4,))
    for i, model in enumerate(
        [sharded(first, line, False), sharded(first, mesh, False), sharded(first, mesh, True)]
    ):
        for folder in (first, second):  # the second time, after a forward pass has gathered some parameters
            npar.load_into(model, folder)
            plain = transformers.LlamaForCausalLM.from_pretrained(folder)
            assert_same(gathered(model.state_dict()), plain.state_dict())
            with torch.no_grad():
                torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert npar.verify_shards(model, second) and not npar.verify_shards(model, first)
        npar.save_shard(model, out / f"hf{i}", config=second, fsync=False)
        npar.save_shard(model, out / f"megatron{i}", config=second, to=Megatron(tp=2), fsync=False)

        at = Neuron(tp=2), Rank(torch.distributed.get_rank() % 2)
        shard = blank(npar.load_shard(second, *at))
        npar.Sync(model, (shard, *at))()
        assert_same(shard, npar.load_shard(second, *at))
        npar.Sync((npar.load_shard(first, *at), *at), model)()
        assert npar.verify_shards(model, first)

    stored = load_file(first / "model.safetensors")
    for placements in ([Shard(0), Shard(0)], [Shard(-1), Shard(0)], [Replicate(), Shard(-1)]):
        state = {name: distribute_tensor(torch.zeros_like(t), mesh, placements) for name, t in stored.items()}
        npar.load_into(state, first)
        assert_same(gathered(state), stored)
    if torch.distributed.get_rank() == 3:
        state[K].to_local()[0, 0] += 1
    assert [(found.name, found.kind) for found in npar.verify_shards(state, first).differences] == [
        (K, "replicas")
    ]
    with pytest.raises(npar.LayoutError, match=f"{NORM} .is placed as Partial"):
        npar.load_into(state | {NORM: DTensor.from_local(stored[NORM], line, [Partial()])}, first)


def test_placements_stand_in_for_a_layout(tiny_checkpoint, tmp_path):
    # Neither the vocabulary nor a tensor-parallel half of the MLP divides evenly over the ranks.
    sizes = {"dtype": "fp32", "vocab_size": 90, "intermediate_size": 46, "tie_word_embeddings": True}
    first, second = (tiny_checkpoint(seed=seed, **sizes) for seed in (0, 1))
    run_on_ranks(_check, 4, first, second, tmp_path, preload=TRANSFORMERS)
    for name, layout in (("hf", "hf"), ("megatron", Megatron(tp=2))):
        expected = converted(second, tmp_path / name, layout)
        saved = [files_of(tmp_path / f"{name}{i}") for i in range(3)]
        assert all(files.pop("generation_config.json") for files in saved)  # the live model's
        assert saved == [expected] * 3


def _own_file_only(model, folder):
    import torch.distributed.checkpoint as dcp

    mesh, rank = init_device_mesh("cpu", (2,)), torch.distributed.get_rank()
    saved, loaded = sharded(model, mesh, False), sharded(model, mesh, False)
    npar.load_into(saved, model)
    dcp.save(saved.state_dict(), checkpoint_id=folder / "all")
    shutil.copytree(folder / "all", folder / str(rank), ignore=shutil.ignore_patterns(f"__{1 - rank}_*"))
    npar.load_into(loaded, folder / str(rank))
    assert_same(gathered(loaded.state_dict()), gathered(saved.state_dict()))


def test_a_rank_opens_only_the_chunks_of_its_own_rows(tiny_checkpoint, tmp_path):
    run_on_ranks(_own_file_only, 2, tiny_checkpoint(), tmp_path, preload=TRANSFORMERS)
