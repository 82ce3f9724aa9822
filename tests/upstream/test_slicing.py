"""Each swapped function and method beside the stock one, and on the inputs that stock gets wrong."""

import copy
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from optimum.neuron.models.training import transformations_utils as tu

from neuronpar import CheckpointError, LayoutError, ops
from tests.upstream.slicing import assert_same, patched

GQA = tu.GQAQKVColumnParallelLinearSpec
MODULE = "model.layers.0.block"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# TP, heads, KV heads and their multiplier
HEADS = [
    (tp, kv * m * group, kv, m)
    for tp, kv, m, group in itertools.product([1, 2, 4, 6, 8], [1, 2, 3, 4], [1, 2, 3, 4, 8], [1, 3])
    if tp % m == 0 and kv * m % tp == 0
]
HEAD, HIDDEN, RANK = 2, 12, 3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def agree(call):
    """`call` gives the same, stock and patched."""
    theirs = call()
    with patched():
        ours = call()
    assert_same(ours, theirs)
    return ours


def on_ranks(world, tp, call):
    results = []
    for rank in range(tp):
        world.become(tp=tp, tp_rank=rank)
        results.append(call())
    return results


def by_name(ranks):
    return {name: [state[name] for state in ranks] for name in ranks[0]}


def live(name):
    return name.replace("lora_A.", "lora_A.default.").replace("lora_B.", "lora_B.default.")


class Case:
    """A spec, full tensors, and the partition dim of each of the module's parameters."""

    def __init__(self, world, spec, full, dims):
        self.world, self.spec = world, spec
        self.full = {f"{MODULE}.{name}": tensor for name, tensor in full.items()}
        self.metadata = {
            f"{MODULE}.{live(name)}": {"tensor_model_parallel": dim is not None}
            | ({} if dim is None else {"partition_dim": dim})
            for name, dim in dims.items()
        }
        self.parameters = {name: SimpleNamespace(**entry) for name, entry in self.metadata.items()}

    def adapt(self, state, waiting):
        return self.spec.adapt_state_dict(MODULE, self.parameters, state, waiting)

    def cut(self):
        return by_name(on_ranks(self.world, self.spec.tp_size, lambda: self.adapt(self.full, {})))

    def merge(self, shards):
        return self.spec.to_original_weights(MODULE, shards, self.metadata)[0]

    def at(self, tensors, name):
        return tensors[f"{MODULE}.{name}"]


def fused(world, tp, sizes, axis=0, dim=0, bias=False, lora=False):
    names = ["a", "b", "c"][: len(sizes)]
    spec = tu.FusedLinearsSpec("abc", names, bias, axis, sizes, tp)
    shapes = {
        name: (HIDDEN, size) if axis else (size, HIDDEN) for name, size in zip(names, sizes, strict=True)
    }
    if not lora:
        full = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
        full |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items() if bias}
        return Case(world, spec, full, {"abc.weight": dim} | ({"abc.bias": 0} if bias else {}))
    spec.peft_type = "lora"
    # Whole numbers, whose mean stock computes exactly.
    shared = torch.randint(-9, 9, (HIDDEN, RANK) if axis else (RANK, HIDDEN)).float()
    full = {}
    for name, (rows, columns) in shapes.items():
        full[f"{name}.lora_A.weight"] = torch.randn(RANK, columns) if axis else shared
        full[f"{name}.lora_B.weight"] = shared if axis else torch.randn(rows, RANK)
    dims = {"abc.lora_A.weight": 1 if dim else None, "abc.lora_B.weight": None if dim else 0}
    return Case(world, spec, full, {"abc.base_layer.weight": dim, **dims})


