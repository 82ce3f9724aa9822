"""GLM."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    BALANCED_EXPERTS,
    ENDS,
    FUSED_EXPERTS,
    NORMS,
    ROUTED_EXPERTS,
    ROUTER_LAST,
    after_dense_layers,
    after_the_last,
    attention,
    head_norms,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.table import Family

GLM4_MOE = Family(
    "glm4_moe", "Glm4MoeForCausalLM",
    rows=(*ENDS, *attention(out_bias=False), *head_norms("use_qk_norm"), *mlp(), *BALANCED_EXPERTS, *NORMS),
    defaults=defaults_of("glm4_moe"),
    keys=ROUTED_EXPERTS,
    sparse=after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"sigmoid_router"}),
    order=ROUTER_LAST,
    prediction=after_the_last(),
)  # fmt: skip

FAMILIES = (GLM4_MOE,)
