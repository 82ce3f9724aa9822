"""Generated checkpoints with the shapes of real models, kept between runs."""

import os
import tempfile
from pathlib import Path
from typing import Any

from neuronpar import HuggingFace
from neuronpar.testing.generate import generate

# Benchmarks read and write here, so point it at the disk that you want to measure.
SCRATCH = Path(
    os.environ.get("NEURONPAR_BENCHMARK_DIR") or Path(tempfile.gettempdir()) / "neuronpar-benchmarks"
)

LLAMA_1B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
MOE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 32768,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "moe_intermediate_size": 192,
    "num_hidden_layers": 14,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
}  # with its own defaults

HYBRID = {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "vocab_size": 32768,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "moe_intermediate_size": 224,
    "shared_expert_intermediate_size": 224,
    "num_experts": 128,
    "num_experts_per_tok": 10,
}


def cached(name: str, config: dict[str, Any]) -> Path:
    folder = SCRATCH / name
    if not (folder / "config.json").exists():
        generate(folder, config, layout=HuggingFace(max_file_size="5GB"))
    return folder


def llama_1b() -> Path:
    """Shaped like Llama-3.2-1B: 2.47 GB of bfloat16 in one file."""
    return cached("llama-1b", LLAMA_1B)


def moe() -> Path:
    """A Qwen3-MoE of similar size, with 5,505 tensors."""
    return cached("moe", MOE)


def hybrid() -> Path:
    """A Qwen3-Next of similar size, with three delta nets to each layer of attention."""
    return cached("hybrid", HYBRID)
