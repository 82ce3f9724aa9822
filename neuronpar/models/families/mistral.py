"""Mistral's models."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    FUSED_EXPERTS,
    LAYER,
    LOCAL_EXPERTS,
    NORMS,
    attention,
    every_layer,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

MISTRAL = Family(
    "mistral", "MistralForCausalLM",
    rows=(*ENDS, *attention(False, False), *mlp(), *NORMS),
    defaults=defaults_of("mistral"),
    order=(),
)  # fmt: skip

MIXTRAL = Family(
    "mixtral", "MixtralForCausalLM",
    rows=(
        *ENDS,
        *attention(False, False),
        Row(LAYER + "block_sparse_moe.gate.weight", Role.ROUTER),
        Row(LAYER + "block_sparse_moe.experts.{expert}.w1.weight", Role.EXPERT_GATE),
        Row(LAYER + "block_sparse_moe.experts.{expert}.w3.weight", Role.EXPERT_UP),
        Row(LAYER + "block_sparse_moe.experts.{expert}.w2.weight", Role.EXPERT_DOWN),
        *NORMS,
    ),
    defaults=defaults_of("mixtral"),
    keys=LOCAL_EXPERTS,
    sparse=every_layer,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"softmax_after_top_k"}),
    order=(Role.EXPERT_DOWN, Role.EXPERT_UP),
)  # fmt: skip

FAMILIES = (MISTRAL, MIXTRAL)
