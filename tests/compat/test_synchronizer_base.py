import builtins
import json
from types import SimpleNamespace

import pytest

from tests.support.reference import ROOT

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

from neuronpar import BaseSynchronizer, ParamType  # noqa: E402


class Bare(BaseSynchronizer):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def _copy_impl(self, src_tensor, dst_tensor, **kwargs):
        return src_tensor, dst_tensor, kwargs

    def check_and_save(self, output_dir):
        raise NotImplementedError


def pipeline_mapping(pp_size, pp_rank, **args):
    mapping = Bare(
        pp_size=pp_size, pp_rank=pp_rank, args=SimpleNamespace(**args)
    )._build_pipeline_parallel_mapping()
    return {"mapping": [list(pair) for pair in mapping.items()]}


def expert_mapping(ep_size, ep_rank, **args):
    mapping = Bare(
        ep_size=ep_size, ep_rank=ep_rank, args=SimpleNamespace(**args)
    )._build_expert_parallel_mapping()
    return {"mapping": [list(pair) for pair in mapping.items()]}


def hf_mapping(tensors):
    storage = torch.zeros(1)
    objects = {number: storage.view(1) for _, number in tensors}  # views of one storage stay apart
    numbers = {tensor: number for number, tensor in objects.items()}
    state = {name: objects[number] for name, number in tensors}
    bare = Bare(_hfmodel=SimpleNamespace(state_dict=lambda keep_vars: state))
    bare.build_hf_mapping()
    return {
        "hf_size": bare.hf_size,
        "key_to_id": bare._hf_params_key_to_id,
        "id_to_key": [bare._id_to_hf_params_key[at] for at in range(len(bare._id_to_hf_params_key))],
        "storage_to_key": [[numbers[tensor], key] for tensor, key in bare._hf_params_to_key.items()],
        "storage_to_id": [[numbers[tensor], at] for tensor, at in bare._hf_params_to_id.items()],
    }


@pytest.mark.parametrize(
    ("replay", "case"),
    [
        pytest.param(replay, case, id=f"{replay.__name__}-{case['name']}")
        for replay in (pipeline_mapping, expert_mapping, hf_mapping)
        for case in json.loads((ROOT / f"drop-in/{replay.__name__}.json").read_text())["cases"]
    ],
)
def test_vector(replay, case):
    expected = case.get("expected", case)
    if "raises" in expected:
        with pytest.raises(getattr(builtins, expected["raises"])):
            replay(**case["input"])
    else:
        assert replay(**case["input"]) == expected["output"]


def test_param_types_keep_their_numbers():
    assert " ".join(ParamType(number).name for number in range(len(ParamType))) == (
        "NULL COLUMN ROW QKV_W QKV_B UNIQUE GATE_UP MOE_COLUMN MOE_ROW MOE_GATE_UP "
        "MERGED_LINEAR QGKV_W MOE_DOWN"
    )


def test_two_methods_are_abstract_and_copy_forwards():
    assert BaseSynchronizer.__abstractmethods__ == {"_copy_impl", "check_and_save"}
    assert Bare().copy(1, 2, param_type=ParamType.ROW) == (1, 2, {"param_type": ParamType.ROW})


def test_sync_params_calls_hooks_of_either_generation():
    calls = []
    second_stage = Bare(
        args=SimpleNamespace(num_layers=4, transformer_impl="transformer_engine"),
        pp_size=2,
        pp_rank=1,
        tp_rank=0,
        ep_rank=0,
        etp_rank=0,
        _mgmodel=SimpleNamespace(pre_process=True, post_process=True, decoder=SimpleNamespace(layers="ab")),
        _hfmodel=SimpleNamespace(model=SimpleNamespace(layers="WXYZ")),
        set_preprocess_state=lambda: calls.append("first"),
        set_postprocess_state=lambda hf_model, mg_model: calls.append(hf_model.layers),
        set_layer_state=lambda layer, hf_layer: calls.append(layer + hf_layer),
    )
    second_stage.sync_params()
    assert calls == ["first", "WXYZ", "aY", "bZ"]
    second_stage.args.transformer_impl = "local"
    with pytest.raises(NotImplementedError, match="not 'local'"):
        second_stage.sync_params()
