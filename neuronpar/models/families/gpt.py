"""GPT-2, and the models that descend from it."""

from __future__ import annotations

from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

_BLOCK = "transformer.h.{layer}."
GPT2 = Family(
    "gpt2", "GPT2LMHeadModel",
    rows=(
        Row("transformer.wte.weight", Role.EMBEDDING),
        Row("transformer.wpe.weight", Role.POSITIONS),
        Row(_BLOCK + "ln_1.weight", Role.ATTENTION_NORM, bias=True),
        Row(_BLOCK + "attn.c_attn.weight", (Role.Q, Role.K, Role.V), bias=True, transposed=True),
        Row(_BLOCK + "attn.c_proj.weight", Role.OUT, bias=True, transposed=True),
        Row(_BLOCK + "ln_2.weight", Role.MLP_NORM, bias=True),
        Row(_BLOCK + "mlp.c_fc.weight", Role.UP, bias=True, transposed=True),
        Row(_BLOCK + "mlp.c_proj.weight", Role.DOWN, bias=True, transposed=True),
        Row("transformer.ln_f.weight", Role.FINAL_NORM, bias=True),
        Row("lm_head.weight", Role.HEAD),
    ),
    defaults=defaults_of("gpt2"),
    keys={
        "hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head",
        "intermediate_size": "n_inner", "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function", "rms_norm_eps": "layer_norm_epsilon",
    },
    derived=(".attn.bias", ".attn.masked_bias"),
    traits=frozenset({"layer_norm"}),
    harmless=(
        "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "summary_activation",
        "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj",
    ),
    order=(),
)  # fmt: skip

FAMILIES = (GPT2,)
