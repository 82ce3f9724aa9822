"""EXAONE's mixture of experts. Unlike EXAONE 4, it has its norms before attention and the MLP."""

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
    gated,
    head_norms,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.families.exaone import EXAONE4
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, LayerKind, Prediction, Row

_WINDOWS = {key: EXAONE4.defaults[key] for key in ("layer_types", "no_rope_layers")}

EXAONE_MOE = Family(
    "exaone_moe", "ExaoneMoeForCausalLM",
    rows=(
        *ENDS, *attention(False, False), *head_norms(), *mlp(), *EXPERTS,
        Row(LAYER + "mlp.e_score_correction_bias", Role.ROUTER_CORRECTION),
        *gated("mlp.shared_experts", SHARED),
        *NORMS,
    ),
    defaults=defaults_of("exaone_moe", **_WINDOWS),
    keys={"n_shared_experts": "num_shared_experts"},
    sparse=by_mlp_types,
    fused_experts=(*FUSED_EXPERTS, Row(LAYER + "mlp.gate.e_score_correction_bias", Role.ROUTER_CORRECTION)),
    other_endings={"mlp.e_score_correction_bias": "mlp.gate.e_score_correction_bias"},
    traits=frozenset({"sigmoid_router"}),
    harmless=("is_moe_layer", "mlp_layer_types"),
    fused_order=ROUTER_LAST,
    prediction=Prediction(
        "mtp.layers.{layer}.", lambda settings: [LayerKind(False)], "mtp.pre_fc_norm_embedding.weight",
        "mtp.pre_fc_norm_hidden.weight", "mtp.fc.weight", "mtp.norm.weight",
    ),
)  # fmt: skip

FAMILIES = (EXAONE_MOE,)
