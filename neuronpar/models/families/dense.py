"""Architectures without experts."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, LAYER, NORMS, attention, head_norms, mlp, sizes
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

LLAMA = Family(
    "llama", "LlamaForCausalLM",
    rows=(*ENDS, *attention(), *mlp(bias="mlp_bias"), *NORMS),
    defaults=sizes(32000, 4096, 11008, 32, 32, max_position_embeddings=2048),
    harmless=("is_llama_config", "max_sequence_length"),
    order=(),
)  # fmt: skip

MISTRAL = Family(
    "mistral", "MistralForCausalLM",
    rows=(*ENDS, *attention(False, False), *mlp(), *NORMS),
    defaults=sizes(
        32000, 4096, 14336, 32, 32, num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    ),
    order=(),
)  # fmt: skip

_QWEN = sizes(151936, 4096, 22016, 32, 32, num_key_value_heads=32, max_position_embeddings=32768)
_QWEN |= {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}

QWEN2 = Family(
    "qwen2", "Qwen2ForCausalLM",
    rows=(*ENDS, *attention(True, False), *mlp(), *NORMS),
    defaults=_QWEN,
    order=(),
)  # fmt: skip

QWEN3 = Family(
    "qwen3", "Qwen3ForCausalLM",
    rows=(*ENDS, *attention(), *head_norms(), *mlp(), *NORMS),
    defaults=_QWEN | {"head_dim": 128},
    order=(),
)  # fmt: skip

GRANITE = Family(
    "granite", "GraniteForCausalLM",
    rows=LLAMA.rows,
    defaults=sizes(
        32000, 4096, 11008, 32, 32, max_position_embeddings=2048,
        embedding_multiplier=1.0, logits_scaling=1.0, residual_multiplier=1.0, attention_multiplier=1.0,
    ),
    order=(),
)  # fmt: skip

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
    defaults=sizes(
        32064, 3072, 8192, 32, 32, max_position_embeddings=4096, rms_norm_eps=1e-5, sliding_window=None,
        partial_rotary_factor=1.0,
    ),
    # The first matters only to a scaled RoPE, which is looked at itself.
    harmless=("original_max_position_embeddings", "full_attn_mod", "interpolate_factor"),
    order=(Role.OUT, Role.Q, Role.K, Role.V),
)  # fmt: skip

_GEMMA_NORMS = (
    Row(LAYER + "input_layernorm.weight", Role.ATTENTION_NORM),
    Row(LAYER + "post_attention_layernorm.weight", Role.POST_ATTENTION_NORM),
    Row(LAYER + "pre_feedforward_layernorm.weight", Role.MLP_NORM),
    Row(LAYER + "post_feedforward_layernorm.weight", Role.POST_MLP_NORM),
)
_GEMMA = sizes(
    256000, 2304, 9216, 26, 8, num_key_value_heads=4, head_dim=256, tie_word_embeddings=True,
    hidden_activation="gelu_pytorch_tanh", query_pre_attn_scalar=256, sliding_window=4096,
    sliding_window_pattern=2,
)  # fmt: skip

GEMMA2 = Family(
    "gemma2", "Gemma2ForCausalLM",
    rows=(*ENDS, *attention(), *mlp(), *_GEMMA_NORMS),
    defaults=_GEMMA | {
        "max_position_embeddings": 8192, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0,
    },
    keys={"hidden_act": "hidden_activation"},
    traits=frozenset({"unit_offset_norm", "scaled_embedding"}),
    harmless=("sliding_window_size",),
    order=(),
)  # fmt: skip

GEMMA3 = Family(
    "gemma3_text", "Gemma3ForCausalLM",
    rows=(*ENDS, *attention(), *head_norms(), *mlp(), *_GEMMA_NORMS),
    defaults=_GEMMA | {
        "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0, "sliding_window_pattern": 6,
    },
    keys=GEMMA2.keys,
    traits=GEMMA2.traits,
    order=(),
)  # fmt: skip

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
    defaults={
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True,
        "scale_attn_weights": True,
    },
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

FAMILIES = (LLAMA, MISTRAL, QWEN2, QWEN3, GRANITE, PHI3, GEMMA2, GEMMA3, GPT2)
