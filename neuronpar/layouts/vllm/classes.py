"""How vLLM's model classes differ. A model type is listed once its tensors have been compared with the class's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from neuronpar.errors import LayoutError
from neuronpar.models import Model, Role

INSTEAD = (
    "give vLLM Hugging Face files, or sync through its own loader with Sync(target=worker.reload_weights)"
)


class Class(NamedTuple):
    # For the start of a name within a layer, another start under which the same tensor is found.
    second_names: Sequence[tuple[str, str]] = ()
    attention: str = "self_attn.attn."  # the module that has the KV cache's scales
    on_every_stage: Sequence[Role] = ()  # of the embedding, the final norm and the head
    ties: bool = True  # whether it heeds tie_word_embeddings
    has_head: bool = True  # or else it computes with the embedding, tied or not
    # Whether the shared experts are whole where there is both tensor and data parallelism, with the experts spread.
    sequence_parallel: bool = False
    pairs_gate_up: bool = True  # or else it cuts them as one matrix, and the first ranks have only the gate


_BIAS = "e_score_correction_bias"
_SHARED = "mlp.experts._shared_experts._layer."
_ROUTER = (("mlp.gate.", "mlp.experts.gate."),)
_BALANCED = tuple((f"mlp.gate.{_BIAS}", f"mlp.experts.{one}.{_BIAS}") for one in ("router", "routed_experts"))
_WITH_SHARED = (*_BALANCED, ("mlp.shared_experts.", _SHARED))
_LATENT = (
    ("self_attn.", "self_attn.mla_attn."),
    ("self_attn.kv_b_proj.", "self_attn.mla_attn.mla_attn.kv_b_proj."),
)
_DEEPSEEK = Class(
    (*_LATENT, *_ROUTER, *_WITH_SHARED), "self_attn.mla_attn.mla_attn.", ties=False, sequence_parallel=True
)
_DENSE = (
    "arcee", "cwm", "ernie4_5", "exaone4", "gemma", "gemma3_text", "glm4", "granite", "helium",
    "hunyuan_v1_dense", "jais2", "llama", "ministral", "ministral3", "mistral", "nemotron", "olmo2", "olmo3",
    "qwen2", "qwen3", "seed_oss", "smollm3", "starcoder2", "vaultgemma",
)  # fmt: skip

CLASSES: dict[str, Class] = {
    **dict.fromkeys(_DENSE, Class()),
    **dict.fromkeys(("glm", "phi3"), Class(pairs_gate_up=False)),
    **dict.fromkeys(("mellum", "olmoe", "qwen3_moe"), Class(_ROUTER)),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "gemma2": Class(on_every_stage=(Role.EMBEDDING, Role.FINAL_NORM), has_head=False),
    "glm4_moe": Class(_WITH_SHARED, ties=False),
    "glm4_moe_lite": Class((*_LATENT, *_WITH_SHARED), _DEEPSEEK.attention, ties=False),
    "mixtral": Class(on_every_stage=(Role.EMBEDDING, Role.FINAL_NORM, Role.HEAD)),
    "qwen2_moe": Class(
        (
            *_ROUTER,
            ("mlp.shared_expert.", _SHARED + "shared_experts."),
            ("mlp.shared_expert_gate.", _SHARED + "gate."),
        )
    ),
    "solar_open": Class((*_ROUTER, *_BALANCED, ("mlp.shared_experts.", _SHARED + "shared_experts."))),
}


def class_of(model: Model) -> Class:
    """Raises LayoutError unless vLLM would build one that is known here, with a place for every weight."""
    model.require_table("vllm")
    name, stated = model.model_type, model.config.get("architectures")
    if name not in CLASSES:
        raise LayoutError(
            f"the vllm layout does not know vLLM's tensors for {name}; {INSTEAD}. It knows {', '.join(sorted(CLASSES))}"
        )
    if model.multimodal or (stated and model.family.architecture not in stated):
        other = stated[0] if stated else "a multimodal model"
        raise LayoutError(f"the vllm layout knows {model.family.architecture}, and not {other}; {INSTEAD}")
    found = CLASSES[name]
    if (model.tied and not found.ties) or not (model.tied or found.has_head):
        raise LayoutError(
            f"vLLM's class for {name} ignores tie_word_embeddings={model.tied}, and would compute with another head"
        )
    return found
