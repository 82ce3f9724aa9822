"""DeepSeek, and the models that are built like it."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    BALANCED_EXPERTS,
    ENDS,
    FUSED_EXPERTS,
    LATENT_ATTENTION,
    NORMS,
    ROUTED_EXPERTS,
    ROUTER_LAST,
    after_dense_layers,
    after_the_last,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.table import Family

DEEPSEEK_V3 = Family(
    "deepseek_v3", "DeepseekV3ForCausalLM",
    rows=(
        *ENDS,
        *LATENT_ATTENTION,
        *mlp(), *BALANCED_EXPERTS, *NORMS,
    ),
    defaults=defaults_of("deepseek_v3"),
    keys=ROUTED_EXPERTS,
    sparse=after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"sigmoid_router"}),
    harmless=("aux_loss_alpha", "ep_size", "qk_head_dim", "seq_aux"),
    order=ROUTER_LAST,
    prediction=after_the_last(),
)  # fmt: skip

FAMILIES = (DEEPSEEK_V3,)
