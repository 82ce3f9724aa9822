"""Each table's roles: megatron-core computes transformers' logits from what we write, on one rank."""

import warnings

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.testing.generate import generate
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("megatron.core")
pytest.importorskip("transformers")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")]

from tests.layouts import test_megatron_core as core  # noqa: E402
from tests.support import megatron_cpu, megatron_provider, tables  # noqa: E402

WINDOW = {"sliding_window": 4, "num_hidden_layers": 4}  # with no layer_types, so that its default counts
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = {"sliding_window": 4, "attn_logit_softcapping": None, "query_pre_attn_scalar": 5}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.0}
ONE_BASE = {"rope_type": "default", "rope_theta": 100.0}
BOTH_KINDS = {"rope_parameters": {"full_attention": ONE_BASE, "sliding_attention": ONE_BASE}}
# Many are in the spelling of the releases, which is older than that of transformers.
MODELS = {
    "arcee": BIASES,
    "cwm": {**WINDOW, "rope_parameters": core.LLAMA3, "max_position_embeddings": 16384},
    "deepseek_v2": {"rope_scaling": {**core.YARN, "mscale": 0.707, "mscale_all_dim": 0.707}, "norm_topk_prob": True},
    "deepseek_v2 groups": {**GROUPS, "topk_method": "group_limited_greedy", "q_lora_rank": None},
    "dots1": {"sliding_window": 4, "max_window_layers": 1, "norm_topk_prob": True},
    "ernie4_5": {"use_bias": True},
    "ernie4_5_moe": {"num_hidden_layers": 4, "moe_layer_end_index": 2},
    "ernie4_5_moe unshared": {"num_hidden_layers": 4, "moe_layer_interval": 2, "moe_num_shared_experts": 0},
    "exaone4": WINDOW,
    "exaone4 small": {"sliding_window": None, "sliding_window_pattern": None, "layer_types": ["full_attention"] * 2},
    "exaone_moe": WINDOW,
    "gemma": {"hidden_act": "gelu"},
    "gemma2": GEMMA,
    "gemma3_text": {**GEMMA, **BOTH_KINDS, "num_hidden_layers": 6},
    "glm": {},
    "glm4": {},
    "glm4_moe_lite": {"rms_norm_eps": 1e-6, "first_k_dense_replace": 0},
    "gpt_bigcode": {},
    "gpt_bigcode heads": {"multi_query": False},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 100},
    "gpt_neox sequential": {"use_parallel_residual": False},
    "helium": {},
    "hunyuan_v1_dense": {},
    "hy_v3": {},
    "internlm3": {"bias": True, "qkv_bias": True},
    "iquestcoder": {},
    "jais2": {},
    "mellum": {**BOTH_KINDS, "sliding_window": 4, "mlp_layer_types": ["dense", "sparse"]},
    "minimax_m2": {"rotary_dim": 4},
    "ministral": {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {"rope_parameters": {**ONE_BASE, "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4}},
    "nemotron": {},
    "olmo2": {},
    "olmo3": WINDOW,
    "olmoe": {},
    "param2moe": {},
    "persimmon": {},
    "sarvam_mla": {"q_lora_rank": None, "rope_scaling": {**core.YARN, "rope_type": "deepseek_yarn"}},
    "sarvam_moe": {"use_qkv_bias": True, "num_shared_experts": 2},
    "seed_oss": {},
    "smollm3": {**WINDOW, "use_sliding_window": True},
    "solar_open": {"attention_bias": True},
    "starcoder2": {"sliding_window": 4},
    "vaultgemma": GEMMA,
    "youtu": {},
}  # fmt: skip


def run(folder):
    saved = torch.load(folder / "release/mp_rank_00/model_optim_rng.pt", weights_only=True)
    args = saved["args"]
    megatron_cpu.initialize(args)
    model = megatron_provider.provide(core.build, args)
    weights = {name: x for name, x in saved["model"].items() if "_extra_state" not in name}
    assert weights.keys() == megatron_cpu.weights(model).keys()
    model.load_state_dict(weights, strict=False)
    return megatron_cpu.logits(model, args), args.model_provider_needs


def run_all(folders):
    warnings.simplefilter("ignore")
    results = {}
    for name, folder in folders.items():
        try:
            results[name] = run(folder)
        except Exception as error:
            results[name] = None, repr(error)
    return results


def test_logits_match_transformers(tmp_path):
    for name, changes in MODELS.items():
        source = generate(tmp_path / name / "hf", name.split()[0], dtype="fp32", **changes)
        npar.convert(source, tmp_path / name / "out", npar.Megatron(format="torch"), fsync=False)
    folders = {name: tmp_path / name / "out" for name in MODELS}
    (results,) = run_on_ranks(run_all, 1, folders, preload=megatron_cpu.PRELOAD)
    assert {name: error for name, (logits, error) in results.items() if logits is None} == {}
    errors = {
        name: np.abs(logits - megatron_cpu.hf_logits(tmp_path / name / "hf")).max()
        for name, (logits, _) in results.items()
    }
    assert {name: error for name, error in errors.items() if not error < 2e-5} == {}

    checks = {name.split()[0]: "Logits" for name in (*core.MODELS, *MODELS)}
    checks |= {name.split()[0]: "Logits, with a provider" for name, (_, needs) in results.items() if needs}
    assert checks == {name: roles for name, (roles, _) in tables.documented().items() if "Logits" in roles}


@pytest.mark.parametrize(
    "name", ["arcee", "deepseek_v2 groups", "ernie4_5", "glm", "jais2", "nemotron", "starcoder2", "youtu"]
)
def test_a_derived_config_computes_the_same_logits(name, tmp_path, out):
    source = generate(tmp_path / "hf", name.split()[0], dtype="fp32", **MODELS[name])
    npar.convert(source, tmp_path / "megatron", npar.Megatron(), fsync=False)
    (tmp_path / "megatron/config.json").unlink()
    npar.convert(tmp_path / "megatron", out, fsync=False)
    np.testing.assert_allclose(megatron_cpu.hf_logits(out), megatron_cpu.hf_logits(source), rtol=0, atol=1e-5)
