"""Tiny models with adapters. Importing this skips a test module unless PEFT is installed."""

import pytest

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")

IDS = torch.arange(12).reshape(2, 6)
SMALL = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DENSE = {**SMALL, "intermediate_size": 44, "num_key_value_heads": 2}
BASES = {
    "llama": ("llama", DENSE),
    "tied": ("qwen2", {**DENSE, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", SMALL),
    "phi3": ("phi3", {**DENSE, "pad_token_id": 0}),
    "moe": ("qwen3_moe", {**DENSE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}),
    "no table": ("opt", {**SMALL, "ffn_dim": 44, "word_embed_proj_dim": 32}),
}
QV = ["q_proj", "v_proj"]
CASES = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
    ),
    "dora": ("llama", {"target_modules": ["o_proj", "up_proj"], "use_dora": True}),
    "biases": ("tied", {"bias": "all", "lora_bias": True}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied head": ("tied", {"target_modules": [*QV, "lm_head"]}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied and saved": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied factors": ("tied", {"target_modules": ["embed_tokens", *QV], "ensure_weight_tying": True}),
    "tokens": ("tied", {"trainable_token_indices": [3, 7]}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "transposed dora": ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "use_dora": True}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "experts": ("moe", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    "no table": ("no table", {"target_modules": [*QV, "embed_tokens"]}),
}


def base(case, seed=0, **changes):
    torch.manual_seed(seed)
    kind, settings = BASES[CASES[case][0]]
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def settings(case, **changes):
    given = (
        {"r": 4, "lora_alpha": 10, "target_modules": QV, "task_type": "CAUSAL_LM"} | CASES[case][1] | changes
    )
    return peft.LoraConfig(**given)


def wrapped(case, seed=0, **changes):
    return peft.get_peft_model(base(case, seed), settings(case, **changes)).eval()
