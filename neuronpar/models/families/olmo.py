"""Ai2's OLMo."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    NORMS,
    attention,
    every_layer,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

OLMOE = Family(
    "olmoe", "OlmoeForCausalLM",
    rows=(
        *ENDS,
        *attention(),
        Row(LAYER + "self_attn.q_norm.weight", Role.Q_NORM, shape=Role.Q.shape[:1]),
        Row(LAYER + "self_attn.k_norm.weight", Role.K_NORM, shape=Role.K.shape[:1]),
        *EXPERTS,
        *NORMS,
    ),
    defaults=defaults_of("olmoe"),
    keys={"moe_intermediate_size": "intermediate_size"},
    sparse=every_layer,
    fused_experts=FUSED_EXPERTS,
    order=(),
)  # fmt: skip

FAMILIES = (OLMOE,)
