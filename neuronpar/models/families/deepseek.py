"""DeepSeek, and the models that are built like it."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    BALANCED_EXPERTS,
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LATENT_ATTENTION,
    NORMS,
    ROUTED_EXPERTS,
    ROUTER_LAST,
    SHARED,
    after_dense_layers,
    after_the_last,
    attention,
    gated,
    head_norms,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.table import Family

DEEPSEEK_V3 = Family(
    "deepseek_v3", "DeepseekV3ForCausalLM",
    rows=(*ENDS, *LATENT_ATTENTION, *mlp(), *BALANCED_EXPERTS, *NORMS),
    defaults=defaults_of("deepseek_v3"),
    keys=ROUTED_EXPERTS,
    sparse=after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"sigmoid_router"}),
    harmless=("aux_loss_alpha", "ep_size", "qk_head_dim", "seq_aux"),
    order=ROUTER_LAST,
    prediction=after_the_last(),
)  # fmt: skip

_V2_MLPS = (
    *mlp(bias="mlp_bias"),
    *EXPERTS,
    *gated("mlp.shared_experts", SHARED, "mlp_bias", "n_shared_experts"),
)
DEEPSEEK_V2 = Family(
    "deepseek_v2", "DeepseekV2ForCausalLM",
    rows=(*ENDS, *LATENT_ATTENTION, *_V2_MLPS, *NORMS),
    defaults=defaults_of("deepseek_v2"),
    keys=ROUTED_EXPERTS,
    sparse=after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"unnormalized_router"}),
    harmless=DEEPSEEK_V3.harmless,
    order=ROUTER_LAST,
)  # fmt: skip

YOUTU = Family(
    "youtu", "YoutuForCausalLM",
    rows=(*ENDS, *LATENT_ATTENTION, *mlp(), *NORMS),
    defaults=defaults_of("youtu"),
    harmless=("embedding_initializer_range", "qk_head_dim"),
    order=(),
)  # fmt: skip

DOTS1 = Family(
    "dots1", "Dots1ForCausalLM",
    rows=(*ENDS, *attention(), *head_norms(), *mlp(), *BALANCED_EXPERTS, *NORMS),
    defaults=defaults_of("dots1"),
    keys=ROUTED_EXPERTS,
    sparse=after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=DEEPSEEK_V3.traits,
    order=ROUTER_LAST,
)  # fmt: skip

FAMILIES = (DEEPSEEK_V3, DEEPSEEK_V2, YOUTU, DOTS1)
