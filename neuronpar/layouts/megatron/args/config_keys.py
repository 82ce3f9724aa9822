"""Which keys of a Hugging Face config the flags account for. The effect of any other is left to the provider."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import Any

from neuronpar.models import Family

# Under Llama's spelling. Each shapes the tensors, or `Architecture` turns it into a flag or a need.
_EXPRESSED = """
    architectures attention_bias attention_multiplier attn_logit_softcapping embedding_multiplier
    final_logit_softcapping head_dim hidden_act hidden_size intermediate_size layer_types logits_scaling
    max_position_embeddings max_window_layers mlp_bias model_type moe_intermediate_size moe_layers n_group
    n_routed_experts n_shared_experts no_rope_layers norm_topk_prob num_attention_heads num_experts
    num_experts_per_tok num_hidden_layers num_key_value_heads num_local_experts num_nextn_predict_layers
    partial_rotary_factor query_pre_attn_scalar residual_multiplier rms_norm_eps rope_local_base_freq
    rope_parameters rope_scaling rope_theta routed_scaling_factor scale_attn_by_inverse_layer_idx
    scale_attn_weights shared_expert_intermediate_size sliding_window sliding_window_pattern
    tie_word_embeddings topk_group use_sliding_window v_head_dim vocab_size
"""
# Likewise, but only in the families that have a default for them.
_EXPRESSED_IF_OWN = """
    attention_chunk_size attn_temperature_tuning decoder_sparse_step first_k_dense_replace
    interleave_moe_layer_step kv_lora_rank mlp_only_layers no_rope_layer_interval q_lora_rank qk_nope_head_dim
    full_attention_interval index_head_dim index_n_heads index_topk linear_conv_kernel_dim linear_key_head_dim
    linear_num_key_heads linear_num_value_heads linear_value_head_dim mamba_d_conv mamba_d_state mamba_head_dim
    mamba_n_groups mamba_n_heads mamba_num_heads moe_latent_size ssm_state_size
    qk_rope_head_dim swiglu_limit topk_method use_parallel_residual use_qk_norm
"""
# In any family: bookkeeping, training, what a call returns, and the generation settings of transformers 4.
_HARMLESS = """
    attention_dropout attn_implementation attn_pdrop auto_map bad_words_ids begin_suppress_tokens
    cache_implementation chunk_size_feed_forward classifier_dropout diversity_penalty do_sample dtype early_stopping
    embd_pdrop embedding_dropout encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task
    gradient_checkpointing hidden_dropout id2label initializer_range is_decoder label2id length_penalty max_length
    min_length no_repeat_ngram_size num_beam_groups num_beams num_labels num_return_sequences output_attentions
    output_hidden_states output_past output_router_logits output_scores prefix pretraining_tp problem_type
    quantization_config remove_invalid_values repetition_penalty resid_pdrop residual_dropout return_dict
    return_dict_in_generate router_aux_loss_coef router_jitter_noise suppress_tokens task_specific_params
    temperature tf_legacy_loss tokenizer_class top_k top_p torch_dtype torchscript transformers.js_config
    transformers_weights typical_p unsloth_fixed use_bfloat16 use_cache
"""
_HARMLESS_STARTS = ("_", "neuronpar_")
_HARMLESS_ENDS = ("_token_id", "_token_index", "_version")
# Keys at the values that Megatron computes, for the families that have them. transformers 5 spells infinity its way.
_FIXED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "swiglu_alpha": (1.702,),
    "moe_layer_freq": (1,),
    "mamba_hidden_act": ("silu", "swish"),
    "time_step_limit": ([0, inf], (0, inf), [0, {"__float__": "Infinity"}]),
}
_SIGMOID_ROUTER = {"scoring_func": ("sigmoid",), "score_function": ("sigmoid",), "topk_method": ("noaux_tc",)}
_SOFTMAX_ROUTER = {"scoring_func": ("softmax",)}
# Those of other kinds of RoPE need no entry, since such a kind is itself left to the provider.
ROPE = frozenset({
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings",
    "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
    "max_position_embeddings",
})  # fmt: skip
# They share a head out among the axes of an image. Text has the same position on each, which gives the usual RoPE.
MROPE = frozenset({"mrope_section", "mrope_interleaved"})


def is_on(value: object) -> bool:
    return value not in (None, False, "", "none", [], (), {})


def shown(value: object) -> str:
    """A value from a file, kept short however it nests."""
    if isinstance(value, (list, tuple)):
        items = ("..." if isinstance(item, (list, tuple)) else shown(item) for item in value[:12])
        return f"[{','.join(items)}{',...' if value[12:] else ''}]"
    if isinstance(value, (str, float, type(None))) or (isinstance(value, int) and abs(value) < 1 << 64):
        return str(value)[:80]
    return type(value).__name__


def known(family: Family) -> set[str]:
    """The keys that are accounted for at any value."""
    keys = {family.keys.get(key, key) for key in _EXPRESSED.split()}
    keys.update(family.defaults.keys() & _EXPRESSED_IF_OWN.split())
    if "kv_lora_rank" in family.defaults:
        keys.add("rope_interleave")
    for row in family.rows:
        keys.update(key for key in (row.bias, row.when, *(row.shape or ())) if isinstance(key, str))
    return {*keys, *_EXPRESSED.split(), *_HARMLESS.split(), *family.harmless}


def unaccounted(family: Family, config: Mapping[str, Any]) -> dict[str, Any]:
    keys = known(family)
    fixed = {**_FIXED, **(_SIGMOID_ROUTER if "sigmoid_router" in family.traits else _SOFTMAX_ROUTER)}
    return {
        key: value
        for key, value in config.items()
        if key not in keys
        and not str(key).startswith(_HARMLESS_STARTS)
        and not str(key).endswith(_HARMLESS_ENDS)
        if (value not in (None, *fixed[key]) if key in fixed else is_on(value))
    }
