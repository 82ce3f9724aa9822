"""Engines and small models, with digests of what vLLM 0.35.0's own classes hold after loading them."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from neuronpar import VLLM
from neuronpar.layouts.vllm.classes import CLASSES
from neuronpar.models import Model
from neuronpar.testing import generate as random_models


class Engine(NamedTuple):
    layout: VLLM
    cases: list[str]  # a model type, and the variants after it


ENGINES = {
    "one": Engine(VLLM(), ["qwen3+tied"]),
    "tp4": Engine(VLLM(tp=4), ["llama+tied+biased", "phi3", "deepseek_v3"]),
    "ep4": Engine(VLLM(tp=4, ep=4), ["qwen2_moe", "deepseek_v2+plain_q"]),
    "pp3": Engine(VLLM(pp=3), ["mixtral+tied", "gemma2"]),
    "tp2-pp2-ep2": Engine(VLLM(tp=2, pp=2, ep=2, layer_partition="2,3"), ["qwen3_moe+tied", "glm4_moe"]),
    "tp2-dp2-ep4": Engine(VLLM(tp=2, ep=4), ["deepseek_v3"]),
    "tp2-dp2": Engine(VLLM(tp=2, etp=4), ["qwen3_moe"]),
}
RECORDED = Path(__file__).with_name("vllm_digests.json")  # by engine and case
_VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "untied": {"tie_word_embeddings": False},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "plain_q": {"q_lora_rank": None},
}
# Keys that releases have and that vLLM reads, though transformers' classes need none.
_RELEASED = {
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "glm4_moe": {"head_dim": 8, "use_qk_norm": True},
    "glm4_moe_lite": {"topk_method": "noaux_tc", "first_k_dense_replace": 1},
}


def config(case):
    """Its vocabulary is padded, its KV heads are fewer than four, and its layers and experts divide by nothing."""
    model_type, *variants = case.split("+")
    settings = random_models.tiny_config(model_type, vocab_size=150, num_hidden_layers=5)
    settings |= {
        key: 6 for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in settings
    }
    for more in (_RELEASED.get(model_type, {}), *map(_VARIANTS.get, variants)):
        settings |= more
    return settings


def generate(folder, case):
    return random_models.generate(folder, config(case))


def every(engine):
    """Each model type that the engine suits. In a pipeline it is both tied and untied."""
    layout, cases = ENGINES[engine].layout, [*ENGINES[engine].cases]
    for name, kind in CLASSES.items():
        if not Model(config(name)).experts and (layout.ep > 1 or layout.etp):
            continue
        forms = [f"{name}+tied"] * kind.ties + [f"{name}+untied"] * kind.has_head
        cases += forms if layout.pp > 1 else [name]
    return list(dict.fromkeys(cases))


def digest(arrays):
    """Of one rank's names, shapes and values."""
    hashed = hashlib.sha256()
    for name in sorted(arrays):
        hashed.update(f"{name}{list(arrays[name].shape)}".encode() + arrays[name].astype("<f4").tobytes())
    return hashed.hexdigest()


def joined(digests):
    """Of all ranks', in the order of the layout."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
