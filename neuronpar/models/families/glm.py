"""GLM, and the models that are built like it."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    BALANCED_EXPERTS,
    ENDS,
    FUSED_EXPERTS,
    LATENT_ATTENTION,
    LAYER,
    NORMS,
    ROUTED_EXPERTS,
    ROUTER_LAST,
    after_dense_layers,
    after_the_last,
    attention,
    by_mlp_types,
    every_layer,
    head_norms,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row


def _after_the_first(settings: Settings, layer: int) -> bool:
    """transformers pays no heed to `first_k_dense_replace` here."""
    return by_mlp_types(settings, layer) if settings["mlp_layer_types"] else layer > 0


GLM = Family(
    "glm", "GlmForCausalLM",
    rows=(
        *ENDS,
        *attention(out_bias=False),
        Row(LAYER + "mlp.gate_up_proj.weight", (Role.GATE, Role.UP)),
        Row(LAYER + "mlp.down_proj.weight", Role.DOWN),
        *NORMS,
    ),
    defaults=defaults_of("glm"),
    traits=frozenset({"interleaved_rope"}),
    order=(),
)  # fmt: skip

GLM4 = Family(
    "glm4", "Glm4ForCausalLM",
    rows=(
        *GLM.rows,
        Row(LAYER + "post_self_attn_layernorm.weight", Role.POST_ATTENTION_NORM),
        Row(LAYER + "post_mlp_layernorm.weight", Role.POST_MLP_NORM),
    ),
    defaults=defaults_of("glm4"),
    traits=GLM.traits,
    order=(),
)  # fmt: skip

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

GLM4_MOE_LITE = Family(
    "glm4_moe_lite", "Glm4MoeLiteForCausalLM",
    rows=(*ENDS, *LATENT_ATTENTION, *mlp(), *BALANCED_EXPERTS, *NORMS),
    defaults=defaults_of("glm4_moe_lite"),
    keys=ROUTED_EXPERTS,
    sparse=_after_the_first,
    fused_experts=FUSED_EXPERTS,
    traits=GLM4_MOE.traits,
    harmless=("first_k_dense_replace", "mlp_layer_types", "qk_head_dim"),
    fused_order=ROUTER_LAST,
    prediction=after_the_last(),
)  # fmt: skip

SOLAR_OPEN = Family(
    "solar_open", "SolarOpenForCausalLM",
    rows=(*ENDS, *attention(out_bias=False), *BALANCED_EXPERTS, *NORMS),
    defaults=defaults_of("solar_open", partial_rotary_factor=1.0),
    keys=ROUTED_EXPERTS,
    sparse=every_layer,
    fused_experts=FUSED_EXPERTS,
    traits=GLM4_MOE.traits,
    fused_order=ROUTER_LAST,
)  # fmt: skip

FAMILIES = (GLM, GLM4, GLM4_MOE, GLM4_MOE_LITE, SOLAR_OPEN)
