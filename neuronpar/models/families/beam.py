"""Beam: gated attention with a bias for each head's gate, and norms around attention and the MLP."""

from __future__ import annotations

from typing import Any

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    attention,
    by_mlp_types,
    head_norms,
    layer_types,
    mlp,
    own,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role, Split
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row


def _slides(settings: Settings, layer: int) -> bool:
    return (layer + 1) % 6 != 0 and layer + 1 < settings.size("num_hidden_layers")


def _rope(settings: Settings) -> dict[str, Any]:
    return {"sliding_attention": {"rope_theta": settings["rope_local_base_freq"]}, "full_attention": None}


def _rope_layers(settings: Settings) -> list[int]:
    return [int(settings["rope_parameters"].get(kind) is not None) for kind in settings["layer_types"]]


def _mlp_types(settings: Settings) -> list[str]:
    return ["dense" if layer < 3 else "sparse" for layer in range(settings.size("num_hidden_layers"))]


BEAM = Family(
    "beam", "BeamForCausalLM",
    rows=(
        *ENDS, *attention(), *head_norms(),
        Row(LAYER + "self_attn.gate_proj.weight", Role.Q_GATE),
        own(LAYER + "self_attn.gate_bias", "self_attention.output_gate_bias.bias", "num_attention_heads", cut=Split(0)),
        *mlp(), *EXPERTS,
        Row(LAYER + "mlp.gate.e_score_correction_bias", Role.ROUTER_CORRECTION),
        Row(LAYER + "input_layernorm.weight", Role.ATTENTION_NORM),
        own(LAYER + "post_attention_layernorm.weight", "post_self_attn_layernorm.{}", "hidden_size"),
        Row(LAYER + "pre_feedforward_layernorm.weight", Role.MLP_NORM),
        own(LAYER + "post_feedforward_layernorm.weight", "post_mlp_layernorm.{}", "hidden_size"),
    ),
    defaults=defaults_of(
        "beam", mlp_layer_types=_mlp_types, layer_types=layer_types(_slides), no_rope_layers=_rope_layers,
        rope_parameters=_rope,
    ),
    sparse=by_mlp_types,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"sigmoid_router"}),
    needs=("residuals scaled by depth, and queries scaled by position in the layers without RoPE",),
    harmless=("mlp_layer_types",),
)  # fmt: skip

FAMILIES = (BEAM,)
