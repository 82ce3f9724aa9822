"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net and the others gated attention."""

from __future__ import annotations

from dataclasses import replace

from neuronpar.models.families.blocks import (
    ENDS,
    EXPERTS,
    FUSED_EXPERTS,
    LAYER,
    NORMS,
    SHARED,
    attention,
    by_step,
    every_layer,
    gated,
    head_norms,
    mlp,
    of_kind,
    of_layer,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, LayerKind, Prediction, Row

_LINEAR, _FULL = "linear_attention", "full_attention"
_NET = LAYER + "linear_attn."
_QKV = (Role.DELTA_Q, Role.DELTA_K, Role.DELTA_V)
_BY_KEY_HEAD = (
    Row(_NET + "in_proj_qkvz.weight", (*_QKV, Role.DELTA_Z), interleaved="linear_num_key_heads"),
    Row(_NET + "in_proj_ba.weight", (Role.DELTA_BETA, Role.DELTA_ALPHA), interleaved="linear_num_key_heads"),
)
_APART = (
    Row(_NET + "in_proj_qkv.weight", _QKV),
    Row(_NET + "in_proj_z.weight", Role.DELTA_Z),
    Row(_NET + "in_proj_b.weight", Role.DELTA_BETA),
    Row(_NET + "in_proj_a.weight", Role.DELTA_ALPHA),
)
_INPUTS_LAST = (Role.DELTA_NORM, Role.DELTA_OUT, *(role for row in _APART for role in row.roles))
_SPARSE = (
    *EXPERTS,
    *gated("mlp.shared_expert", SHARED),
    Row(LAYER + "mlp.shared_expert_gate.weight", Role.SHARED_SCALE),
)


def _mixers(inputs: tuple[Row, ...]) -> tuple[Row, ...]:
    query, *others = attention()
    net = (
        Row(_NET + "dt_bias", Role.DELTA_DT),
        Row(_NET + "A_log", Role.DELTA_A),
        Row(_NET + "conv1d.weight", Role.DELTA_CONV),
        *inputs,
        Row(_NET + "norm.weight", Role.DELTA_NORM),
        Row(_NET + "out_proj.weight", Role.DELTA_OUT),
    )
    query = query._replace(role=(Role.Q, Role.Q_GATE), interleaved="num_attention_heads")
    return (*of_kind(_LINEAR, net), *of_kind(_FULL, (query, *others, *head_norms())))


def _kind(settings: Settings, layer: int) -> str:
    if settings["layer_types"]:
        return of_layer(settings, "layer_types", layer, {_LINEAR: _LINEAR, _FULL: _FULL})
    return _LINEAR if (layer + 1) % settings.size("full_attention_interval") else _FULL


def _prediction(sparse: bool) -> Prediction:
    return Prediction(
        "mtp.layers.{layer}.",
        lambda settings: [LayerKind(sparse, _FULL)],
        "mtp.pre_fc_norm_embedding.weight",
        "mtp.pre_fc_norm_hidden.weight",
        "mtp.fc.weight",
        "mtp.norm.weight",
    )


QWEN3_NEXT = Family(
    "qwen3_next", "Qwen3NextForCausalLM",
    rows=(*ENDS, *_mixers(_BY_KEY_HEAD), *mlp(), *_SPARSE, *NORMS),
    defaults=defaults_of("qwen3_next", full_attention_interval=4),
    sparse=by_step,
    kind=_kind,
    fused_experts=FUSED_EXPERTS,
    traits=frozenset({"unit_offset_norm"}),
    harmless=("attn_output_gate", "mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    prediction=_prediction(True),
    order=(),
)  # fmt: skip

QWEN3_5 = Family(
    "qwen3_5_text", "Qwen3_5ForCausalLM",
    rows=(*ENDS, *_mixers(_APART), *mlp(), *NORMS),
    defaults=defaults_of("qwen3_5_text", full_attention_interval=4),
    kind=_kind,
    traits=QWEN3_NEXT.traits,
    harmless=QWEN3_NEXT.harmless,
    prediction=_prediction(False),
    order=_INPUTS_LAST,
)  # fmt: skip

QWEN3_5_MOE = replace(
    QWEN3_NEXT,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    rows=(*ENDS, *_mixers(_APART), *_SPARSE, *NORMS),
    defaults=defaults_of("qwen3_5_moe_text", full_attention_interval=4),
    sparse=every_layer,
    order=_INPUTS_LAST,
    traits=QWEN3_NEXT.traits | {"softmax_after_top_k"},
)

FAMILIES = (QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE)
