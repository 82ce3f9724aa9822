"""DeepSeek-V3.2 and GLM-5, whose latent attention looks only at the tokens that an indexer chooses."""

from __future__ import annotations

from dataclasses import replace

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
    mlp,
    of_kind,
    of_layer,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row

_INDEXER = (
    Row(LAYER + "self_attn.indexer.wq_b.weight", Role.INDEX_Q),
    Row(LAYER + "self_attn.indexer.wk.weight", Role.INDEX_K),
    Row(LAYER + "self_attn.indexer.k_norm.weight", Role.INDEX_K_NORM, bias=True),
    Row(LAYER + "self_attn.indexer.weights_proj.weight", Role.INDEX_WEIGHTS),
)
_REST = (*mlp(), *BALANCED_EXPERTS, *NORMS)
_KINDS = {"F": "full", "full": "full", "S": "shared", "shared": "shared"}


def _sparse(settings: Settings, layer: int) -> bool:
    if settings["mlp_layer_types"]:
        return of_layer(settings, "mlp_layer_types", layer, {"dense": False, "sparse": True})
    return after_dense_layers(settings, layer)


def _kind(settings: Settings, layer: int) -> str:
    """A "shared" layer has no indexer, and takes the choice of the last one before it."""
    for key in ("indexer_types", "index_topk_pattern"):
        if settings[key]:
            return of_layer(settings, key, layer, _KINDS)
    since = max(layer - settings["index_skip_topk_offset"] + 1, 0)
    return "shared" if since % max(settings["index_topk_freq"], 1) else "full"


DEEPSEEK_V32 = Family(
    "deepseek_v32", "DeepseekV32ForCausalLM",
    rows=(*ENDS, *LATENT_ATTENTION, *_INDEXER, *_REST),
    defaults=defaults_of("deepseek_v32"),
    keys=ROUTED_EXPERTS,
    sparse=_sparse,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"sigmoid_router"}),
    harmless=(
        "aux_loss_alpha", "ep_size", "index_skip_topk_offset", "index_topk_freq", "index_topk_pattern",
        "indexer_rope_interleave", "indexer_types", "mlp_layer_types", "qk_head_dim", "seq_aux",
    ),
    prediction=after_the_last(),
    fused_order=ROUTER_LAST,
)  # fmt: skip

GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    rows=(*ENDS, *LATENT_ATTENTION, *of_kind("full", _INDEXER), *_REST),
    defaults=defaults_of("glm_moe_dsa", index_topk_freq=1, index_skip_topk_offset=2),
    kind=_kind,
    prediction=after_the_last("full", copies=False),
)

FAMILIES = (DEEPSEEK_V32, GLM_MOE_DSA)
