"""Hunyuan 3, whose files name the router and the shared expert otherwise than its class does."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    FUSED_EXPERTS,
    GATE_UP,
    LAYER,
    NORMS,
    SHARED,
    after_the_last,
    attention,
    by_mlp_types,
    gated,
    head_norms,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

HY_V3 = Family(
    "hy_v3", "HYV3ForCausalLM",
    rows=(
        *ENDS, *attention(), *head_norms(), *mlp(bias="mlp_bias"),
        Row(LAYER + "mlp.router.gate.weight", Role.ROUTER),
        *gated("mlp.experts.{expert}", (*GATE_UP, Role.EXPERT_DOWN)),
        Row(LAYER + "mlp.expert_bias", Role.ROUTER_CORRECTION),
        *gated("mlp.shared_mlp", SHARED, "mlp_bias"),
        *NORMS,
    ),
    defaults=defaults_of("hy_v3", first_k_dense_replace=1, norm_topk_prob=True),
    keys={"n_shared_experts": "num_shared_experts", "routed_scaling_factor": "router_scaling_factor"},
    sparse=by_mlp_types,
    fused_experts=(
        *FUSED_EXPERTS,
        Row(LAYER + "mlp.e_score_correction_bias", Role.ROUTER_CORRECTION),
        *gated("mlp.shared_experts", SHARED, "mlp_bias"),
    ),
    fused_order=(),
    precise=(".expert_bias",),
    traits=frozenset({"sigmoid_router"}),
    harmless=(
        "enable_attention_fp32_softmax", "enable_lm_head_fp32", "enable_moe_fp32_combine", "expert_hidden_dim",
        "mlp_layer_types", "moe_router_enable_expert_bias", "moe_router_use_sigmoid", "qk_norm", "route_norm",
    ),
    prediction=after_the_last(copies=False)._replace(final_norm="model.layers.{first}.final_layernorm.weight"),
)  # fmt: skip

FAMILIES = (HY_V3,)
