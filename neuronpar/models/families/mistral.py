"""Mistral's models."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    FUSED_EXPERTS,
    LOCAL_EXPERTS,
    MIXTRAL_EXPERTS,
    NORMS,
    attention,
    every_layer,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family

MISTRAL = Family(
    "mistral", "MistralForCausalLM",
    rows=(*ENDS, *attention(False, False), *mlp(), *NORMS),
    defaults=defaults_of("mistral"),
    order=(),
)  # fmt: skip

MIXTRAL = Family(
    "mixtral", "MixtralForCausalLM",
    rows=(*ENDS, *attention(False, False), *MIXTRAL_EXPERTS, *NORMS),
    defaults=defaults_of("mixtral"),
    keys=LOCAL_EXPERTS,
    sparse=every_layer,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"softmax_after_top_k"}),
    order=(Role.EXPERT_DOWN, Role.EXPERT_UP),
)  # fmt: skip

MINISTRAL = Family(
    "ministral", "MinistralForCausalLM",
    rows=MISTRAL.rows,
    defaults=defaults_of("ministral", head_dim=None),
    order=(),
)  # fmt: skip

MINISTRAL3 = Family(
    "ministral3", "Ministral3ForCausalLM",
    rows=MISTRAL.rows,
    defaults=defaults_of("ministral3"),
    order=(),
)  # fmt: skip

FAMILIES = (MISTRAL, MIXTRAL, MINISTRAL, MINISTRAL3)
