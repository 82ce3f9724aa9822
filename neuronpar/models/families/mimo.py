"""MiMo-V2-Flash. Its sliding-window layers have sinks and more KV heads, and its values are narrower than its keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    NORMS,
    ROUTED_EXPERTS,
    ROUTER_LAST,
    attention,
    by_mlp_types,
    mlp,
    of_layer,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, LayerKind, Prediction, Row

_SLIDING, _FULL = "sliding_attention", "full_attention"
_STEP = "model.mtp.layers.{first}."


def _layer_types(settings: Settings) -> list[str]:
    layers = range(settings.size("num_hidden_layers"))
    slides = settings["hybrid_layer_pattern"] or [layer and (layer + 1) % 6 for layer in layers]
    return [_SLIDING if one else _FULL for one in slides]


def _mlp_types(settings: Settings) -> list[str]:
    listed = settings["moe_layer_freq"]
    sparse = listed if isinstance(listed, list) else range(settings.size("num_hidden_layers"))
    return ["sparse" if one else "dense" for one in sparse]


def _or_older(key: str, older: str) -> Callable[[Settings], Any]:
    """The release has keys of its own."""
    return lambda settings: settings[older] or defaults_of("mimo_v2_flash")[key]


def _kind(settings: Settings, layer: int) -> str:
    return of_layer(settings, "layer_types", layer, {_SLIDING: _SLIDING, _FULL: _FULL})


def _sliding(settings: Settings) -> dict[str, Any]:
    heads = settings["swa_num_key_value_heads"] or 2 * settings.size("num_key_value_heads")
    return {"num_key_value_heads": heads}


MIMO_V2_FLASH = Family(
    "mimo_v2_flash", "MiMoV2FlashForCausalLM",
    rows=(
        *ENDS, *attention(out_bias=False),
        Row(LAYER + "self_attn.attention_sink_bias", Role.SINKS, kind=_SLIDING),
        *mlp(), *EXPERTS,
        Row(LAYER + "mlp.gate.e_score_correction_bias", Role.ROUTER_CORRECTION),
        *NORMS,
    ),
    defaults=defaults_of(
        "mimo_v2_flash", layer_types=_layer_types, mlp_layer_types=_mlp_types,
        rms_norm_eps=_or_older("rms_norm_eps", "layernorm_epsilon"),
        rope_local_base_freq=_or_older("rope_local_base_freq", "swa_rope_theta"),
    ),
    fused_order=(Role.SINKS, Role.Q, Role.K, Role.V, Role.OUT, *ROUTER_LAST),
    needs=(
        "values of v_head_dim multiplied by attention_value_scale, and sinks and more KV heads only with the window",
    ),
    keys=ROUTED_EXPERTS,
    sparse=by_mlp_types,
    kind=_kind,
    per_layer=lambda settings, layer: _sliding(settings) if _kind(settings, layer) == _SLIDING else {},
    fused_experts=(*FUSED_EXPERTS, Row(LAYER + "self_attn.sinks", Role.SINKS, kind=_SLIDING)),
    other_endings={"self_attn.attention_sink_bias": "self_attn.sinks"},
    traits=frozenset({"sigmoid_router"}),
    harmless=(
        "add_swa_attention_sink_bias", "attention_chunk_size", "attention_value_scale", "hybrid_layer_pattern",
        "layernorm_epsilon", "mlp_layer_types", "moe_layer_freq", "sliding_window_size", "swa_head_dim",
        "swa_num_attention_heads", "swa_num_key_value_heads", "swa_rope_theta", "swa_v_head_dim",
    ),
    prediction=Prediction(
        "model.mtp.layers.{layer}.",
        lambda settings: [LayerKind(False, _SLIDING, tuple(_sliding(settings).items()))],
        _STEP + "enorm.weight", _STEP + "hnorm.weight", _STEP + "eh_proj.weight", _STEP + "final_layernorm.weight",
        other_endings={"post_attention_layernorm.weight": "pre_mlp_layernorm.weight"},
    ),
)  # fmt: skip

FAMILIES = (MIMO_V2_FLASH,)
