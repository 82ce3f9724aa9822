"""Real megatron-core loads our output into a model that is built from our saved `args` alone."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.testing.generate import generate
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("megatron.core")
pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from tests.support import megatron_cpu, megatron_te  # noqa: E402

LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}  # fmt: skip
YARN = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}  # fmt: skip
MODELS = {
    "llama": {"vocab_size": 101, "rope_parameters": LLAMA3, "max_position_embeddings": 16384},
    "llama biased": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 4},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"num_hidden_layers": 3, "head_dim": 12},
    "granite": {"attention_multiplier": 8**-0.5},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {},
    "gpt2 exact": {"activation_function": "gelu"},
    "mixtral": {},
    "qwen2_moe": {"mlp_only_layers": [0]},
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v3": {"rope_parameters": YARN, "max_position_embeddings": 163840},
    "deepseek_v3 lite": {"q_lora_rank": None},
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {"sliding_window": 4, "swiglu_limit": 1.0, "rope_parameters": {"rope_type": "default"}},
    "llama4_text": {
        "num_experts_per_tok": 1, "use_qk_norm": False, "attn_temperature_tuning": False, "no_rope_layers": [1, 0],
        "interleave_moe_layer_step": 2,
    },
}  # fmt: skip
LOCAL, LEGACY = {"spec": "local"}, {"spec": "local", "format": "torch"}
# The options of the layout that is written, and those that differ in the one that loads it.
RUNS = {
    1: [
        *((name, LOCAL, {}) for name in MODELS if not name.startswith("deepseek")),
        ("deepseek_v3", {}, {}),
        ("llama", LEGACY, {}),
        ("mixtral", LEGACY, {}),
        ("llama", {"tp": 2, "pp": 2}, {"tp": 1, "pp": 1, "padded_vocab_size": 104, **LOCAL}),
        ("qwen3_moe", {"tp": 2, "ep": 2, **LOCAL}, {"tp": 1, "ep": 1}),
    ],
    2: [
        ("llama", {"tp": 2, **LOCAL}, {}),
        ("llama", {"tp": 2, "format": "torch"}, {}),
        ("llama biased", {"tp": 2, **LEGACY}, {}),  # above the KV-group count
        ("qwen2", {"pp": 2, **LOCAL}, {}),
        ("qwen2", {"pp": 2, **LEGACY}, {}),
        ("qwen3", {"pp": 2, "first_stage_layers": 1, **LEGACY}, {}),
        ("phi3", LOCAL, {"tp": 2}),
        ("gpt2", {"tp": 2, **LEGACY}, {}),
        ("mixtral", {"tp": 2, **LOCAL}, {}),
        ("mixtral", {"ep": 2, **LEGACY}, {}),
        ("qwen2_moe", {"tp": 2, "ep": 2, "etp": 1, **LEGACY}, {}),
        ("qwen3_moe", {"ep": 2}, {}),
        ("qwen3_moe", {"tp": 2, "format": "torch"}, {}),
        ("deepseek_v3", {"tp": 2, "ep": 2, "etp": 1}, {}),
        ("deepseek_v3 lite", {"tp": 2, "format": "torch"}, {}),
        ("glm4_moe", {"ep": 2, **LOCAL}, {}),
        ("gpt_oss", {"tp": 2, "ep": 2, "etp": 1, **LEGACY}, {}),
        ("llama4_text", {"tp": 2, **LOCAL}, {}),
    ],
}


def build(args, **supplied):
    """The model that Megatron-LM's training script makes of `args`, less what needs a GPU."""
    from megatron.core import parallel_state
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    kind = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    functional, gated = torch.nn.functional, args.swiglu or args.quick_geglu
    fields = {name: value for name, value in vars(args).items() if name in kind.__dataclass_fields__}
    fields |= {
        "num_moe_experts": args.num_experts,
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "num_layers_in_first_pipeline_stage": args.decoder_first_pipeline_num_layers,
        "num_layers_in_last_pipeline_stage": args.decoder_last_pipeline_num_layers,
        "gated_linear_unit": gated,
        "activation_func": functional.silu if args.swiglu else quick_gelu if gated else functional.gelu,
        "bias_activation_fusion": not gated and args.bias_gelu_fusion,
        "pipeline_dtype": args.params_dtype,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "sequence_parallel": False,
        "apply_rope_fusion": False,
    }
    if args.squared_relu:
        fields |= {"activation_func": squared_relu, "bias_activation_fusion": False}
    config = kind(**fields | supplied)
    with megatron_te.stand_ins():
        te = args.transformer_impl == "transformer_engine"
        model = GPTModel(
            config,
            gpt_layer_specs.get_gpt_decoder_block_spec(config, te, args.normalization, args.qk_l2_norm),
            args.padded_vocab_size,
            args.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_percent=args.rotary_percent,
            rotary_base=args.rotary_base,
            rope_scaling=args.use_rope_scaling,
        )
    for tensor in megatron_cpu.weights(model).values():
        tensor.fill_(torch.nan)
    return model.eval()


