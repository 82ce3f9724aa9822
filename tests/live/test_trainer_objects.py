"""A Neuron trainer's own model objects, and the copies that drift apart in them."""

from types import SimpleNamespace

import pytest

import neuronpar as npar
from neuronpar import Neuron, Rank
from tests.live.helpers import NORM, K, assert_same, converted, files_of, ranks_of
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
Q_NORM = "model.layers.0.self_attn.q_norm.weight"


def module_of(tensors, **attributes):
    """A tree of modules with these parameters."""
    import torch

    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for step in path:
            if step not in module._modules:
                module.add_module(step, torch.nn.Module())
            module = module._modules[step]
        module.register_parameter(leaf, torch.nn.Parameter(tensor))
    vars(root).update(attributes)
    return root


def trn_config(layout, rank):
    return SimpleNamespace(layout=layout, rank=rank, sequence_parallel_enabled=False)


def pipeline(whole, own):
    """Behaves as neuronx-distributed's NxDPPModel does."""
    import torch

    class Pipeline(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.original_torch_module = whole

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.original_torch_module, name)

        def state_dict(self):
            raise RuntimeError("a pipeline has no state dict")

        def local_state_dict(self):
            return {name: x for name, x in whole.state_dict().items() if name in own}

    return Pipeline()


@pytest.mark.torch
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("wrapped", [False, True], ids=["from_pretrained's", "NxDPPModel"])
def test_a_pipeline_stage_loads_and_saves(tiny_checkpoint, tmp_path, wrapped, tied):
    pytest.importorskip("torch")
    src, layout = tiny_checkpoint(tie_word_embeddings=tied), Neuron(tp=2, pp=2)
    for rank in ranks_of(layout, src):
        own = npar.load_shard(src, layout, rank, framework="torch")
        every = npar.load_shard(src, Neuron(tp=2), Rank(rank.tp), framework="torch")
        whole = module_of({name: x * 0 for name, x in every.items()}, trn_config=trn_config(layout, rank))
        if not wrapped:
            whole.parameters_for_current_stage = set(own)
        model = pipeline(whole, own) if wrapped else whole
        npar.load_into(model, src)
        assert_same({name: x for name, x in whole.state_dict().items() if x.any()}, own)
        npar.save_shard(model, tmp_path / "saved", config=src, save_id=0, fsync=False)
    assert files_of(tmp_path / "saved") == converted(src, tmp_path / "converted", layout)


@pytest.mark.parametrize(
    "to", [Neuron(tp=4), Neuron(tp=4, xser=False, fuse_qkv=True), npar.HuggingFace()], ids=str
)
def test_first_saves_rank_0s_copy_everywhere(tiny_checkpoint, tmp_path, to):
    src, layout = tiny_checkpoint(), Neuron(tp=4)
    for tp in (3, 0, 2, 1):
        shard = npar.load_shard(src, layout, Rank(tp))
        shard[NORM][3] += tp
        shard["model.layers.0.self_attn.qkv_proj.weight_k"][0, 0] += tp // 2
        saved = npar.save_shard(shard, tmp_path / "saved", layout, Rank(tp), src, to=to, replicas="first")
    assert NORM in saved.warnings[-1] and K in saved.warnings[-1]
    assert files_of(tmp_path / "saved") == converted(src, tmp_path / "converted", to)


def _save_drifted(src, folder):
    import torch.distributed as dist

    layout, rank = Neuron(tp=2), Rank(1 - dist.get_rank() % 2)  # the first process is not the first rank
    outcomes = []
    drifts = {"known": (Q_NORM, rank.tp), "other": (NORM, rank.tp), "replica": (Q_NORM, dist.get_rank() // 2)}
    for case, replicas in (
        ("known", None),
        ("known", "strict"),
        ("other", None),
        ("other", "first"),
        ("replica", None),
    ):
        shard, (name, amount) = npar.load_shard(src, layout, rank, framework="torch"), drifts[case]
        shard[name] += amount
        model = module_of(shard, trn_config=trn_config(layout, rank))
        try:
            saved = npar.save_shard(
                model, folder / f"{case}-{replicas}", config=src, replicas=replicas, fsync=False
            )
            outcomes.append(name in " ".join(saved.warnings))
        except npar.SyncError as error:
            outcomes.append("refused" if name in str(error) else error)
    return outcomes


@pytest.mark.torch
def test_a_group_saves_known_drift_and_refuses_the_rest(tiny_checkpoint, tmp_path):
    pytest.importorskip("torch")
    src = tiny_checkpoint("qwen3")
    assert run_on_ranks(_save_drifted, 4, src, tmp_path)[0] == [True, "refused", "refused", True, "refused"]
    expected = converted(src, tmp_path / "converted", Neuron(tp=2))
    assert files_of(tmp_path / "known-None") == files_of(tmp_path / "other-first") == expected
