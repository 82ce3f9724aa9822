"""GPT-NeoX and Persimmon, which store each head's Q, K and V together."""

from __future__ import annotations

from neuronpar.models.families.blocks import LAYER, NORMS, plain_mlp, with_biases
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

_LAYER = "gpt_neox.layers.{layer}."
_QKV = (Role.Q, Role.K, Role.V)
_KEYS = {"rms_norm_eps": "layer_norm_eps", "num_key_value_heads": "num_attention_heads"}
_DECLARED = defaults_of("gpt_neox")

GPT_NEOX = Family(
    "gpt_neox", "GPTNeoXForCausalLM",
    rows=(
        Row("gpt_neox.embed_in.weight", Role.EMBEDDING),
        Row(_LAYER + "input_layernorm.weight", Role.ATTENTION_NORM, bias=True),
        Row(_LAYER + "post_attention_layernorm.weight", Role.MLP_NORM, bias=True),
        Row(_LAYER + "attention.query_key_value.weight", _QKV, "attention_bias", interleaved="num_attention_heads"),
        Row(_LAYER + "attention.dense.weight", Role.OUT, "attention_bias"),
        Row(_LAYER + "mlp.dense_h_to_4h.weight", Role.UP, bias=True),
        Row(_LAYER + "mlp.dense_4h_to_h.weight", Role.DOWN, bias=True),
        Row("gpt_neox.final_layer_norm.weight", Role.FINAL_NORM, bias=True),
        Row("embed_out.weight", Role.HEAD),
    ),
    defaults=_DECLARED | {"rotary_emb_base": _DECLARED["rope_theta"], "rotary_pct": _DECLARED["partial_rotary_factor"]},
    keys=_KEYS | {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    fused_experts=(Row("lm_head.weight", Role.HEAD),),
    derived=("rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias"),
    traits=frozenset({"layer_norm"}),
    order=(),
)  # fmt: skip

PERSIMMON = Family(
    "persimmon", "PersimmonForCausalLM",
    rows=with_biases((
        Row("model.embed_tokens.weight", Role.EMBEDDING),
        Row(LAYER + "self_attn.query_key_value.weight", _QKV, bias=True, interleaved="num_attention_heads"),
        Row(LAYER + "self_attn.dense.weight", Role.OUT, bias=True),
        Row(LAYER + "self_attn.q_layernorm.weight", Role.Q_NORM, when="qk_layernorm"),
        Row(LAYER + "self_attn.k_layernorm.weight", Role.K_NORM, when="qk_layernorm"),
        *plain_mlp("dense_h_to_4h", "dense_4h_to_h", bias=True),
        *NORMS,
        Row("model.final_layernorm.weight", Role.FINAL_NORM),
        Row("lm_head.weight", Role.HEAD),
    )),
    defaults=defaults_of("persimmon"),
    keys=_KEYS,
    traits=GPT_NEOX.traits,
    order=(),
)  # fmt: skip

FAMILIES = (GPT_NEOX, PERSIMMON)
