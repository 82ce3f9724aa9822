"""Ai2's OLMo."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    NORMS,
    NORMS_AFTER,
    attention,
    every_layer,
    layer_types,
    mlp,
    wide_norms,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.table import Family

OLMOE = Family(
    "olmoe", "OlmoeForCausalLM",
    rows=(*ENDS, *attention(), *wide_norms(), *EXPERTS, *NORMS),
    defaults=defaults_of("olmoe"),
    keys={"moe_intermediate_size": "intermediate_size"},
    sparse=every_layer,
    fused_experts=FUSED_EXPERTS,
    order=(),
)  # fmt: skip

OLMO2 = Family(
    "olmo2", "Olmo2ForCausalLM",
    rows=(*ENDS, *attention(), *wide_norms(), *mlp(), *NORMS_AFTER),
    defaults=defaults_of("olmo2"),
    order=(),
)  # fmt: skip

OLMO3 = Family(
    "olmo3", "Olmo3ForCausalLM",
    rows=OLMO2.rows,
    defaults=defaults_of("olmo3", layer_types=layer_types(lambda settings, layer: (layer + 1) % 4)),
    order=(),
)  # fmt: skip

FAMILIES = (OLMOE, OLMO2, OLMO3)
