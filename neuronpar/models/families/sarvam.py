"""Sarvam's models and Param 2, which transformers builds with the classes of DeepSeek-V3 and GLM-4.5."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    NORMS,
    ROUTED_EXPERTS,
    ROUTER_LAST,
    SHARED,
    after_dense_layers,
    attention,
    gated,
    head_norms,
    mlp,
)
from neuronpar.models.families.deepseek import DEEPSEEK_V3
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row


def _older(key: str, default: object) -> Callable[[Settings], object]:
    """The default of a setting that the releases have under another key."""
    return lambda settings: default if settings[key] is None else settings[key]


def _defaults(model_type: str) -> dict[str, Any]:
    declared = defaults_of(model_type)
    return declared | {"n_shared_experts": _older("num_shared_experts", declared["n_shared_experts"])}


_HARMLESS = ("moe_router_enable_expert_bias", "num_shared_experts", "router_dtype")

SARVAM_MLA = Family(
    "sarvam_mla", "SarvamMLAForCausalLM",
    rows=DEEPSEEK_V3.rows,
    defaults=_defaults("sarvam_mla"),
    keys=ROUTED_EXPERTS,
    sparse=after_dense_layers,
    fused_experts=FUSED_EXPERTS,
    traits=DEEPSEEK_V3.traits,
    harmless=(*_HARMLESS, "default_theta", "q_head_dim", "qk_head_dim", "use_qk_norm"),
    fused_order=ROUTER_LAST,
)  # fmt: skip

SARVAM_MOE = Family(
    "sarvam_moe", "SarvamMoEForCausalLM",
    rows=(
        Row("model.word_embeddings.weight", Role.EMBEDDING),
        *ENDS[1:],
        Row(LAYER + "attention.query_key_value.weight", (Role.Q, Role.K, Role.V), "attention_bias"),
        Row(LAYER + "attention.dense.weight", Role.OUT),
        Row(LAYER + "attention.query_layernorm.weight", Role.Q_NORM, when="use_qk_norm"),
        Row(LAYER + "attention.key_layernorm.weight", Role.K_NORM, when="use_qk_norm"),
        *mlp(),
        *EXPERTS,
        Row(LAYER + "mlp.gate.expert_bias", Role.ROUTER_CORRECTION),
        *gated("mlp.shared_experts", SHARED, when="n_shared_experts"),
        *NORMS,
    ),
    defaults=_defaults("sarvam_moe") | {"attention_bias": _older("use_qkv_bias", False)},
    keys=ROUTED_EXPERTS,
    sparse=after_dense_layers,
    fused_experts=(
        ENDS[0],
        *attention(out_bias=False),
        *head_norms("use_qk_norm"),
        *FUSED_EXPERTS,
        Row(LAYER + "mlp.gate.e_score_correction_bias", Role.ROUTER_CORRECTION),
    ),
    traits=DEEPSEEK_V3.traits,
    harmless=(*_HARMLESS, "moe_shared_expert_intermediate_size", "use_qkv_bias", "use_rmsnorm"),
    other_endings={"word_embeddings.weight": "embed_tokens.weight"},  # as the model is saved with no head
    fused_order=ROUTER_LAST,
)  # fmt: skip

PARAM2MOE = replace(
    SARVAM_MOE,
    model_type="param2moe",
    architecture="Param2MoEForCausalLM",
    defaults=_defaults("param2moe") | {"attention_bias": SARVAM_MOE.defaults["attention_bias"]},
)

FAMILIES = (SARVAM_MLA, SARVAM_MOE, PARAM2MOE)
