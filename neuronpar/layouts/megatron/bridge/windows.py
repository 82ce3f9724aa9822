"""The settings of models whose layers with a sliding window differ from the others in more than that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar.layouts.megatron.bridge.draft import Draft, numeric
from neuronpar.models import Model, Role
from neuronpar.models.table import SPAN

SLIDING, FULL = "sliding_attention", "full_attention"


def _slides(model: Model) -> list[bool]:
    return [kind == SLIDING for kind in model.settings["layer_types"][: model.layers]]


def _kinds(slides: list[bool]) -> list[str]:
    return [SLIDING if one else FULL for one in slides]


def _rope(draft: Draft, kind: str) -> Mapping[str, Any]:
    """That of one kind of layer. The keys of transformers 4 are the full layers', but for a base of the others."""
    settings = draft.model.settings
    rope = settings.rope()
    if FULL in rope:
        return {"rope_type": "default", **rope.get(kind, {})}
    return rope if kind == FULL else {"rope_type": "default", "rope_theta": settings["rope_local_base_freq"]}


def _bases(draft: Draft) -> list[Any]:
    draft.meets("unscaled RoPE with")
    if _rope(draft, SLIDING)["rope_type"] != "default":
        draft.needs.append("RoPE scaled in the sliding-window layers")
    return [numeric("rope_theta", _rope(draft, kind).get("rope_theta")) for kind in (SLIDING, FULL)]


def exaone(draft: Draft) -> None:
    settings, slides = draft.model.settings, _slides(draft.model)
    windows = settings["sliding_windows"] or [settings["sliding_window"] if one else 0 for one in slides]
    steps = draft.fields.get("mtp_num_layers", 0)
    ahead = numeric("mtp_sliding_windows", settings["mtp_sliding_windows"] or [0] * steps)[:steps]
    draft.set(layer_types=_kinds(slides), sliding_windows=numeric("sliding_windows", windows))
    draft.set(mtp_layer_types=_kinds(ahead), mtp_sliding_windows=ahead)
    draft.copy("swiglu_limits")
    draft.accounts_for("sliding_windows", "mtp_layer_types", "mtp_sliding_windows")


def mimo(draft: Draft) -> None:
    model, slides = draft.model, _slides(draft.model)
    sliding = model.settings_in(slides.index(True) if any(slides) else None)
    draft.set(window_attn_skip_freq=None, softmax_type="vanilla")  # the class sets both in each layer
    draft.copy("v_head_dim", "attention_value_scale")
    draft.set(
        hybrid_attention_pattern=list(map(int, slides)),
        window_size=model.settings.size(model.settings["sliding_window_size"] or "sliding_window"),
        rotary_base=_bases(draft),
        full_attn_num_query_groups=model.kv_heads,
        swa_num_query_groups=sliding.size("num_key_value_heads"),
        moe_layer_freq=[int(kind.sparse) for kind in model.kinds],
    )


def beam(draft: Draft) -> None:
    draft.set(
        attention_output_gate_bias=True,
        post_self_attn_layernorm=True,
        post_mlp_layernorm=True,
        depth_scaled_residual=True,
        moe_router_fp32_params=bool(draft.model.experts),
        expert_weight_format="bf16",  # as against packed
        ssmax="no_rope_freq" in draft.fields,
    )
    draft.copy("final_logit_softcapping")
    draft.meets("logits capped")
    if "window_size" in draft.fields:
        draft.set(window_attn_skip_freq=list(map(int, _slides(draft.model))))
    for name in draft.fields.keys() & {"window_attn_skip_freq", "no_rope_freq"}:  # a half has an entry
        draft.fields[name] = [entry for one in draft.fields[name] for entry in (one, 0)]


def gemma4(draft: Draft) -> None:
    model, settings = draft.model, draft.model.settings
    slides = [dict(kind.own)[SPAN] == "sliding" for kind in model.kinds]
    sizes = [
        (model.settings_in(layer).size("head_dim"), model.settings_in(layer).size("num_key_value_heads"))
        for layer in range(model.layers)
    ]
    if sizes != [(model.head_dim, model.kv_heads) if one else sizes[-1] for one in slides]:
        draft.needs.append("other heads in each layer, as the config's per_layer_config has them")
    (width, groups), window = sizes[-1], settings.size("sliding_window")
    bases, rope = _bases(draft), _rope(draft, FULL)
    part = numeric("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0))
    if rope["rope_type"] == "proportional" and rope.get("factor", 1) == 1:
        draft.meets("RoPE scaled as")
    elif part != 1:
        draft.needs.append("RoPE whose frequencies span only the rotated part of a global head")
    if settings["use_bidirectional_attention"] == "vision":
        draft.accounts_for("use_bidirectional_attention")
    draft.meets("embeddings multiplied", "logits capped")
    draft.drop("window_attn_skip_freq")
    draft.set(
        rotary_percent=1.0,
        rope_scaling_factor=1.0,
        attention_k_eq_v=bool(settings["attention_k_eq_v"]),
        final_logit_softcapping=numeric("final_logit_softcapping", settings["final_logit_softcapping"]),
    )
    if model.experts:
        if not all(model.find(Role.K, layer) for layer in range(model.layers)):
            draft.needs.append("keys and values taken from earlier layers, which no class with experts has")
        draft.set(
            interleaved_attn_pattern=_kinds(slides), window_size=window, rotary_base=bases, global_head_dim=width,
            num_global_key_value_heads=groups, global_rotary_percent=part, moe_router_pre_softmax=True,
            moe_router_dtype="fp32", softmax_scale=1.0,
        )  # fmt: skip
        return
    draft.drop("qk_layernorm")  # the class has them anyway
    draft.set(
        window_attn_skip_freq=slides, window_size=[window - 1, 0], sliding_window_rope_base=bases[0],
        full_attention_rope_base=bases[1], full_attention_rope_partial_factor=part, global_kv_channels=width,
        num_global_query_groups=groups, num_kv_shared_layers=0, rotary_base=bases[0],
        scale_embeddings_by_hidden_size=True, per_layer_embed_dim=0,
        use_double_wide_mlp=bool(settings["use_double_wide_mlp"] and settings["num_kv_shared_layers"]),
    )  # fmt: skip
    draft.copy(
        "num_kv_shared_layers",
        per_layer_embed_dim="hidden_size_per_layer_input",
        per_layer_embed_vocab_size="vocab_size_per_layer_input",
    )
