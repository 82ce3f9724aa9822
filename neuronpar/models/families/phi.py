"""Microsoft's Phi."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, LAYER, NORMS
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

PHI3 = Family(
    "phi3", "Phi3ForCausalLM",
    rows=(
        *ENDS,
        Row(LAYER + "self_attn.qkv_proj.weight", (Role.Q, Role.K, Role.V)),
        Row(LAYER + "self_attn.o_proj.weight", Role.OUT),
        Row(LAYER + "mlp.gate_up_proj.weight", (Role.GATE, Role.UP)),
        Row(LAYER + "mlp.down_proj.weight", Role.DOWN),
        *NORMS,
    ),
    defaults=defaults_of("phi3"),
    # The first matters only to a scaled RoPE, which is looked at itself.
    harmless=("original_max_position_embeddings", "full_attn_mod", "interpolate_factor"),
    order=(Role.OUT, Role.Q, Role.K, Role.V),
)  # fmt: skip

FAMILIES = (PHI3,)
