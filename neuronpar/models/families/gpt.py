"""GPT-2, and the models that descend from it."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, NORMS, attention, plain_mlp, with_biases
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

GPT_BIGCODE = Family(
    "gpt_bigcode", "GPTBigCodeForCausalLM",
    rows=tuple(
        row._replace(transposed=False, interleaved="num_key_value_heads" if Role.Q in row.roles else False)
        for row in GPT2.rows
    ),
    defaults=defaults_of(
        "gpt_bigcode",
        num_key_value_heads=lambda settings: 1 if settings["multi_query"] else settings.size("num_attention_heads"),
    ),
    keys=GPT2.keys,
    derived=(*GPT2.derived, "transformer.bias"),
    traits=GPT2.traits,
    # From the second line on, they are the settings of BigCode's own inference code.
    harmless=(
        *GPT2.harmless, "attention_softmax_in_fp32", "multi_query", "scale_attention_softmax_in_fp32",
        "inference_runner", "max_batch_size", "max_sequence_length", "pad_key_length", "pre_allocate_kv_cache",
        "validate_runner_input",
    ),
    order=(),
)  # fmt: skip

STARCODER2 = Family(
    "starcoder2", "Starcoder2ForCausalLM",
    rows=with_biases((*ENDS, *attention("use_bias", "use_bias"), *plain_mlp("c_fc", "c_proj", "use_bias"), *NORMS)),
    defaults=defaults_of("starcoder2"),
    keys={"rms_norm_eps": "norm_epsilon"},
    traits=GPT2.traits,
    # The releases keep these from the code that trained them.
    harmless=(
        "activation_function", "attention_softmax_in_fp32", "layer_norm_epsilon", "mlp_type", "norm_type",
        "scale_attention_softmax_in_fp32",
    ),
    order=(),
)  # fmt: skip

FAMILIES = (GPT2, GPT_BIGCODE, STARCODER2)