def grouped(world, tp, heads, kv_heads, m, fuse=False, bias=False, lora=False):
    rows = {"q": heads * HEAD, "k": kv_heads * HEAD, "v": kv_heads * HEAD}
    spec = GQA("qkv", *"qkvo", heads, kv_heads, m, rows["q"] // tp, rows["k"] * m // tp, fuse, bias, tp)
    if lora:
        spec.peft_type = "lora"
        shared = torch.randint(-9, 9, (RANK, HIDDEN)).float()
        full = {f"{name}.lora_A.weight": shared for name in rows}
        full |= {f"{name}.lora_B.weight": torch.randn(count, RANK) for name, count in rows.items()}
        full["o.lora_A.weight"] = torch.randn(RANK, rows["q"])
        leaves, dims = ["lora_B.weight"], {"qkv.lora_A.weight": None, "o.lora_A.weight": 1}
    else:
        full = {f"{name}.weight": torch.randn(count, HIDDEN) for name, count in rows.items()}
        full["o.weight"] = torch.randn(HIDDEN, rows["q"])
        leaves, dims = ["weight"], {"o.weight": 1}
    if bias:  # equal to the weight's first column, so that it shows where its elements belong
        full |= {
            f"{name}.{leaves[0]}".replace("weight", "bias"): full[f"{name}.{leaves[0]}"][:, 0]
            for name in rows
        }
        leaves.append(leaves[0].replace("weight", "bias"))
    for leaf in leaves:
        dims |= {f"qkv.{leaf}_qkv": None} if fuse else {f"qkv.{leaf}_{name}": 0 for name in rows}
    return Case(world, spec, full, dims)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_ranks_share_is_stocks(world, dtype):
    cuts = [(1, 5, 1), (2, 12, 1), (2, 12, 3), (4, 16, 2), (4, 15, 1), (3, 10, 1), (2, 11, 2)]
    inputs = [
        (tp, torch.randn(size, 5).to(dtype).transpose(0, dim), dim, stride)
        for (tp, size, stride), dim in itertools.product(cuts, [0, 1])
    ]
    agree(
        lambda: [
            on_ranks(world, tp, lambda rest=rest: tu.create_local_weight_with_padding(*rest))
            for tp, *rest in inputs
        ]
    )


@pytest.mark.parametrize("dtypes", [*((dtype, dtype) for dtype in DTYPES), (torch.bfloat16, torch.float32)])
def test_a_fused_share_is_stocks(dtypes):
    weights = [torch.randn(12, 12).to(dtype) for dtype in dtypes]
    inputs = [(r, tp, d, a) for tp in (1, 3, 4) for r in range(tp) for d in (0, 1, -1) for a in (0, 1)]
    agree(lambda: [tu.create_local_fused_weight(r, tp, weights, dim, axis) for r, tp, dim, axis in inputs])


def test_parameters_go_in_and_are_filled(world):
    world.become(tp=2, tp_rank=1)
    weight = torch.nn.Parameter(torch.randn(8, 4))

    def fill():
        one, two = torch.nn.Parameter(torch.zeros(4, 4)), torch.nn.Parameter(torch.zeros(8, 4))
        assert tu.create_local_weight_with_padding(weight, 0, 2, one) is one
        assert tu.create_local_fused_weight(1, 2, [weight, weight], 0, 0, two) is two
        assert not tu.create_local_weight_with_padding(weight, 0, 1).requires_grad
        return one, two

    agree(fill)


def test_the_head_helpers_are_stocks(world):
    inputs = [(one, torch.randn(one[1] * HEAD, HIDDEN), torch.randn(one[2] * HEAD, HIDDEN)) for one in HEADS]

    def call(tp, heads, query, key):
        cut = GQA.create_query_or_output_projection_local_weight_from_regular_weight
        restore = GQA.create_gqa_query_or_output_projection_weight_from_full_weight
        return (
            GQA.compute_query_indices_for_rank(tp, world.tp_rank, *heads),
            GQA.create_kv_proj_local_weight_from_regular_weight(key, heads[2], len(key) * heads[2] // tp),
            cut(query, *heads, "query"),
            cut(query.T.contiguous(), *heads, "output"),
            restore(query, tp, *heads, "query"),
            restore(query.T.contiguous(), tp, *heads, "output"),
        )

    agree(
        lambda: [
            on_ranks(world, tp, lambda given=(tp, heads, query, key): call(*given))
            for (tp, *heads), query, key in inputs
        ]
    )


def agree_both_ways(cases):
    shards = agree(lambda: [case.cut() for case in cases])
    merged = agree(lambda: [case.merge(one) for case, one in zip(cases, shards, strict=True)])
    assert_same(merged, [case.full for case in cases])


def test_the_fused_spec_is_stocks(world):
    kinds = [{}, {"bias": True}, {"axis": 1, "dim": 1}, {"lora": True}]
    sizes = [[12], [12, 12], [24, 12, 36]]
    agree_both_ways([fused(world, tp, one, **kind) for tp in (1, 2, 3, 4) for one in sizes for kind in kinds])


def test_the_gqa_spec_is_stocks(world):
    kinds = [{}, {"fuse": True}, {"lora": True}]
    agree_both_ways([grouped(world, *heads, **kind) for heads in HEADS for kind in kinds])


def test_of_drifted_copies_the_first_is_taken_as_in_stock(world):
    for case in (
        grouped(world, 4, 8, 2, 2),
        grouped(world, 4, 8, 2, 2, lora=True),
        fused(world, 2, [4, 4], lora=True),
    ):
        shards = {name: [torch.randn_like(one) for one in ranks] for name, ranks in case.cut().items()}
        agree(lambda case=case, shards=shards: case.merge(shards))


def test_the_kernels_do_the_copying(world, monkeypatch):
    calls = []
    unshard = ops.unshard
    monkeypatch.setattr(ops, "unshard", lambda *args, **kwargs: calls.append(1) or unshard(*args, **kwargs))
    monkeypatch.delattr(torch, "cat")
    with patched():
        for case in fused(world, 2, [4, 4]), grouped(world, 4, 8, 2, 2, fuse=True):
            assert_same(case.merge(case.cut()), case.full)
    assert calls


@pytest.mark.parametrize("fuse", [False, True])
def test_tensors_stay_on_their_device(world, fuse):
    case = grouped(world, 4, 8, 2, 2, fuse=fuse)
    case.full = {name: torch.nn.Parameter(tensor.to("meta")) for name, tensor in case.full.items()}
    with patched():
        merged = case.merge(case.cut())
    assert {name: (one.shape, one.is_meta) for name, one in merged.items()} == {
        name: (one.shape, True) for name, one in case.full.items()
    }


@pytest.mark.parametrize("axis", [0, 1])
def test_layers_fused_on_one_axis_and_cut_on_the_other(world, axis):
    case = fused(world, 2, [4, 6], axis=axis, dim=1 - axis)
    shards = agree(case.cut)
    with patched():
        assert_same(case.merge(shards), case.full)


@pytest.mark.parametrize(("axis", "dim"), list(itertools.product([0, 1], repeat=2)))
def test_a_fused_adapters_product_is_cut_like_its_base(world, axis, dim):
    case = fused(world, 2, [4, 6], axis=axis, dim=dim, lora=True)
    products = [
        case.at(case.full, f"{x}.lora_B.weight") @ case.at(case.full, f"{x}.lora_A.weight") for x in "ab"
    ]
    expected = [tu.create_local_fused_weight(rank, 2, products, dim, axis) for rank in range(2)]
    with patched():
        shards = case.cut()
        assert_same(case.merge(shards), case.full)
    factors = zip(case.at(shards, "abc.lora_B.weight"), case.at(shards, "abc.lora_A.weight"), strict=True)
    torch.testing.assert_close([b @ a for b, a in factors], expected)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
def test_biases_follow_their_heads(world, fuse, lora):
    case = grouped(world, 4, 8, 2, 2, fuse=fuse, bias=True, lora=lora)
    with patched():
        shards = case.cut()
        assert_same(case.merge(shards), case.full)
        case.full[f"{MODULE}.o.bias"] = bias = torch.randn(HIDDEN)
        assert_same(case.at(case.cut(), "o.bias"), [bias] * 4)
    biases = [name for name in shards if "bias" in name]
    assert len(biases) == (1 if fuse else 3)
    for name in biases:
        assert_same(shards[name], [weight[:, 0] for weight in shards[name.replace("bias", "weight")]])


def test_tensors_may_come_in_any_files_in_any_order(world):
    cases = [
        fused(world, 4, [4, 8, 4], bias=True),
        grouped(world, 4, 8, 2, 2),
        grouped(world, 4, 8, 2, 2, True),
    ]
    for case in cases:
        expected = {name: ranks[3] for name, ranks in case.cut().items()}
        with patched():
            for _ in range(20):
                names, loaded, waiting = list(case.full), {}, {"another.layer.weight": None}
                for file in torch.randperm(len(names)).tensor_split(3):
                    loaded |= case.adapt({names[at]: case.full[names[at]] for at in file}, waiting)
                assert_same(loaded, expected)
                assert list(waiting) == ["another.layer.weight"]


def test_the_state_dict_changes_only_if_asked(world):
    for case in fused(world, 1, [4, 4]), grouped(world, 1, 2, 2, 1):
        given = dict(case.full)
        with patched():
            assert case.adapt(given, {}).keys() != given.keys() == case.full.keys()
            assert case.spec.adapt_state_dict(MODULE, case.parameters, given, {}, inplace=True) is given
        assert given.keys() != case.full.keys()


def test_a_strided_layer_without_a_spec_is_merged_by_its_stride(world):
    full = torch.randn(12, 4)
    shards = {"w": on_ranks(world, 2, lambda: tu.create_local_weight_with_padding(full, 0, 3))}
    metadata = {"w": {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 3}}
    assert not torch.equal(tu.to_original_weights([], shards, metadata)["w"], full)
    with patched():
        assert_same(tu.to_original_weights([], shards, metadata), {"w": full})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda full: full.update({"b.lora_A.weight": torch.ones(RANK, HIDDEN)}), "differ.*--merge-adapter"),
        (lambda full: full.pop("b.lora_B.weight"), r"a\.lora_B\.weight but not .*b\.lora_B"),
        (lambda full: full.update({"a.lora_magnitude_vector": torch.ones(4)}), "no place for .*magnitude"),
        (lambda full: full.update({"a.lora_B.weight": torch.ones(6, RANK)}), "gives a rank 3 .* room for 2"),
        (lambda full: full.update({"a.lora_B.weight": torch.ones(5, RANK)}), "does not divide into 2"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(world, change, message):
    case = fused(world, 2, [4, 4], lora=True)
    full = {name.removeprefix(f"{MODULE}."): tensor for name, tensor in case.full.items()}
    change(full)
    case.full = {f"{MODULE}.{name}": tensor for name, tensor in full.items()}
    with patched(), pytest.raises(LayoutError, match=message):
        case.cut()


def test_shards_that_do_not_fit_are_refused(world):
    case = fused(world, 2, [4, 4])
    shards = case.cut()
    with patched():
        with pytest.raises(LayoutError, match="over 2 ranks, but has 1"):
            case.merge({name: ranks[:1] for name, ranks in shards.items()})
        with pytest.raises(LayoutError, match="parts of 2, 2"):
            case.merge({name: [one[1:] for one in ranks] for name, ranks in shards.items()})
        with pytest.raises(CheckpointError, match="not among the shards"):
            case.merge({})
        with pytest.raises(CheckpointError, match="parameters of this stage"):
            case.spec.to_original_weights(MODULE, shards, {})


def test_impossible_cuts_are_refused(world):
    with patched():
        with pytest.raises(LayoutError, match="biases would add up"):
            fused(world, 2, [4, 4], axis=1, dim=1, bias=True).cut()
        with pytest.raises(LayoutError, match="it can be 2 or 4"):
            GQA.compute_query_indices_for_rank(4, 0, 8, 2, 1)
        with pytest.raises(LayoutError, match="3 copies of 4 rows"):
            GQA.create_kv_proj_local_weight_from_regular_weight(torch.ones(4, 2), 3, 2)
        with pytest.raises(ValueError, match="'key'"):
            GQA.create_gqa_query_or_output_projection_weight_from_full_weight(
                torch.ones(8, 2), 4, 8, 2, 2, "key"
            )
        with pytest.raises(LayoutError, match="stride 2"):
            tu.create_local_weight_with_padding(torch.ones(6, 2), 0, 2)


def test_undo_restores_and_specs_outlive_both(world):
    def members():
        return [dict(vars(owner)) for owner in (tu, tu.FusedLinearsSpec, GQA)]

    case = fused(world, 2, [4, 4])
    specs = tu.ModelWeightTransformationSpecs(MODULE, case.spec)
    expected, before = copy.deepcopy(specs).to_metadata(), members()
    with patched():
        assert members() != before
        assert specs.to_metadata() == expected
        later = tu.ModelWeightTransformationSpecs.from_metadata(specs.to_metadata())
    assert members() == before
    assert_same(later.to_original_weights(case.cut(), case.metadata)[0], case.full)


@pytest.mark.releases("0.4.5", "0.2")
def test_patch_may_come_before_the_import():
    script = """
import neuronpar
report = neuronpar.patch()
from optimum.neuron.models.training import FusedLinearsSpec, checkpointing, transformations_utils as tu

def owners():
    members = FusedLinearsSpec._adapt_state_dict, checkpointing.to_original_weights, tu.create_local_fused_weight
    return {member.__module__.partition(".")[0] for member in members}

assert owners() == {"neuronpar"}, report
report.undo()
assert owners() == {"optimum"}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
