"""`copy` for every ParamType, called as Pai's model packages call it, against plain torch."""

import sys
from argparse import Namespace
from types import SimpleNamespace
from unittest import mock

import pytest

import neuronpar as npar
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("megatron")
pytestmark = pytest.mark.torch

from safetensors.torch import load_file, save_file  # noqa: E402

from neuronpar import ParamType  # noqa: E402
from tests.support import megatron_cpu  # noqa: E402

# On four ranks. Experts are cut differently from the rest, so that the wrong rank shows.
ARGS = {
    "tensor_model_parallel_size": 4,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 2,
    "expert_tensor_parallel_size": 2,
}


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape) * 1.001


def synchronizer(kind, folder, tensors, **options):
    """Sets `_hfmodel` afterwards, as packages that build their own do."""
    sync = kind(folder, lambda first, last: torch.nn.Module(), skip_hf_initialization=True, **options)
    sync._hfmodel = torch.nn.ParameterDict({name: tensor.to("meta") for name, tensor in tensors.items()})
    sync.build_hf_mapping()
    return sync


class Doubling(npar.HF2MGSynchronizer):
    def load_tensor(self, dummy_tensor):
        assert self._single_file
        key = self._hf_params_to_key[dummy_tensor]
        return load_file(self._key_to_file[key])[key] * 2


