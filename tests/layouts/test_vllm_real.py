"""The vllm layout against vLLM's own classes and loaders, on every rank and bit for bit.

It takes the first case of most engines. NEURONPAR_ALL_VLLM=1 goes through every model type that the layout knows,
and NEURONPAR_ALL_VLLM=record also rewrites the digests that the tests without vLLM compare with.
"""

import importlib.util
import json
import os

import pytest

import neuronpar as npar
from neuronpar.testing.generate import generate
from tests.support import vllm_cases
from tests.support.ranks import run_on_ranks
from tests.support.vllm_cases import ENGINES, RECORDED

pytestmark = [
    pytest.mark.torch,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vllm"),
]
ALL = os.environ.get("NEURONPAR_ALL_VLLM")


def on_ranks(function, layout, *args):
    size = layout.width * layout.pp
    return run_on_ranks(
        function, size, layout, *args, preload=["tests.support.real_vllm"], timeout=3000 if ALL else 200
    )


def state(model):
    return {name: one for name, one in model.state_dict().items() if not name.endswith("_scale")}


def assert_same(found, expected, what):
    import torch

    assert sorted(found) == sorted(expected), (what, sorted(found.keys() ^ expected.keys()))
    for name, tensor in expected.items():
        own = found[name].to(tensor.dtype)  # vLLM holds some routers in float32, which loses nothing
        assert own.shape == tensor.shape, (what, name, own.shape, tensor.shape)
        assert torch.equal(own.flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), (what, name)


def every_way(layout, folders):
    """Returns the digest of what vLLM loaded, for each model."""
    import torch.distributed as dist

    from tests.support import real_vllm

    engine = real_vllm.Engine(layout)
    rank, digests = engine.rank, {}
    for case, folder in folders.items():
        source = folder / "hf"
        model = engine.load(engine.build(source), source)
        expected = {name: tensor.clone() for name, tensor in state(model).items()}
        digests[case] = vllm_cases.digest({n: one.float().numpy() for n, one in expected.items()})
        assert_same(npar.load_shard(source, layout, rank, framework="torch"), expected, (case, "load_shard"))
        assert npar.verify_shards(model, source, layout, rank), case
        npar.save_shard(model, folder / "saved", layout, rank, source, to="hf", dtype="bf16", fsync=False)
        if layout.width == layout.tp:
            real_vllm.save(model, folder / "theirs", max_size=20_000)
            engine.load(real_vllm.blank(model), folder / "ours", "sharded_state")
            assert_same(state(model), expected, (case, "sharded_state"))

        npar.load_into(real_vllm.blank(model), source, layout, rank)
        assert_same(state(model), expected, (case, "load_into"))

        trained = npar.load_shard(source, framework="torch") if dist.get_rank() == 0 else None
        for way, target in (("in place", (model, layout, rank)), ("load_weights", model.load_weights)):
            real_vllm.blank(model)
            with npar.Sync(trained, target, source, bucket_size="64kB") as sync:
                sync()
            assert_same(state(model), expected, (case, way))
    return digests


@pytest.mark.filterwarnings("ignore:vLLM saves experts", "ignore:how vLLM cuts")
@pytest.mark.parametrize("name", [name for name in ENGINES if ALL or name not in ("one", "tp2-dp2")])
def test_every_rank_has_what_vllm_loads(name, tmp_path):
    layout = ENGINES[name].layout
    cases = vllm_cases.every(name) if ALL else ENGINES[name].cases[:1]
    has_files = layout.width == layout.tp
    for case in cases:
        source = vllm_cases.generate(tmp_path / case / "hf", case)
        if has_files:
            npar.convert(source, tmp_path / case / "ours", to=layout, fsync=False)
            (tmp_path / case / "theirs").mkdir()

    digests = on_ranks(every_way, layout, {case: tmp_path / case for case in cases})

    for case in cases:
        source, theirs = tmp_path / case / "hf", tmp_path / case / "theirs"
        assert npar.verify(source, tmp_path / case / "saved"), case
        if has_files:
            npar.convert(theirs, tmp_path / case / "back", config=source, dtype="bf16", fsync=False)
            assert npar.verify(source, tmp_path / case / "back"), case
            assert npar.inspect(theirs, config=source).layout == layout, case

    found = {case: vllm_cases.joined(one[case] for one in digests) for case in cases}
    recorded = json.loads(RECORDED.read_text())
    if ALL == "record":
        RECORDED.write_text(json.dumps({**recorded, name: found}, indent=1) + "\n")
    else:
        assert found.items() <= recorded[name].items()


