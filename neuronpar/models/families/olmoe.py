"""OLMoE, whose Q and K norms span all heads."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    NORMS,
    attention,
    every_layer,
    sizes,
)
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
    defaults=sizes(
        50304, 2048, 2048, 16, 16, max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts=64,
        num_experts_per_tok=8, norm_topk_prob=False,
    ),
    keys={"moe_intermediate_size": "intermediate_size"},
    sparse=every_layer,
    fused_experts=FUSED_EXPERTS,
    order=(),
)  # fmt: skip

FAMILIES = (OLMOE,)
