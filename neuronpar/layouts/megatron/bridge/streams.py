"""The settings of models that have several residual streams."""

from __future__ import annotations

from neuronpar.layouts.megatron.bridge.draft import Draft, numeric
from neuronpar.models import Role

_RATIOS = {"C": 4, "H": 128}  # by the letter of a compressed layer
_SCORES = ("sqrtsoftplus", "sigmoid", "softmax")


def deepseek_v4(draft: Draft) -> None:
    model, settings = draft.model, draft.model.settings
    hashed = [not model.find(Role.ROUTER_CORRECTION, layer) for layer in range(model.layers)]
    if hashed != sorted(hashed, reverse=True):
        draft.needs.append("experts chosen by token id in other layers than the first")
    rates = {one.shape[0] for name, one in model.params.items() if name.endswith(".ape")}
    if rates - {*_RATIOS.values()} or settings["hc_eps"] != 1e-6 or settings["scoring_func"] not in _SCORES:
        draft.needs.append(settings.explain("compress_rates", "hc_eps", "scoring_func"))
    part = numeric("partial_rotary_factor", settings["partial_rotary_factor"])
    rotated = (
        int(model.head_dim * part)
        if part
        else settings.size(settings["qk_rope_head_dim"] or model.head_dim // 8)
    )
    letters = draft.fields["hybrid_layer_pattern"].replace("/", "")
    draft.meets("a router that adds expert_bias", "the effect of partial_rotary_factor")
    draft.set(rotary_percent=1.0, window_size=None, window_attn_skip_freq=None, moe_layer_freq=1)
    draft.set(
        experimental_attention_variant="dsv4_hybrid", multi_latent_attention=True, qk_layernorm=True,
        qk_pos_emb_head_dim=rotated, qk_head_dim=model.head_dim - rotated,
        csa_compress_ratios=[_RATIOS.get(letter, 0) for letter in letters], dsa_kernel_backend="none",
        enable_mhc_connections=True, mhc_norm_eps_inside_sqrt=True, moe_num_hash_layers=sum(hashed),
        moe_router_score_function=settings["scoring_func"] if settings["scoring_func"] in _SCORES else _SCORES[0],
        moe_router_pre_softmax=False, moe_router_enable_expert_bias=True, moe_router_dtype="fp32",
        num_query_groups=1,
    )  # fmt: skip
    draft.copy(
        "q_lora_rank", v_head_dim="head_dim", output_projection_groups="o_groups",
        output_projection_lora_rank="o_lora_rank", csa_window_size="sliding_window",
        dsa_indexer_n_heads="index_n_heads", dsa_indexer_head_dim="index_head_dim", dsa_indexer_topk="index_topk",
        mhc_num_residual_streams="hc_mult", mhc_sinkhorn_iterations="hc_sinkhorn_iters",
        hash_moe_vocab_size="vocab_size", activation_func_clamp_value="swiglu_limit",
    )  # fmt: skip
    _compressed_rope(draft)


def _compressed_rope(draft: Draft) -> None:
    """Only the compressed layers' is scaled."""
    settings = draft.model.settings
    rope = settings.rope()
    main, own = (
        rope.get("main", {}),
        rope.get("compress") or {**rope, "rope_theta": settings["compress_rope_theta"]},
    )
    scaled = own.get("rope_type") == "yarn"
    draft.drop(*[name for name in draft.fields if name.startswith("yarn_")])
    draft.meets("RoPE scaled")
    draft.accounts_for("main", "compress")
    plain = main.get("rope_type", "default") == "default" and (scaled or own.get("rope_type") == "default")
    if not plain or own.get("attention_factor", 1) != 1:
        draft.needs.append("RoPE scaled as the config says")
    fields = {
        "rotary_base": main.get("rope_theta", settings["rope_theta"]),
        "csa_compress_rotary_base": own.get("rope_theta"),
        "rotary_scaling_factor": own.get("factor") if scaled else 1.0,
        **{
            key: own[key]
            for key in ("original_max_position_embeddings", "beta_fast", "beta_slow")
            if key in own
        },
    }
    draft.set(**{name: numeric(name, value) for name, value in fields.items()})
    draft.set(position_embedding_type="rope", rope_type="yarn", mscale=1.0, mscale_all_dim=1.0)


def qwen4(draft: Draft) -> None:
    settings = draft.model.settings
    gate = settings["output_gate_type"] or settings["hidden_act"]
    draft.set(
        linear_attention_output_gate_activation="sigmoid" if gate == "sigmoid" else "silu",
        hybrid_layer_pattern="".join("G" if net else "*" for net in draft.fields["linear_attention_freq"]),
        moe_router_dtype="fp32",
        ffn_hidden_size=settings.size("moe_intermediate_size"),
        pipeline_model_parallel_size=1,  # the class has no pipeline, and the files fit any layout
    )
    draft.copy("bos_token_id", mhc_num_residual_streams="hc_count", mhc_gated_residual_rank="hc_lowrank")
    draft.accounts_for("mrope_section", "mrope_interleaved")
    indexer = ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")
    draft.copy(**{f"qsa_indexer_{name}": f"indexer_{name}" for name in indexer})
    ends = numeric("eos_token_id", settings["eos_token_id"])
    draft.set(eos_token_id=ends[0] if isinstance(ends, list) and ends else ends)
    if layers := numeric("ple_layer_ids", settings["ple_layer_ids"]):
        draft.set(ple_layer_ids=sorted(set(layers)), ple_eos_token_id=draft.fields["eos_token_id"])
        draft.copy(
            "ple_embed_dim", "ple_conv_kernel_size", ple_ngram_size="ngram_size", ple_seed="seed",
            ple_heads_per_ngram="heads_per_ngram", ple_ngram_vocab_size_base="ngram_vocab_size_base",
            ple_ngram_vocab_divisible_by="make_ngram_vocab_size_divisible_by", ple_unigram_vocab_size="vocab_size",
        )  # fmt: skip