def check_imports(folder, args):
    matrix = numbered(8, 12)
    for kind, scale in ((npar.HF2MGSynchronizer, 1), (Doubling, 2)):
        sync = synchronizer(kind, folder, {"matrix": matrix}, args=args)
        handle, tp, etp, loaded = sync._hfmodel["matrix"], sync.tp_rank, sync.etp_rank, matrix * scale
        assert torch.equal(sync.load_tensor(handle), loaded)
        groups, pair, others = numbered(4, 6, 5), numbered(5, 2, 8).permute(1, 2, 0), numbered(4, 1, 5)
        for param_type, source, expected in [
            (ParamType.UNIQUE, handle, loaded),
            (ParamType.COLUMN, handle, loaded.chunk(4, 0)[tp]),
            (ParamType.ROW, handle, loaded.chunk(4, 1)[tp]),
            (ParamType.MOE_COLUMN, handle, loaded.chunk(2, 0)[etp]),
            (ParamType.MOE_ROW, handle, loaded.chunk(2, 1)[etp]),
            (ParamType.QKV_W, groups, groups[tp]),
            (ParamType.QKV_W, groups[:2], groups[tp // 2].chunk(2)[tp % 2]),
            (ParamType.QKV_B, groups[..., :1], groups[tp, :, 0]),
            (ParamType.QGKV_W, groups.view(4, 2, 3, 5), groups[tp]),
            (ParamType.GATE_UP, pair, pair.chunk(4, 1)[tp].flatten(0, 1)),
            (ParamType.GATE_UP, pair[..., 0], pair[..., 0].chunk(4, 1)[tp].flatten()),
            (ParamType.MOE_GATE_UP, pair, pair.chunk(2, 1)[etp].flatten(0, 1)),
            (ParamType.MOE_DOWN, matrix.T, matrix.T.chunk(2, 1)[etp]),
            (ParamType.MERGED_LINEAR, [groups, others], torch.cat([groups[tp], others[tp]])),
        ]:
            for dtype in (torch.float32, torch.bfloat16):
                target = torch.nn.Parameter(torch.full(expected.shape, torch.nan, dtype=dtype))
                sync.copy(source, target, param_type=param_type)
                assert torch.equal(target, expected.to(dtype)), param_type
        for param_type in (ParamType.NULL, ParamType.COLUMN, ParamType.ROW, ParamType.QKV_W):
            with pytest.raises(ValueError, match=f"do not pair as {param_type}"):
                sync.copy(handle, torch.zeros(3, 12, 1), param_type=param_type)


def check_exports(folder, args):
    rank = torch.distributed.get_rank()
    tp, (ep, etp) = rank, divmod(rank, 2)
    matrix, groups, gated = numbered(8, 12), numbered(8, 3, 5), numbered(8, 2, 3, 5)
    gate_up, down = numbered(6, 2, 4, 5), numbered(6, 5, 4)
    cases = {
        ParamType.UNIQUE: (matrix, matrix),
        ParamType.COLUMN: (matrix.chunk(4, 0)[tp], matrix),
        ParamType.ROW: (matrix.chunk(4, 1)[tp], matrix),
        ParamType.MOE_COLUMN: (matrix.chunk(2, 0)[etp], matrix),
        ParamType.MOE_ROW: (matrix.chunk(2, 1)[etp], matrix),
        ParamType.QKV_W: (groups.chunk(4)[tp], groups.flatten(0, 1)),
        ParamType.QKV_B: (groups[..., :1].chunk(4)[tp], groups[..., 0].flatten()),
        ParamType.QGKV_W: (gated.chunk(4)[tp], gated.transpose(0, 1).flatten(0, 2)),
        ParamType.MOE_GATE_UP: (gate_up.chunk(2)[ep].chunk(2, 2)[etp], gate_up.flatten(1, 2).mT),
        ParamType.MOE_DOWN: (down.chunk(2)[ep].chunk(2, 2)[etp], down.mT),
    }
    expected = {kind.name: whole for kind, (_, whole) in cases.items()} | {"a": matrix, "b": -matrix[:4]}
    sync = synchronizer(npar.MG2HFSynchronizer, folder, expected, args=args)
    for kind, (shard, _) in cases.items():
        sync.copy(shard, sync._hfmodel[kind.name], param_type=kind)
    joined = torch.cat([matrix.chunk(4)[tp], -matrix[tp, None]])
    sync.copy(joined, [sync._hfmodel["a"], sync._hfmodel["b"]], param_type=ParamType.MERGED_LINEAR)
    thirds = numbered(3, 8, 2, 5)
    expected["visual.attn.qkv.weight"] = thirds.flatten(0, 2)
    tower = torch.nn.ModuleDict({"qkv": torch.nn.Linear(5, 48, bias=False, device="meta")})
    sync._hfmodel.add_module("visual", torch.nn.ModuleDict({"attn": tower}))
    sync.build_hf_mapping()
    sync.copy(thirds.chunk(4, 1)[tp].flatten(0, 1), tower.qkv.weight, param_type=ParamType.QKV_W)
    sync.check_and_save(folder / "out")
    torch.testing.assert_close(load_file(folder / "out/model.safetensors"), expected, rtol=0, atol=0)


def check_megatron_training(folder, args):
    """megatron.training is not on PyPI, so this records the calls that it would get."""
    training = mock.Mock(get_args=lambda: args)
    models = mock.Mock(return_value=torch.nn.Module())
    modules = {"megatron.training": training, "megatron.training.checkpointing": training}
    with mock.patch.dict(sys.modules, modules, pretrain_gpt=SimpleNamespace(model_provider=models)):
        npar.MG2HFSynchronizer(folder, skip_hf_initialization=True)
        models.assert_called_once_with(True, True)
        training.load_checkpoint.assert_called_once_with([models.return_value], None, None)
        sync = synchronizer(npar.HF2MGSynchronizer, folder, {})
        sync.check_and_save(folder / "saved")
    place = {"pipeline_rank": 0, "expert_rank": sync.rank // 2, "tensor_rank": sync.rank}
    training.save_checkpoint.assert_called_once_with(
        1, [sync._mgmodel], None, None, 0, pipeline_parallel=False, expert_parallel=True, **place
    )
    assert args.save == str(folder / "saved") and (folder / "saved/release").is_dir()


def on_rank(check, folder):
    args = Namespace(**ARGS)
    megatron_cpu.initialize(args)
    check(folder, args)


@pytest.mark.parametrize("check", [check_imports, check_exports, check_megatron_training])
def test_on_four_ranks(check, tmp_path):
    save_file({"matrix": numbered(8, 12)}, tmp_path / "model.safetensors")
    run_on_ranks(on_rank, 4, check, tmp_path, preload=megatron_cpu.PRELOAD)
