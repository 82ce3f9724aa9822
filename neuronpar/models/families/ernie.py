"""Baidu's ERNIE 4.5."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    NORMS,
    SHARED,
    attention,
    gated,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row


def _in_range(settings: Settings, layer: int) -> bool:
    first, last = settings["moe_layer_start_index"], settings["moe_layer_end_index"]
    on_step = (layer + 1) % settings.size("moe_layer_interval") == 0
    return on_step and layer >= first and (last == -1 or layer <= last)


ERNIE = Family(
    "ernie4_5", "Ernie4_5ForCausalLM",
    rows=(*ENDS, *attention("use_bias", "use_bias"), *mlp(bias="use_bias"), *NORMS),
    defaults=defaults_of("ernie4_5"),
    traits=frozenset({"interleaved_rope"}),
    order=(),
)  # fmt: skip

_CORRECTION = Row(
    LAYER + "mlp.moe_statics.e_score_correction_bias", Role.ROUTER_CORRECTION, shape=(1, "num_experts")
)
ERNIE_MOE = Family(
    "ernie4_5_moe", "Ernie4_5_MoeForCausalLM",
    rows=(
        *(row._replace(bias="use_bias") if row.role is Role.HEAD else row for row in ENDS),
        *attention("use_bias", "use_bias"),
        *mlp(bias="use_bias"),
        _CORRECTION,
        *EXPERTS,
        *gated("mlp.shared_experts", SHARED, "use_bias", when="n_shared_experts"),
        *NORMS,
    ),
    defaults=defaults_of("ernie4_5_moe"),
    keys={
        "num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k", "n_shared_experts": "moe_num_shared_experts",
    },
    sparse=_in_range,
    fused_experts=(*FUSED_EXPERTS, _CORRECTION._replace(name=LAYER + "mlp.gate.moe_statics.e_score_correction_bias")),
    traits=frozenset({"interleaved_rope", "softmax_after_top_k"}),
    harmless=(
        "moe_capacity", "moe_gate", "moe_layer_end_index", "moe_layer_interval", "moe_layer_start_index",
        "moe_norm_min", "moe_use_aux_free",
    ),
    order=(),
)  # fmt: skip

FAMILIES = (ERNIE, ERNIE_MOE)
