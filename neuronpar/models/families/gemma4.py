"""Gemma 4. Its global layers have wider heads, and may use their keys as values or take both from an earlier layer."""

from __future__ import annotations

from typing import Any

from neuronpar.models.families.blocks import (
    ENDS,
    GATE_UP,
    LAYER,
    SHARED,
    attention,
    gated,
    head_norms,
    mlp,
    of_kind,
    of_layer,
    own,
    product,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Custom, Role, Split
from neuronpar.models.settings import Settings
from neuronpar.models.table import SPAN, Family, Row

_DENSE, _MIXED = "dense", "mixed"
_HIDDEN, _INPUT = "hidden_size", "hidden_size_per_layer_input"
_INPUTS = product("num_hidden_layers", _INPUT)
_SCALAR = Custom("layer_scalar", names={"megatron": "layer_scalar"}, learned=False)
_SIZES = ("head_dim", "num_key_value_heads")


def _slides(settings: Settings, layer: int) -> bool:
    if layer == settings.size("num_hidden_layers") - 1:
        return False
    if settings["layer_types"]:
        return of_layer(settings, "layer_types", layer, {"sliding_attention": True, "full_attention": False})
    return (layer + 1) % 6 != 0


def _heads(settings: Settings, layer: int) -> dict[str, Any]:
    """transformers now saves what the releases state once for all global layers by the layers' numbers."""
    if (listed := settings["per_layer_config"]) is not None:
        stated: dict[str, Any] = next(
            (one for key, one in listed.items() if str(key).zfill(9) == f"{layer:09}"), {}
        )
        return {key: stated[key] for key in _SIZES if key in stated}
    if _slides(settings, layer):
        return {}
    fewer = settings["attention_k_eq_v"] and settings["num_global_key_value_heads"]
    return {"head_dim": settings["global_head_dim"], "num_key_value_heads": fewer or settings[_SIZES[1]]}


def _layer(settings: Settings, layer: int) -> dict[str, Any]:
    slides = _slides(settings, layer)
    borrows = layer >= settings.size("num_hidden_layers") - (settings["num_kv_shared_layers"] or 0)
    width = 2 if borrows and settings["use_double_wide_mlp"] else 1
    return {
        **_heads(settings, layer),
        "intermediate_size": width * settings.size("intermediate_size"),
        SPAN: "sliding" if slides else "global",
        "has_keys": not borrows,
        "has_values": not borrows and (slides or not settings["attention_k_eq_v"]),
    }


def _norms(**megatron: str) -> tuple[Row, ...]:
    return tuple(own(f"{LAYER}{name}.weight", f"{theirs}.{{}}", _HIDDEN) for name, theirs in megatron.items())


_Q, _K, _V, _OUT = attention()
_ATTENTION = (
    _Q,
    _K._replace(when="has_keys"),
    _V._replace(when="has_values"),
    _OUT,
    head_norms()[0],
    head_norms("has_keys")[1],
)
_INPUT_ENDS = (
    own("model.embed_tokens_per_layer.weight", "per_layer_embedding.{}", "vocab_size_per_layer_input", _INPUTS,
        scope="first", cut=Split(0)),
    own("model.per_layer_model_projection.weight", "per_layer_model_proj.{}", _INPUTS, _HIDDEN, scope="first",
        cut=Split(0)),
    own("model.per_layer_projection_norm.weight", "per_layer_proj_norm.{}", _INPUT, scope="first"),
)  # fmt: skip
_INPUT_ROWS = (
    own(LAYER + "per_layer_input_gate.weight", "per_layer_input_gate.{}", _INPUT, _HIDDEN),
    own(LAYER + "per_layer_projection.weight", "per_layer_projection.{}", _HIDDEN, _INPUT),
    *_norms(post_per_layer_input_norm="post_per_layer_input_norm"),
)
_DENSE_ROWS = (
    *mlp(),
    *_norms(
        input_layernorm="input_layernorm",
        post_attention_layernorm="post_self_attn_layernorm",
        pre_feedforward_layernorm="pre_mlp_layernorm",
        post_feedforward_layernorm="post_mlp_layernorm",
    ),
    *(row._replace(when=_INPUT) for row in _INPUT_ROWS),
)
# Beside the experts, the MLP is a shared expert with norms of its own.
_MIXED_ROWS = (
    Row(LAYER + "input_layernorm.weight", Role.ATTENTION_NORM),
    Row(LAYER + "post_attention_layernorm.weight", Role.POST_ATTENTION_NORM),
    Row(LAYER + "pre_feedforward_layernorm_2.weight", Role.MLP_NORM),
    *gated("mlp", SHARED),
    Row(LAYER + "router.proj.weight", Role.ROUTER),
    own(LAYER + "router.scale", "mlp.router.scale", _HIDDEN),
    own(LAYER + "router.per_expert_scale", "mlp.router.per_expert_scale", "num_experts"),
    Row(LAYER + "experts.gate_up_proj", GATE_UP),
    Row(LAYER + "experts.down_proj", Role.EXPERT_DOWN),
    *_norms(
        pre_feedforward_layernorm="pre_shared_expert_layernorm",
        post_feedforward_layernorm_1="mlp.post_shared_expert_layernorm",
        post_feedforward_layernorm_2="mlp.post_moe_layernorm",
        post_feedforward_layernorm="post_ffn_layernorm",
    ),
    # No Megatron model has both these and experts.
    *(row._replace(role=Custom(row.roles[0].name), when=_INPUT) for row in _INPUT_ROWS),
)

GEMMA4 = Family(
    "gemma4_text", "Gemma4ForCausalLM",
    rows=(
        *ENDS,
        *(row._replace(when=_INPUT) for row in _INPUT_ENDS),
        *_ATTENTION,
        *of_kind(_DENSE, _DENSE_ROWS),
        *of_kind(_MIXED, _MIXED_ROWS),
        Row(LAYER + "layer_scalar", _SCALAR, shape=(1,)),
    ),
    defaults=defaults_of("gemma4_text", global_head_dim=512, sliding_window_pattern=6),
    keys={
        "hidden_act": "hidden_activation",
        "num_experts_per_tok": "top_k_experts",
        "shared_expert_intermediate_size": "intermediate_size",
    },
    sparse=lambda settings, layer: bool(settings["enable_moe_block"]),
    kind=lambda settings, layer: _MIXED if settings["enable_moe_block"] else _DENSE,
    per_layer=_layer,
    unused=tuple(f"self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")),
    traits=frozenset({"scaled_embedding", "softmax_after_top_k"}),
    needs=("Gemma 4's attention: unscaled scores, normalized values, and the heads and shared keys of each layer",),
    harmless=(
        "attention_k_eq_v", "enable_moe_block", "expert_intermediate_size", "global_head_dim",
        "num_global_key_value_heads", "num_kv_shared_layers", "per_layer_config", "use_double_wide_mlp",
    ),
)  # fmt: skip

FAMILIES = (GEMMA4,)
