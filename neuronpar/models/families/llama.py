"""Meta's Llama."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    GATE_UP,
    LAYER,
    NORMS,
    ROUTER_LAST,
    SHARED,
    attention,
    gated,
    mlp,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row

LLAMA = Family(
    "llama", "LlamaForCausalLM",
    rows=(*ENDS, *attention(), *mlp(bias="mlp_bias"), *NORMS),
    defaults=defaults_of("llama"),
    harmless=("is_llama_config", "max_sequence_length"),
    order=(),
)  # fmt: skip


def _listed(settings: Settings, layer: int) -> bool:
    if settings["moe_layers"] is not None:
        return layer in settings["moe_layers"]
    return (layer + 1) % settings.size("interleave_moe_layer_step") == 0


LLAMA4 = Family(
    "llama4_text", "Llama4ForCausalLM",
    rows=(
        *ENDS,
        *attention(),
        *mlp("feed_forward"),
        Row(LAYER + "feed_forward.router.weight", Role.ROUTER),
        Row(LAYER + "feed_forward.experts.gate_up_proj", GATE_UP, transposed=True),
        Row(LAYER + "feed_forward.experts.down_proj", Role.EXPERT_DOWN, transposed=True),
        *gated("feed_forward.shared_expert", SHARED),
        *NORMS,
    ),
    defaults=defaults_of("llama4_text"),
    keys={
        "num_experts": "num_local_experts",
        "intermediate_size": "intermediate_size_mlp",
        "moe_intermediate_size": "intermediate_size",
        "shared_expert_intermediate_size": "intermediate_size",
    },
    sparse=_listed,
    traits=frozenset({"sigmoid_router", "router_scales_input", "interleaved_rope"}),
    # The first two matter only with attn_temperature_tuning, which is looked at itself.
    harmless=("attn_scale", "floor_scale", "for_llm_compressor"),
    order=ROUTER_LAST,
)  # fmt: skip


FAMILIES = (LLAMA, LLAMA4)
