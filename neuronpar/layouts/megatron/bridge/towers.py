"""The settings of vision towers. Megatron-Bridge takes them as transformers' own config objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar.layouts.megatron.bridge.draft import MODELS, Draft, is_numeric, numeric
from neuronpar.models.families.defaults import defaults_of

_CONFIGS = {
    "gemma3": ("siglip", "Siglip"),
    "qwen2_5_vl": ("qwen2_5_vl", "Qwen2_5_VL"),
    "qwen3_5": ("qwen3_5", "Qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe", "Qwen3_5Moe"),
    "qwen3_vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3_vl_moe": ("qwen3_vl_moe", "Qwen3VLMoe"),
}
_TOKENS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_QWEN4_TOKENS = (248056, 248057, 248053, 248054)  # its class has no defaults, and transformers has these
_WORDS = ("hidden_act", "hidden_activation", "rope_type", "use_bidirectional_attention")
# The fields of Gemma's projector, and the keys of the tower's config that give them, with SigLIP's defaults.
_PROJECTOR = {
    "input_size": ("hidden_size", 768), "image_size": ("image_size", 224), "patch_dim": ("patch_size", 16),
    "layernorm_epsilon": ("layer_norm_eps", 1e-6),
}  # fmt: skip


def _plain(config: object) -> dict[str, Any]:
    """The numbers, and the words that name a function. Any other text might mean more to Bridge than text."""
    entries = config.items() if isinstance(config, Mapping) else ()
    return {
        key: value
        for key, value in entries
        if key.isidentifier() and not key.startswith("_")
        if is_numeric(value) or (key in _WORDS and str(value).isidentifier())
    }


def _vision_config(draft: Draft) -> dict[str, Any]:
    config = draft.model.config
    module, name = _CONFIGS[config["model_type"]]
    stated = config.get("vision_config")
    rope = _plain(stated.get("rope_parameters")) if isinstance(stated, Mapping) else {}
    return {
        "_target_": f"transformers.models.{module}.configuration_{module}.{name}VisionConfig",
        **_plain(stated),
        **({"rope_parameters": rope} if rope else {}),
    }


def _tokens(draft: Draft, **keys: str) -> None:
    for field, key in keys.items():
        if (token := numeric(key, draft.model.config.get(key))) is not None:
            draft.fields[field] = token


def qwen(draft: Draft) -> None:
    sections = numeric("mrope_section", draft.model.settings.rope().get("mrope_section"))
    if sections or draft.model.family.model_type.startswith("qwen3_5"):  # the others' classes have a default
        draft.set(mrope_section=sections or [11, 11, 10])
    vision = _vision_config(draft) | {"dtype": draft.fields["params_dtype"]}
    draft.set(position_embedding_type="mrope", vision_config=vision)
    draft.copy("bos_token_id", "eos_token_id")
    draft.accounts_for("mrope_section", "mrope_interleaved", "vision_config")
    _tokens(draft, **{key: key for key in _TOKENS})


def all_sparse(draft: Draft) -> None:
    """Qwen3-VL's class with experts has one spec for all layers."""
    if len(draft.model.sparse_layers) < draft.model.layers:
        draft.needs.append("layers without experts")


def gemma3(draft: Draft) -> None:
    vision = _vision_config(draft) | {"vision_use_head": False}
    tokens = numeric("mm_tokens_per_image", draft.model.config.get("mm_tokens_per_image", 256))
    projector = {
        "_target_": MODELS + "gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig",
        "hidden_size": draft.fields["hidden_size"],
        "tokens_per_image": tokens,
        **{field: vision.get(key, default) for field, (key, default) in _PROJECTOR.items()},
    }
    draft.set(vision_config=vision, vision_projector_config=projector, mm_tokens_per_image=tokens)
    _tokens(
        draft,
        image_token_id="image_token_index",
        vision_start_token_id="boi_token_index",
        vision_end_token_id="eoi_token_index",
    )


def qwen4(draft: Draft) -> None:
    """Its class takes the tower's settings as they are, with none left out."""
    draft.set(
        vision_config=_plain(defaults_of("qwen4_exp_vision"))
        | _plain(draft.model.config.get("vision_config"))
    )
    draft.set(
        mrope_section=numeric("mrope_section", draft.model.settings.rope().get("mrope_section"))
        or [11, 11, 10]
    )
    draft.set(**dict(zip(_TOKENS, _QWEN4_TOKENS, strict=True)))
    _tokens(draft, **{key: key for key in _TOKENS})
    draft.set(qwen4_mrope=True)


def gemma4(draft: Draft) -> None:
    for part in ("text", "vision", "audio"):
        if isinstance(stated := draft.model.config.get(f"{part}_config"), Mapping):
            rope = _plain(stated.get("rope_parameters"))
            draft.fields[f"{part}_config"] = {
                "_target_": f"transformers.models.gemma4.configuration_gemma4.Gemma4{part.title()}Config",
                **_plain(stated),
                **({"rope_parameters": rope} if rope else {}),
                "dtype": draft.fields["params_dtype"],
            }
    keys = ("image_token_id", "video_token_id", "audio_token_id", "bos_token_id", "eos_token_id")
    _tokens(draft, **{key: key for key in (*keys, "vision_soft_tokens_per_image")})
