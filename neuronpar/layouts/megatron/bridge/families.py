"""What some of Megatron-Bridge's classes take in a form of their own."""

from __future__ import annotations

from neuronpar.layouts.megatron.bridge.draft import MODELS, Draft, named, numeric

_GEMMA_PERIOD = 6


def latent(draft: Draft) -> None:
    """Without this spec, a model that has no `q_lora_rank` gets a norm before its queries."""
    module = MODELS + "deepseek.attention."
    spec = {"_target_": module + "get_deepseek_decoder_block_spec", "_partial_": True}
    draft.set(
        transformer_layer_spec={**spec, "use_transformer_engine": True},
        mtp_layer_spec_transform=named(module + "replace_mla_self_attention"),
    )


def ernie(draft: Draft) -> None:
    """Megatron corrects only a sigmoid's scores, so this spec's router feeds it the log-odds of the softmax."""
    draft.set(moe_router_score_function="sigmoid", moe_router_dtype="fp32")
    draft.meets("a router that adds expert_bias")


def olmoe(draft: Draft) -> None:
    draft.set(moe_router_dtype="fp32")
    if draft.model.kv_heads != draft.model.heads:
        draft.needs.append("a k_layernorm as wide as the KV heads, where Bridge's is as wide as the queries")


def gemma3(draft: Draft) -> None:
    model, fields = draft.model, draft.fields
    local = numeric("rope_local_base_freq", draft.architecture.provided.get("rope_local_base_freq"))
    slides = fields.get("window_attn_skip_freq") or ["window_size" in fields] * model.layers
    usual = slides == [(layer + 1) % _GEMMA_PERIOD != 0 for layer in range(model.layers)]
    kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    draft.set(
        interleaved_attn_pattern=[_GEMMA_PERIOD - 1, 1] if usual else kinds,
        rotary_base=[local or fields["rotary_base"], fields["rotary_base"]],
        rope_scaling_factor=float(fields.get("seq_len_interpolation_factor", 1)),
        softmax_scale=fields.get("softmax_scale", model.head_dim**-0.5),
    )
    draft.drop("window_size", "window_attn_skip_freq", "seq_len_interpolation_factor")
    draft.copy(window_size="sliding_window")
    draft.meets("embeddings multiplied", "unscaled RoPE with")
