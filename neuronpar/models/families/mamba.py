"""Nemotron-H, whose layers each have one of Mamba-2, attention, an MLP and experts, and Falcon-H1."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, LAYER, ROUTED_EXPERTS, attention, mlp, of_kind, of_layer
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Custom, Role, Split
from neuronpar.models.settings import Settings
from neuronpar.models.table import Condition, Family, LayerKind, Prediction, Row

_BLOCK = "backbone.layers.{layer}."
_MIXER = _BLOCK + "mixer."
# As a pattern's letters, and under the names of two generations of transformers.
_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}


def _mamba(module: str, in_bias: str, out_bias: str, norm: Condition = True) -> tuple[Row, ...]:
    return (
        Row(module + "dt_bias", Role.MAMBA_DT),
        Row(module + "A_log", Role.MAMBA_A),
        Row(module + "D", Role.MAMBA_D),
        Row(module + "conv1d.weight", Role.MAMBA_CONV, "mamba_conv_bias"),
        Row(module + "in_proj.weight", Role.MAMBA_IN, in_bias),
        Row(module + "norm.weight", Role.MAMBA_NORM, when=norm),
        Row(module + "out_proj.weight", Role.MAMBA_OUT, out_bias),
    )


def _kind(settings: Settings, layer: int) -> str:
    return of_layer(settings, "layers_block_type", layer, _KINDS)


def _predicting(settings: Settings) -> list[LayerKind]:
    key = "mtp_hybrid_override_pattern"
    kinds = (of_layer(settings, key, layer, _KINDS) for layer in range(len(settings[key])))
    return [LayerKind(kind == "moe", kind) for kind in kinds]


def _width(settings: Settings) -> int:
    """Of the routed experts' input and output."""
    return settings.size("moe_latent_size" if settings["moe_latent_size"] else "hidden_size")


def _experts(up: str, down: str) -> tuple[Row, ...]:
    return (
        Row(_MIXER + up, Role.EXPERT_UP, shape=("moe_intermediate_size", _width), cut=Split(0)),
        Row(_MIXER + down, Role.EXPERT_DOWN, shape=(_width, "moe_intermediate_size"), cut=Split(1)),
    )


def _latent(name: str, *shape: str) -> Row:
    role = Custom(name, "sparse", {"megatron": f"mlp.{name}.{{}}"})
    return Row(f"{_MIXER}{name}.weight", role, "mlp_bias", when="moe_latent_size", shape=shape)


NEMOTRON_H = Family(
    "nemotron_h", "NemotronHForCausalLM",
    rows=(
        Row("backbone.embeddings.weight", Role.EMBEDDING),
        *(Row(_BLOCK + "norm.weight", Role.ATTENTION_NORM, kind=kind) for kind in ("mamba", "attention")),
        *(Row(_BLOCK + "norm.weight", Role.MLP_NORM, kind=kind) for kind in ("mlp", "moe")),
        *of_kind("mamba", _mamba(_MIXER, "use_bias", "use_bias")),
        Row(_MIXER + "q_proj.weight", Role.Q, kind="attention"),
        Row(_MIXER + "k_proj.weight", Role.K, kind="attention"),
        Row(_MIXER + "v_proj.weight", Role.V, kind="attention"),
        Row(_MIXER + "o_proj.weight", Role.OUT, kind="attention"),
        Row(_MIXER + "up_proj.weight", Role.UP, "mlp_bias", kind="mlp"),
        Row(_MIXER + "down_proj.weight", Role.DOWN, "mlp_bias", kind="mlp"),
        *_experts("experts.{expert}.up_proj.weight", "experts.{expert}.down_proj.weight"),
        Row(_MIXER + "gate.weight", Role.ROUTER),
        Row(_MIXER + "gate.e_score_correction_bias", Role.ROUTER_CORRECTION),
        Row(_MIXER + "shared_experts.up_proj.weight", Role.SHARED_UP, "mlp_bias"),
        Row(_MIXER + "shared_experts.down_proj.weight", Role.SHARED_DOWN, "mlp_bias"),
        _latent("fc1_latent_proj", "moe_latent_size", "hidden_size"),
        _latent("fc2_latent_proj", "hidden_size", "moe_latent_size"),
        Row("backbone.norm_f.weight", Role.FINAL_NORM),
        Row("lm_head.weight", Role.HEAD),
    ),
    defaults=defaults_of(
        "nemotron_h",
        layers_block_type=lambda settings: settings["hybrid_override_pattern"] or "ME*-",
        mtp_hybrid_override_pattern=lambda settings: settings["mtp_layers_block_type"] or "*E",
        num_hidden_layers=lambda settings: len(settings["layers_block_type"]),
        mamba_n_groups=lambda settings: settings["n_groups"],
        mamba_d_conv=lambda settings: settings["conv_kernel"],
        mamba_conv_bias=lambda settings: settings["use_conv_bias"],
    ),
    keys={
        **ROUTED_EXPERTS, "mamba_d_state": "ssm_state_size", "hidden_act": "mlp_hidden_act",
        "rms_norm_eps": "layer_norm_epsilon", "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    },
    sparse=lambda settings, layer: _kind(settings, layer) == "moe",
    kind=_kind,
    fused_experts=_experts("experts.up_proj", "experts.down_proj"),
    fused_order=(),
    traits=frozenset({"sigmoid_router", "no_positions"}),
    harmless=(
        "attention_head_dim", "chunk_size", "conv_kernel", "expand", "hidden_dropout", "hybrid_override_pattern",
        "layers_block_type", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "mtp_hybrid_override_pattern",
        "mtp_layers_block_type", "n_groups", "norm_eps", "num_logits_to_keep", "rescale_prenorm_residual",
        "time_step_floor", "time_step_max", "time_step_min", "time_step_rank", "use_conv_bias", "use_mamba_kernels",
    ),
    prediction=Prediction(
        "mtp.layers.{layer}.", _predicting, "mtp.layers.{first}.enorm.weight", "mtp.layers.{first}.hnorm.weight",
        "mtp.layers.{first}.eh_proj.weight", "mtp.layers.{last}.final_layernorm.weight",
    ),
)  # fmt: skip


def _falcon_head(settings: Settings) -> int:
    inner = settings["mamba_d_ssm"] or int(settings["mamba_expand"] * settings.size("hidden_size"))
    return settings.size(inner) // settings.size("mamba_num_heads")


FALCON_H1 = Family(
    "falcon_h1", "FalconH1ForCausalLM",
    rows=(
        ENDS[0],
        *mlp("feed_forward", "mlp_bias"),
        *_mamba(LAYER + "mamba.", "mamba_proj_bias", "projectors_bias", norm="mamba_rms_norm"),
        *attention(),
        Row(LAYER + "input_layernorm.weight", Role.ATTENTION_NORM),
        Row(LAYER + "pre_ff_layernorm.weight", Role.MLP_NORM),
        Row("model.final_layernorm.weight", Role.FINAL_NORM),
        Row("lm_head.weight", Role.HEAD),
    ),
    defaults=defaults_of("falcon_h1", mamba_head_dim=_falcon_head),
    keys={"mamba_num_heads": "mamba_n_heads"},
    order=(),
    harmless=(
        "mamba_chunk_size", "mamba_d_head", "mamba_d_ssm", "mamba_expand", "mamba_use_mlp", "mlp_expansion_factor",
        "num_logits_to_keep",
    ),
)  # fmt: skip

FAMILIES = (NEMOTRON_H, FALCON_H1)
