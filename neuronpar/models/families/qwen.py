"""Qwen2 and Qwen3, and the models that are built like them."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    NORMS,
    ROUTER_LAST,
    SHARED,
    attention,
    by_mlp_types,
    by_step,
    gated,
    head_norms,
    layer_types,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

QWEN2 = Family(
    "qwen2", "Qwen2ForCausalLM",
    rows=(*ENDS, *attention(True, False), *mlp(), *NORMS),
    defaults=defaults_of("qwen2"),
    order=(),
)  # fmt: skip

QWEN3 = Family(
    "qwen3", "Qwen3ForCausalLM",
    rows=(*ENDS, *attention(), *head_norms(), *mlp(), *NORMS),
    defaults=defaults_of("qwen3"),
    order=(),
)  # fmt: skip

QWEN2_MOE = Family(
    "qwen2_moe", "Qwen2MoeForCausalLM",
    rows=(
        *ENDS, *attention("qkv_bias", False), *mlp(), *EXPERTS, *gated("mlp.shared_expert", SHARED),
        Row(LAYER + "mlp.shared_expert_gate.weight", Role.SHARED_SCALE),
        *NORMS,
    ),
    defaults=defaults_of("qwen2_moe", sliding_window_pattern=2),
    sparse=by_step,
    fused_experts=FUSED_EXPERTS,
    order=(),
)  # fmt: skip

QWEN3_MOE = Family(
    "qwen3_moe", "Qwen3MoeForCausalLM",
    rows=(*ENDS, *attention(), *head_norms(), *mlp(), *EXPERTS, *NORMS),
    defaults=defaults_of("qwen3_moe"),
    sparse=by_step,
    fused_experts=FUSED_EXPERTS,
    order=(),
    fused_order=ROUTER_LAST,
)  # fmt: skip

MELLUM = Family(
    "mellum", "MellumForCausalLM",
    rows=QWEN3_MOE.rows,
    defaults=defaults_of(
        "mellum", layer_types=layer_types(lambda settings, layer: False), partial_rotary_factor=1.0
    ),
    sparse=lambda settings, layer: not settings["mlp_layer_types"] or by_mlp_types(settings, layer),
    fused_experts=FUSED_EXPERTS,
    harmless=("mlp_layer_types", "mtp_layer_types", "mtp_mlp_layer_types"),
    fused_order=ROUTER_LAST,
)  # fmt: skip

FAMILIES = (QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE, MELLUM)
