import copy
import dataclasses
import pickle

import pytest

import neuronpar as npar
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

from safetensors.torch import save_file  # noqa: E402

from neuronpar import Config, HashableSlice, ParallelExecutionCtx, ParameterMeta, ParameterSlice  # noqa: E402
from neuronpar.compat.fx_loader import load_weights  # noqa: E402


def test_records_have_optimums_fields_in_order_with_its_defaults():
    def fields(record):
        return list(vars(record).items())

    assert fields(ParameterSlice()) == [("source", None), ("shape", None), ("index", slice(None))]
    flags = [(name, False) for name in ("is_tied", "is_parallel", "is_modified_meta", "need_initialize")]
    assert fields(ParameterMeta()) == [*flags, ("init_fn", None), ("dim", 0), ("mapping", {})]
    assert fields(ParallelExecutionCtx("group", "cpu")) == [
        ("tp_group", "group"),
        ("current_device", "cpu"),
        ("example_inputs", []),
        *((name, {}) for name in ("parallel_layer_cache", "param_cache", "weight_map")),
        ("last_optimized_graph_module", None),
        ("compile_times", 0),
    ]
    init = Config().weight_init_fn
    assert (init.func, init.keywords) == (torch.nn.init.normal_, {"std": 0.02})
    assert fields(Config()) == [
        ("lint_and_recompile", True),
        ("clean_markers_after_all_passes", True),
        ("weight_init_fn", init),
        ("enable_sequence_parallel", False),
    ]


def test_records_copy_and_share_no_containers():
    meta = ParameterMeta(mapping={HashableSlice(0, 4): ParameterSlice("q", (8,), slice(4, 8))})
    assert (
        pickle.loads(pickle.dumps(meta))
        == copy.deepcopy(meta)
        == dataclasses.replace(meta)
        != ParameterMeta()
    )
    assert ParameterMeta().mapping is not ParameterMeta().mapping


STORED = {
    "q": torch.arange(24.0).reshape(8, 3) * 1.001,
    "kv": -torch.arange(12.0).reshape(4, 3),
    "scalar": torch.tensor(7.0),
}


def parameter(shape, mapping, dtype=torch.float32, device="meta", **meta):
    """`mapping` is from (start, stop, step) to (source, index)."""
    result = torch.nn.Parameter(torch.full(shape, 5, dtype=dtype, device=device))
    slices = {
        HashableSlice(*key): ParameterSlice(source, None, index) for key, (source, index) in mapping.items()
    }
    result.meta = ParameterMeta(mapping=slices, **meta)
    return result


def load(path, **parameters):
    weight_map = dict.fromkeys([*STORED, "misplaced"], str(path))
    ctx = ParallelExecutionCtx(torch.distributed.group.WORLD, torch.device("cpu"), weight_map=weight_map)
    return load_weights(torch.nn.ParameterDict(parameters), ctx), ctx


def count_up(tensor):
    tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape))


def check_loading(path):
    rank, everything = torch.distributed.get_rank(), slice(None)
    q_rows, kv_rows, q, kv = (
        slice(4 * rank, 4 * rank + 4),
        slice(2 * rank, 2 * rank + 2),
        STORED["q"],
        STORED["kv"],
    )
    fused = {(4, None): ("kv", kv_rows), (None, 4): ("q", q_rows)}
    woven = {(0, None, 2): ("q", slice(rank, None, 2)), (1, None, 2): ("kv", everything)}
    half_new = {(0, 1): ("q", slice(rank, rank + 1)), (1, 3): ("new", everything)}
    tied = parameter((4, 3), {(): ("head", everything)}, is_tied=True)
    kept = parameter((2,), {(): ("absent", everything)}, device="cpu")
    given = {
        "fused": parameter((12, 3), fused, torch.bfloat16, is_parallel=True),
        "woven": parameter((16, 3), woven, is_parallel=True),
        "half_new": parameter(
            (8, 6), half_new, dim=1, is_parallel=True, need_initialize=True, init_fn=count_up
        ),
        "drawn": parameter((64, 64), {(): ("new", everything)}, is_parallel=True, need_initialize=True),
        "scalar": parameter((), {(): ("scalar", everything)}, device="cpu").requires_grad_(False),
        "head": tied,
        "kv": tied,
        "kept": kept,
    }
    module, ctx = load(path, **given)
    expected = {
        "fused": torch.cat([q[q_rows], kv[kv_rows]]).bfloat16(),
        "woven": torch.stack([q[rank::2], kv], 1).flatten(0, 1),
        "half_new": torch.cat([q[:, rank, None], torch.arange(32.0).view(8, 4).chunk(2, 1)[rank]], 1),
        "scalar": STORED["scalar"],
        "head": kv,
        "kept": torch.full((2,), 5.0),
    }
    torch.testing.assert_close({name: module[name].data for name in expected}, expected, rtol=0, atol=0)
    assert module["drawn"].shape == (32, 64) and 0.018 < module["drawn"].std() < 0.022
    assert module["head"] is module["kv"] and module["kept"] is kept and module["scalar"] is given["scalar"]
    assert module["fused"].meta is given["fused"].meta and module["fused"].requires_grad

    ctx.weight_map.clear()  # a recompiled graph must get the parameters that are in training
    again = load_weights(torch.nn.ParameterDict(given), ctx)
    assert all(again[name] is module[name] for name in given)
    blank = load_weights(
        torch.nn.ParameterDict({"blank": parameter((3,), {(): ("absent", everything)})}), ctx
    )
    assert blank["blank"].tolist() == [0, 0, 0]


def check_refusals(path):
    everything = slice(None)
    overlapping = {(0, 4): ("kv", everything), (2, 6): ("kv", everything)}
    wrong_shape = parameter((8, 3), {(): ("q", everything)})
    wrong_shape.meta.mapping[HashableSlice()].shape = (9, 3)
    for error, message, bad in [
        (npar.LayoutError, "index 4 of axis 0 0 times", parameter((8, 3), {(0, 4): ("kv", everything)})),
        (npar.LayoutError, "index 2 of axis 0 2 times", parameter((6, 3), overlapping)),
        (npar.LayoutError, r"is \[1, 3\], but its place in bad is \[4, 3\]", parameter((4, 3), {(): ("q", slice(1))})),
        (npar.LayoutError, "does not divide over 2", parameter((3,), {}, is_parallel=True)),
        (npar.CheckpointError, "bad has no values", parameter((3,), {(): ("absent", everything)})),
        (npar.CheckpointError, "which has no such tensor", parameter((3,), {(): ("misplaced", everything)})),
        (npar.CheckpointError, r"but \[9, 3\] in the model", wrong_shape),
        (AttributeError, "initialize_parameter_meta", torch.nn.Parameter(torch.ones(1))),
    ]:  # fmt: skip
        first = parameter((4, 3), {(): ("kv", everything)}, device="cpu")
        with pytest.raises(error, match=message):
            load(path, a=first, bad=bad)
        assert (first == 5).all()


@pytest.mark.parametrize("check", [check_loading, check_refusals])
def test_loader_on_two_ranks(check, tmp_path):
    save_file(STORED, tmp_path / "model.safetensors")
    run_on_ranks(check, 2, tmp_path / "model.safetensors")