def refusals(layout, source, glm4):
    from tests.support import real_vllm

    engine = real_vllm.Engine(layout, expert_placement_strategy="round_robin")
    rank = engine.rank

    def refuses(model, message):
        with pytest.raises(npar.LayoutError, match=message):
            npar.load_into(model, source, layout, rank)
        assert all(one.isnan().all() for one in model.parameters() if one.numel())

    if layout.ep > 1:
        with pytest.raises(npar.LayoutError, match="gate_up_proj is cut by ColumnParallelLinear"):
            npar.load_into(
                engine.build(glm4, model_impl="transformers"), glm4, npar.VLLM(2), npar.Rank(rank.tp)
            )
        return refuses(engine.build(source), r"it has the experts \[\d, \d, \d\], where the layout")

    # Latent attention then has two more parameters, which follow kv_b_proj as its views.
    model = engine.build(source)
    layer = model.model.layers[1]
    attention, experts = layer.self_attn.mla_attn.mla_attn, layer.mlp.experts.routed_experts
    attention.process_weights_after_loading()
    npar.load_into(model, source, layout, rank)
    assert attention.W_UV[0].equal(attention.kv_b_proj.weight[8:20].T)
    real_vllm.blank(model)

    experts.quant_method._init_moe_kernel(experts)  # the packing that follows needs compiled code
    refuses(model, "experts are rearranged for the CPU kernels")
    experts.quant_method.moe_kernel = None
    experts.moe_config.moe_parallel_config.enable_eplb = True
    refuses(model, "enable_eplb")
    experts.moe_config.moe_parallel_config.enable_eplb = False
    attention.W_UV.data = attention.W_UV.clone()
    return refuses(model, "computes with W_UV, a copy")


@pytest.mark.parametrize("layout", [npar.VLLM(), npar.VLLM(tp=2, ep=2)], ids=str)
def test_an_engine_that_has_moved_its_weights_is_refused(layout, tmp_path):
    on_ranks(
        refusals, layout, *(vllm_cases.generate(tmp_path / case, case) for case in ("deepseek_v3", "glm4"))
    )


def updates(layout, first, second):
    from tests.support import real_vllm

    engine = real_vllm.Engine(layout)
    model = engine.load(engine.build(second), second)
    expected = {name: tensor.clone() for name, tensor in state(model).items()}
    trained = npar.load_shard(second, framework="torch")
    reload_weights = engine.start(model)
    for way, target in (("in place", (model, layout, engine.rank)), ("reload_weights", reload_weights)):
        npar.load_into(model, first, layout, engine.rank)
        assert not npar.verify_shards(model, second, layout, engine.rank)
        with npar.Sync(trained, target, second) as sync:
            sync()
        assert_same(state(model), expected, way)

    packed = model.lm_head.weight.clone()
    model.lm_head.cpu_linear = lambda x, weight, bias: x @ packed.T  # as with vLLM's compiled code
    with pytest.raises(npar.LayoutError, match="ParallelLMHead is packed"):
        npar.load_into(model, first, layout, engine.rank)


def test_a_model_that_is_ready_for_its_kernels_is_updated_either_way(tmp_path):
    config = vllm_cases.config("qwen3+tied")
    on_ranks(
        updates, npar.VLLM(tp=2), *(generate(tmp_path / str(seed), config, seed=seed) for seed in (1, 2))
    )
