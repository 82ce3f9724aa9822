"""The class by which Megatron-Bridge 0.8 builds each type of model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from neuronpar.layouts.megatron.bridge import families, hybrids, streams, towers, windows
from neuronpar.layouts.megatron.bridge.draft import MODELS, Draft, named
from neuronpar.models import Model, Role
from neuronpar.models.config import has_null_towers

# A model config has these fields itself, and the rest in its `transformer`.
_OUTER = (
    "vocab_size", "make_vocab_size_divisible_by", "seq_length", "share_embeddings_and_output_weights",
    "position_embedding_type", "rotary_base", "rotary_percent", "rope_scaling", "rope_scaling_factor",
    "seq_len_interpolation_factor", "transformer_layer_spec", "hybrid_layer_pattern", "hybrid_stack_spec",
    "mamba_chunk_size", "vision_config", "vision_soft_tokens_per_image",
)  # fmt: skip

# The needs that concern a model's modules, all of which the class for its type has.
_MODULES = ("a module for", "a norm on the output of", "no norms before", "layers of the kinds")


class Class(NamedTuple):
    """A model config, which has a `builder`, or else a provider. The names are within Bridge's `models`."""

    name: str
    builder: str | None = None
    transformer: str = "transformer_config.TransformerConfig"
    amendments: tuple[Callable[[Draft], None], ...] = ()
    inner: tuple[str, ...] = ()  # fields of its `transformer` that other classes have outside

    def having(self, *amendments: Callable[[Draft], None]) -> Class:
        return self._replace(amendments=(*self.amendments, *amendments))


def _spec(name: str, field: str = "transformer_layer_spec") -> Callable[[Draft], None]:
    return lambda draft: draft.set(**{field: named(MODELS + name)})


def _float32_router(draft: Draft) -> None:
    draft.set(moe_router_dtype="fp32")


_GPT = Class("gpt.model_config.BridgeGPTModelConfig", "gpt.gpt_builder.GPTModelBuilder")
_HYBRID = Class("hybrid.model_config.BridgeHybridModelConfig", "hybrid.BridgeHybridModelBuilder")
_MLA = "transformer_config.MLATransformerConfig"
_INDEXED = Class("gpt.model_config.BridgeGPTMLAModelConfig", _GPT.builder, _MLA).having(hybrids.indexer)
_LATENT = Class("mla_provider.MLAModelProvider").having(families.latent)
_GEMMA3 = Class("gemma.gemma3_provider.Gemma3ModelProvider").having(families.gemma3)
_QWEN3_5 = Class(
    "qwen.modeling_qwen35.model_config.Qwen35HybridModelConfig",
    "qwen.modeling_qwen35.model_config.Qwen35HybridModelBuilder",
).having(_spec("qwen.modeling_qwen35.hybrid.qwen35_hybrid_stack_spec", field="hybrid_stack_spec"))
_QWEN3_5_VL = Class(
    "qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
    "qwen_vl.qwen35_vl_builder.Qwen35VLModelBuilder",
    "qwen_vl.qwen35_vl_config.Qwen35VLTransformerConfig",
).having(
    _spec("qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec", field="hybrid_stack_spec"),
    towers.qwen,
)
_GLM5 = Class(
    "glm_moe_dsa.glm5_config.GLM5ModelConfig", "glm_moe_dsa.glm5_config.GLM5ModelBuilder", _MLA
).having(hybrids.indexer)

_QWEN4 = Class(
    "qwen.modeling_qwen4_exp.model_config.Qwen4ExpModelConfig",
    "qwen.modeling_qwen4_exp.Qwen4ExpModelBuilder",
    "qwen.modeling_qwen4_exp.model_config.Qwen4ExpTransformerConfig",
    (streams.qwen4,),
    inner=("ple_eos_token_id",),
)
# These say in fields of their own what no argument does, so a run's are held against what would be written.
_OWN_TERMS = {
    "beam": Class(
        "beam.beam_config.BeamModelConfig", "beam.BeamModelBuilder", "beam.beam_config.BeamTransformerConfig"
    ).having(windows.beam),
    "deepseek_v4": Class(
        "deepseek.deepseek_v4_config.DeepSeekV4ModelConfig",
        "deepseek.deepseek_v4_config.DeepSeekV4ModelBuilder",
        "deepseek.deepseek_v4_config.DeepSeekV4TransformerConfig",
    ).having(
        _spec("hybrid.hybrid_provider.transformer_engine_hybrid_stack_spec", field="hybrid_stack_spec"),
        streams.deepseek_v4,
    ),
    "exaone_moe": Class(
        "exaone.exaone_moe.exaone_moe_config.ExaoneMoeModelConfig",
        _GPT.builder,
        "exaone.exaone_moe.exaone_moe_config.ExaoneMoeTransformerConfig",
    ).having(_spec("exaone.exaone_moe.exaone_moe_provider.build_exaone_moe_layer_spec"), windows.exaone),
    "mimo_v2_flash": Class("mimo_v2_flash.mimo_v2_flash_provider.MiMoV2FlashModelProvider").having(
        windows.mimo
    ),
    "qwen4_exp_text": _QWEN4,
}