def load_and_run(folder, changes):
    from megatron.core import dist_checkpointing, parallel_state

    load = partial(torch.load, weights_only=True)  # Megatron has allowed Namespace

    args = load(min(folder.glob("**/*.pt")))["args"]
    for option, axis in (
        ("tp", "tensor_model"),
        ("tp", "expert_tensor"),
        ("pp", "pipeline_model"),
        ("ep", "expert_model"),
    ):
        if option in changes:
            setattr(args, f"{axis}_parallel_size", changes[option])
    args.padded_vocab_size = changes.get("padded_vocab_size", args.padded_vocab_size)
    args.transformer_impl = changes.get("spec", args.transformer_impl)
    megatron_cpu.initialize(args)
    model = build(args)
    if args.ckpt_format == "torch_dist":
        state = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(folder))["model"]
    else:
        name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
        if args.pipeline_model_parallel_size > 1:
            name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
        if args.expert_model_parallel_size > 1:
            name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
        state = load(folder / name / "model_optim_rng.pt")["model"]
    # The stand-ins for Transformer Engine lack some of its `_extra_state`.
    model.load_state_dict(state, strict=args.transformer_impl == "local")
    assert not any(tensor.isnan().any() for tensor in megatron_cpu.weights(model).values())
    return megatron_cpu.logits(model, args)


def run_all(jobs):
    warnings.simplefilter("ignore")
    return [load_and_run(*job) for job in jobs]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {name: generate(root / name, name.split()[0], dtype="fp32", **MODELS[name]) for name in MODELS}
    return {name: (Path(folder), megatron_cpu.hf_logits(folder)) for name, folder in folders.items()}


@pytest.mark.parametrize("ranks", RUNS)
def test_logits_match_transformers(ranks, models, tmp_path):
    jobs = []
    for i, (name, options, changes) in enumerate(RUNS[ranks]):
        report = npar.convert(models[name][0], tmp_path / str(i), npar.Megatron(**options), fsync=False)
        assert not report.warnings, name
        jobs.append((tmp_path / str(i) / "release", changes))
    for results in run_on_ranks(run_all, ranks, jobs, preload=megatron_cpu.PRELOAD):
        for run, logits in zip(RUNS[ranks], results, strict=True):
            np.testing.assert_allclose(logits, models[run[0]][1], rtol=0, atol=1e-5, err_msg=str(run))


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("qwen2", "llama4_text")])
def test_a_derived_config_computes_the_same_logits(name, models, tmp_path):
    folder, expected = models[name]
    npar.convert(folder, tmp_path / "megatron", npar.Megatron(), fsync=False)
    (tmp_path / "megatron/config.json").unlink()
    npar.convert(tmp_path / "megatron", tmp_path / "hf", fsync=False)
    np.testing.assert_allclose(megatron_cpu.hf_logits(tmp_path / "hf"), expected, rtol=0, atol=1e-5)
