"""Tiny Hugging Face checkpoints in which every tensor, norms and biases included, is random."""

import torch
import transformers
from safetensors.torch import load_file

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "pad_token_id": None,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3-one-group": ("qwen3", {"head_dim": 16, "num_key_value_heads": 1, "num_hidden_layers": 3}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2-moe": ("qwen2_moe", {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 24}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "num_experts": 12, "norm_topk_prob": True}),
    "deepseek": (
        "deepseek_v3",
        {
            **EXPERTS,
            "n_routed_experts": 4,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "q_lora_rank": 12,
            "kv_lora_rank": 8,
            "qk_nope_head_dim": 8,
            "qk_rope_head_dim": 4,
            "v_head_dim": 6,
        },
    ),
}


def save(name, folder, **options):
    model_type, sizes = CONFIGS[name]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    )
    torch.manual_seed(0)
    for key, tensor in model.state_dict().items():
        tensor.normal_(mean=float("norm" in key), std=0.1)
    model.save_pretrained(folder, **options)
    return folder


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_files(actual, expected):
    torch.testing.assert_close(stored(actual), stored(expected), rtol=0, atol=0)
