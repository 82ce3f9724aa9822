"""What each saved setting means for a conversion. One that is neither here nor harmless is unknown."""

from __future__ import annotations

from typing import Any

from neuronpar.layouts.megatron.args.from_config import DEFAULTS, NEEDS
from neuronpar.layouts.megatron.args.harmless import is_harmless

INTERLEAVING = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
# Unless these are off, or at the value here, the stored bytes mean what no supported family takes them for.
OTHER_WEIGHTS: dict[str, Any] = {
    **dict.fromkeys((
        *INTERLEAVING, "experimental_attention_variant", "hybrid_override_pattern", "hybrid_layer_pattern",
        "hybrid_attention_ratio", "hybrid_mlp_ratio", "is_hybrid_model", "heterogeneous_layers_config_path",
        "heterogeneous_layers_config_encoded_json", "moe_latent_size", "moe_num_hash_layers",
        "moe_shortcut_connection", "enable_mhc_connections", "wide_residual", "wide_residual_num_streams", "use_mup",
    )),
    "mup_embedding_mult": 1.0, "mup_output_mult": 1.0,
}  # fmt: skip
# The rest of the forward pass beyond `DEFAULTS`, with the values that leave it alone. A config gives another
# value only through a model provider.
OTHER_BEHAVIOUR: dict[str, Any] = {
    **dict.fromkeys((
        "activation_func", "activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear",
        "attn_logit_softcapping", "softmax_scale", "attention_latent_norm_epsilon", "rope_local_base_freq",
        "moe_router_load_balancing_type", "moe_router_topk_limited_devices", "moe_router_force_biased",
        "yarn_rotary_scaling_factor", "final_logit_softcapping", "attention_chunk_size",
    )),
    "moe_router_force_load_balancing": False, "original_max_position_embeddings": 4096, "beta_fast": 32,
    "beta_slow": 1, "yarn_original_max_position_embeddings": 4096, "yarn_beta_fast": 32, "yarn_beta_slow": 1,
    "yarn_correction_range_round_to_int": True, "yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0,
}  # fmt: skip
FORWARD = {**DEFAULTS, **OTHER_BEHAVIOUR}
# The forward pass of Megatron-Bridge's Falcon-H1, with the config keys that these are compared with.
FALCON = {
    "norm_before_gate": "mamba_norm_before_gate",
    **{name: name for name in (
        "embedding_multiplier", "lm_head_multiplier", "key_multiplier", "attention_in_multiplier",
        "attention_out_multiplier", "ssm_in_multiplier", "ssm_out_multiplier", "mlp_multipliers", "ssm_multipliers",
    )},
}  # fmt: skip

# All of `FORWARD` is compared with the config, and a difference is a warning, except for these two sets.
# With another value of one of these, the same shapes hold weights that mean something else.
MEANING = frozenset({
    "num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "num_experts",
    "multi_latent_attention", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "normalization",
    "layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate",
    "apply_residual_connection_post_layernorm",
})  # fmt: skip
# The tensors show these better, except the last, which only chooses a kernel.
UNCOMPARED = frozenset({
    "ffn_hidden_size", "max_position_embeddings", "untie_embeddings_and_output_weights", "add_bias_linear",
    "add_qkv_bias", "qk_layernorm", "q_lora_rank", "kv_lora_rank", "moe_layer_freq", "moe_ffn_hidden_size",
    "moe_router_enable_expert_bias", "moe_shared_expert_intermediate_size", "moe_shared_expert_gate",
    "bias_gelu_fusion",
})  # fmt: skip

# What older releases, and the config classes, call the arguments.
RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "transformer_layer_spec": "spec",
}


def is_known(name: str) -> bool:
    return any(name in names for names in (FORWARD, FALCON, OTHER_WEIGHTS, RENAMED, [NEEDS])) or is_harmless(
        name
    )