# By the type of the language model. Any other gets the plainest class that has its layers.
_TEXT = {
    "ernie4_5_moe": _GPT.having(_spec("ernie.ernie_router.ernie45_decoder_block_spec"), families.ernie),
    "exaone4": _GPT.having(_spec("exaone.exaone4.exaone4_provider.exaone4_layer_spec")),
    "falcon_h1": Class("falcon_h1.falconh1_provider.FalconH1ModelProvider").having(hybrids.falcon),
    "gemma3_text": _GEMMA3,
    "glm_moe_dsa": _GLM5,
    "minimax_m2": _GPT.having(_spec("minimax_m2.minimax_m2_provider.minimax_m2_layer_spec")),
    "nemotron_h": _HYBRID.having(hybrids.nemotron),
    "olmoe": _GPT.having(_spec("olmoe.olmoe_provider.olmoe_layer_spec"), families.olmoe),
    "qwen3_next": _GPT.having(_float32_router),
    "qwen3_5_moe_text": _QWEN3_5.having(_float32_router),
    "qwen3_5_text": _QWEN3_5,
    **_OWN_TERMS,
}
# Bridge has a mapping to transformers' names for these too, though no class of their own.
_PLAIN = (
    "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "hy_v3", "llama", "mistral", "qwen2", "qwen3",
    "qwen3_moe", "sarvam_mla", "sarvam_moe",
)  # fmt: skip
# By the type of the whole, where the tower is part of the checkpoint.
_MULTIMODAL = {
    "gemma3": Class("gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider").having(
        families.gemma3, towers.gemma3
    ),
    "qwen2_5_vl": Class("qwen_vl.qwen25_vl_provider.Qwen25VLModelProvider").having(towers.qwen),
    "qwen3_5": _QWEN3_5_VL,
    "qwen3_5_moe": _QWEN3_5_VL.having(_float32_router),
    "qwen3_vl": Class("qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider").having(towers.qwen),
    "qwen3_vl_moe": Class("qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider").having(
        towers.qwen, towers.all_sparse
    ),
    "qwen4_exp": _QWEN4._replace(
        name="qwen.modeling_qwen4_exp.vl_model.Qwen4ExpVLModelConfig",
        builder="qwen.modeling_qwen4_exp.vl_model.Qwen4ExpVLModelBuilder",
    ).having(towers.qwen4),
}


def section(draft: Draft) -> dict[str, Any]:
    """The `model` of a run's config."""
    chosen = _class_of(draft)
    for amend in chosen.amendments:
        amend(draft)
    if not chosen.builder:
        return {"_target_": MODELS + chosen.name, **draft.fields}
    inner = dict(draft.fields)
    outside = (name for name in draft.fields if name in _OUTER or name.endswith("_token_id"))
    outer = {name: inner.pop(name) for name in outside if name not in chosen.inner}
    return {
        "_target_": MODELS + chosen.name,
        "_builder_": MODELS + chosen.builder,
        "transformer": {"_target_": MODELS + chosen.transformer, **inner},
        **outer,
    }


def has_own_terms(model: Model) -> bool:
    return model.family.model_type in (*_OWN_TERMS, "gemma4_text")


def _gemma4(model: Model) -> Class | None:
    """There are four, with and without experts and towers."""
    if model.family.model_type != "gemma4_text":
        return None
    whole = model.config.get("model_type") == "gemma4" and not has_null_towers(model.config)
    module = "gemma_vl.gemma4_vl" if whole else "gemma.gemma4"
    name = f"Gemma4{'' if model.experts else 'Dense'}{'VL' if whole else ''}"
    chosen = Class(
        f"{module}_config.{name}ModelConfig",
        f"{module}_builder.{name}ModelBuilder",
        f"{module}_config.{name}TransformerConfig",
        (windows.gemma4, towers.gemma4) if whole else (windows.gemma4,),
        inner=("vision_config", "image_token_id", "audio_token_id"),
    )
    return chosen.having(_spec("gemma.gemma4_builder.gemma4_moe_layer_spec")) if model.experts else chosen


def _class_of(draft: Draft) -> Class:
    layout, model = draft.layout, draft.model
    whole = model.multimodal and _MULTIMODAL.get(str(model.config.get("model_type")))
    if own := whole or _TEXT.get(model.family.model_type) or _gemma4(model):
        if layout.splits(model) == replace(layout, split_layers=None).splits(model):
            draft.meets(*_MODULES, *model.family.needs)
            return own
        draft.needs.append("a class for these layers, which Bridge's own for the type splits otherwise")
    elif model.multimodal or model.family.model_type not in _PLAIN:
        what = "the language model alone" if model.multimodal else f"a {model.model_type} model"
        draft.notes.append(
            f"Megatron-Bridge 0.8 builds {what} from run_config.yaml with load_megatron_model, but its AutoBridge "
            "has no mapping for that. neuronpar converts the run's checkpoints back"
        )
    if layout.is_hybrid(model):
        return _GLM5 if Role.INDEX_Q in model.roles else _HYBRID
    return _INDEXED if Role.INDEX_Q in model.roles else _LATENT if Role.KV_UP in model.roles else _GPT
