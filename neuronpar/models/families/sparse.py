"""Mixtures of experts."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    GATE_UP,
    LAYER,
    NORMS,
    attention,
    every_layer,
    gated,
    head_norms,
    mlp,
    sizes,
)
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row

_SHARED = (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN)
_ROUTER_LAST = (*GATE_UP, Role.EXPERT_DOWN, Role.ROUTER)
_BALANCED_EXPERTS = (
    *EXPERTS,
    Row(LAYER + "mlp.gate.e_score_correction_bias", Role.ROUTER_CORRECTION),
    *gated("mlp.shared_experts", _SHARED, when="n_shared_experts"),
)


def _by_step(settings: Settings, layer: int) -> bool:
    on_step = (layer + 1) % settings.size("decoder_sparse_step") == 0
    return on_step and bool(settings["num_experts"]) and layer not in (settings["mlp_only_layers"] or ())


def _after_dense_layers(settings: Settings, layer: int) -> bool:
    return bool(layer >= settings["first_k_dense_replace"])


def _listed(settings: Settings, layer: int) -> bool:
    if settings["moe_layers"] is not None:
        return layer in settings["moe_layers"]
    return (layer + 1) % settings.size("interleave_moe_layer_step") == 0


MIXTRAL = Family(
    "mixtral", "MixtralForCausalLM",
    rows=(
        *ENDS,
        *attention(False, False),
        Row(LAYER + "block_sparse_moe.gate.weight", Role.ROUTER),
        Row(LAYER + "block_sparse_moe.experts.{expert}.w1.weight", Role.EXPERT_GATE),
        Row(LAYER + "block_sparse_moe.experts.{expert}.w3.weight", Role.EXPERT_UP),
        Row(LAYER + "block_sparse_moe.experts.{expert}.w2.weight", Role.EXPERT_DOWN),
        *NORMS,
    ),
    defaults=sizes(
        32000, 4096, 14336, 32, 32, num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5,
        rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2, sliding_window=None,
    ),
    keys={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    sparse=every_layer,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"softmax_after_top_k"}),
    order=(Role.EXPERT_DOWN, Role.EXPERT_UP),
)  # fmt: skip

_QWEN = {
    "max_position_embeddings": 32768, "decoder_sparse_step": 1, "norm_topk_prob": False,
    "use_sliding_window": False, "sliding_window": 4096, "mlp_only_layers": None,
}  # fmt: skip

QWEN2_MOE = Family(
    "qwen2_moe", "Qwen2MoeForCausalLM",
    rows=(
        *ENDS, *attention("qkv_bias", False), *mlp(), *EXPERTS, *gated("mlp.shared_expert", _SHARED),
        Row(LAYER + "mlp.shared_expert_gate.weight", Role.SHARED_SCALE),
        *NORMS,
    ),
    defaults=_QWEN | sizes(
        151936, 2048, 5632, 24, 16, num_key_value_heads=16, qkv_bias=True, num_experts=60,
        num_experts_per_tok=4, moe_intermediate_size=1408, shared_expert_intermediate_size=5632,
        sliding_window_pattern=2, max_window_layers=28,
    ),
    sparse=_by_step,
    fused_experts=FUSED_EXPERTS,
    order=(),
)  # fmt: skip

QWEN3_MOE = Family(
    "qwen3_moe", "Qwen3MoeForCausalLM",
    rows=(*ENDS, *attention(), *head_norms(), *mlp(), *EXPERTS, *NORMS),
    defaults=_QWEN | sizes(
        151936, 2048, 6144, 24, 32, num_key_value_heads=4, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    sparse=_by_step,
    fused_experts=FUSED_EXPERTS,
    order=(),
    fused_order=_ROUTER_LAST,
)  # fmt: skip

DEEPSEEK_V3 = Family(
    "deepseek_v3", "DeepseekV3ForCausalLM",
    rows=(
        *ENDS,
        Row(LAYER + "self_attn.q_proj.weight", Role.LATENT_Q, when=lambda settings: not settings["q_lora_rank"]),
        Row(LAYER + "self_attn.q_a_proj.weight", Role.Q_DOWN, "attention_bias", when="q_lora_rank"),
        Row(LAYER + "self_attn.q_a_layernorm.weight", Role.Q_DOWN_NORM, when="q_lora_rank"),
        Row(LAYER + "self_attn.q_b_proj.weight", Role.Q_UP, when="q_lora_rank"),
        Row(LAYER + "self_attn.kv_a_proj_with_mqa.weight", Role.KV_DOWN, "attention_bias"),
        Row(LAYER + "self_attn.kv_a_layernorm.weight", Role.KV_DOWN_NORM),
        Row(LAYER + "self_attn.kv_b_proj.weight", Role.KV_UP),
        Row(LAYER + "self_attn.o_proj.weight", Role.OUT, "attention_bias"),
        *mlp(), *_BALANCED_EXPERTS, *NORMS,
    ),
    defaults=sizes(
        129280, 7168, 18432, 61, 128, max_position_embeddings=4096, q_lora_rank=1536,
        kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, rope_interleave=True,
        n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
        first_k_dense_replace=3, n_group=8, topk_group=4, routed_scaling_factor=2.5, norm_topk_prob=True,
    ),
    keys={"num_experts": "n_routed_experts"},
    sparse=_after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"sigmoid_router"}),
    harmless=("aux_loss_alpha", "ep_size", "qk_head_dim", "seq_aux"),
    order=_ROUTER_LAST,
)  # fmt: skip

GLM4_MOE = Family(
    "glm4_moe", "Glm4MoeForCausalLM",
    rows=(*ENDS, *attention(out_bias=False), *head_norms("use_qk_norm"), *mlp(), *_BALANCED_EXPERTS, *NORMS),
    defaults=sizes(
        151552, 4096, 10944, 46, 96, num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5,
        partial_rotary_factor=0.5, n_routed_experts=128, n_shared_experts=1, num_experts_per_tok=8,
        moe_intermediate_size=1408, first_k_dense_replace=1, n_group=1, topk_group=1,
        routed_scaling_factor=1.0, norm_topk_prob=True,
    ),
    keys=DEEPSEEK_V3.keys,
    sparse=_after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=DEEPSEEK_V3.traits,
    order=_ROUTER_LAST,
)  # fmt: skip

GPT_OSS = Family(
    "gpt_oss", "GptOssForCausalLM",
    rows=(
        *ENDS,
        *attention(),
        Row(LAYER + "self_attn.sinks", Role.SINKS),
        Row(LAYER + "mlp.router.weight", Role.ROUTER, bias=True),
        Row(LAYER + "mlp.experts.gate_up_proj", GATE_UP, bias=True, transposed=True, interleaved=True),
        Row(LAYER + "mlp.experts.down_proj", Role.EXPERT_DOWN, bias=True, transposed=True),
        *NORMS,
    ),
    defaults=sizes(
        201088, 2880, 2880, 36, 64, num_key_value_heads=8, head_dim=64, max_position_embeddings=131072,
        rms_norm_eps=1e-5, attention_bias=True, sliding_window=128, sliding_window_pattern=2,
        num_local_experts=128, num_experts_per_tok=4, swiglu_limit=7.0, rope_theta=150000.0,
        rope_scaling={
            "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    ),
    keys=MIXTRAL.keys,
    sparse=every_layer,
    traits=frozenset({"softmax_after_top_k", "clamped_swiglu"}),
    harmless=("experts_per_token", "initial_context_length"),
    order=(Role.SINKS, Role.Q, Role.K, Role.V, Role.OUT),
)  # fmt: skip

LLAMA4 = Family(
    "llama4_text", "Llama4ForCausalLM",
    rows=(
        *ENDS,
        *attention(),
        *mlp("feed_forward"),
        Row(LAYER + "feed_forward.router.weight", Role.ROUTER),
        Row(LAYER + "feed_forward.experts.gate_up_proj", GATE_UP, transposed=True),
        Row(LAYER + "feed_forward.experts.down_proj", Role.EXPERT_DOWN, transposed=True),
        *gated("feed_forward.shared_expert", _SHARED),
        *NORMS,
    ),
    defaults=sizes(
        202048, 5120, 8192, 48, 40, num_key_value_heads=8, head_dim=128, max_position_embeddings=131072,
        rms_norm_eps=1e-5, rope_theta=500000.0, intermediate_size_mlp=16384, num_local_experts=16,
        num_experts_per_tok=1, interleave_moe_layer_step=1, use_qk_norm=True, no_rope_layer_interval=4,
        attention_chunk_size=8192, attn_temperature_tuning=True,
    ),
    keys={
        "num_experts": "num_local_experts",
        "intermediate_size": "intermediate_size_mlp",
        "moe_intermediate_size": "intermediate_size",
        "shared_expert_intermediate_size": "intermediate_size",
    },
    sparse=_listed,
    traits=frozenset({"sigmoid_router", "router_scales_input", "interleaved_rope"}),
    # The first two matter only with attn_temperature_tuning, which is looked at itself.
    harmless=("attn_scale", "floor_scale", "for_llm_compressor"),
    order=_ROUTER_LAST,
)  # fmt: skip

FAMILIES = (MIXTRAL, QWEN2_MOE, QWEN3_MOE, DEEPSEEK_V3, GLM4_MOE, GPT_OSS, LLAMA4)
