"""Runs of rows that many families share."""

from __future__ import annotations

from typing import Any

from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Condition, Row

LAYER = "model.layers.{layer}."

ENDS = (
    Row("model.embed_tokens.weight", Role.EMBEDDING),
    Row("model.norm.weight", Role.FINAL_NORM),
    Row("lm_head.weight", Role.HEAD),
)
NORMS = (
    Row(LAYER + "input_layernorm.weight", Role.ATTENTION_NORM),
    Row(LAYER + "post_attention_layernorm.weight", Role.MLP_NORM),
)


def attention(
    qkv_bias: Condition = "attention_bias", out_bias: Condition = "attention_bias"
) -> tuple[Row, ...]:
    return (
        Row(LAYER + "self_attn.q_proj.weight", Role.Q, qkv_bias),
        Row(LAYER + "self_attn.k_proj.weight", Role.K, qkv_bias),
        Row(LAYER + "self_attn.v_proj.weight", Role.V, qkv_bias),
        Row(LAYER + "self_attn.o_proj.weight", Role.OUT, out_bias),
    )


def head_norms(when: Condition = True) -> tuple[Row, ...]:
    return (
        Row(LAYER + "self_attn.q_norm.weight", Role.Q_NORM, when=when),
        Row(LAYER + "self_attn.k_norm.weight", Role.K_NORM, when=when),
    )


def mlp(module: str = "mlp", bias: Condition = False) -> tuple[Row, ...]:
    return gated(module, (Role.GATE, Role.UP, Role.DOWN), bias=bias)


def gated(
    module: str, roles: tuple[Role, ...], bias: Condition = False, when: Condition = True
) -> tuple[Row, ...]:
    return tuple(
        Row(f"{LAYER}{module}.{name}_proj.weight", role, bias, when)
        for name, role in zip(("gate", "up", "down"), roles, strict=True)
    )


GATE_UP = (Role.EXPERT_GATE, Role.EXPERT_UP)
_ROUTER = Row(LAYER + "mlp.gate.weight", Role.ROUTER)
EXPERTS = (_ROUTER, *gated("mlp.experts.{expert}", (*GATE_UP, Role.EXPERT_DOWN)))
FUSED_EXPERTS = (
    _ROUTER,
    Row(LAYER + "mlp.experts.gate_up_proj", GATE_UP),
    Row(LAYER + "mlp.experts.down_proj", Role.EXPERT_DOWN),
)


def every_layer(settings: Settings, layer: int) -> bool:
    return True


def sizes(vocab: int, hidden: int, mlp: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    """A config class's defaults."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        **others,
    }
