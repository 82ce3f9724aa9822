"""MiniMax-M2."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    FUSED_EXPERTS,
    LAYER,
    LOCAL_EXPERTS,
    MIXTRAL_EXPERTS,
    NORMS,
    attention,
    every_layer,
    wide_norms,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role, Split
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row


def _rotary_part(settings: Settings) -> float:
    return settings.size("rotary_dim") / settings.size("head_dim") if settings["rotary_dim"] else 1.0


MINIMAX_M2 = Family(
    "minimax_m2", "MiniMaxM2ForCausalLM",
    rows=(
        *ENDS,
        *attention(False, False),
        *wide_norms(Split(0, "head_dim")),
        Row(LAYER + "block_sparse_moe.e_score_correction_bias", Role.ROUTER_CORRECTION),
        *MIXTRAL_EXPERTS,
        *NORMS,
    ),
    defaults=defaults_of("minimax_m2", partial_rotary_factor=_rotary_part),
    keys=LOCAL_EXPERTS,
    sparse=every_layer,
    fused_experts=(*FUSED_EXPERTS, Row(LAYER + "mlp.e_score_correction_bias", Role.ROUTER_CORRECTION)),
    traits=frozenset({"sigmoid_router", "normalized_router"}),
    # The releases state what transformers takes for granted, and prediction layers that they do not have.
    harmless=(
        "attn_type_list", "layernorm_full_attention_beta", "layernorm_linear_attention_beta", "layernorm_mlp_beta",
        "mlp_intermediate_size", "mtp_transformer_layers", "num_mtp_modules", "qk_norm_type", "rotary_dim",
        "shared_moe_mode", "use_mtp", "use_qk_norm", "use_routing_bias",
    ),
    fused_order=(),
)  # fmt: skip

FAMILIES = (MINIMAX_M2,)
