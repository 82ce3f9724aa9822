"""Runs of rows that many families share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any, TypeVar

from neuronpar.errors import CheckpointError, plain
from neuronpar.models.roles import Custom, Role, Split
from neuronpar.models.settings import Settings, Size
from neuronpar.models.table import Condition, LayerKind, Prediction, Row

T = TypeVar("T")
LAYER = "model.layers.{layer}."

ENDS = (
    Row("model.embed_tokens.weight", Role.EMBEDDING),
    Row("model.norm.weight", Role.FINAL_NORM),
    Row("lm_head.weight", Role.HEAD),
)
NORMS = (
    Row(LAYER + "input_layernorm.weight", Role.ATTENTION_NORM),
    Row(LAYER + "post_attention_layernorm.weight", Role.MLP_NORM),
)
NORMS_AROUND = (
    Row(LAYER + "input_layernorm.weight", Role.ATTENTION_NORM),
    Row(LAYER + "post_attention_layernorm.weight", Role.POST_ATTENTION_NORM),
    Row(LAYER + "pre_feedforward_layernorm.weight", Role.MLP_NORM),
    Row(LAYER + "post_feedforward_layernorm.weight", Role.POST_MLP_NORM),
)
NORMS_AFTER = NORMS_AROUND[1::2]


def attention(
    qkv_bias: Condition = "attention_bias", out_bias: Condition = "attention_bias"
) -> tuple[Row, ...]:
    return (
        Row(LAYER + "self_attn.q_proj.weight", Role.Q, qkv_bias),
        Row(LAYER + "self_attn.k_proj.weight", Role.K, qkv_bias),
        Row(LAYER + "self_attn.v_proj.weight", Role.V, qkv_bias),
        Row(LAYER + "self_attn.o_proj.weight", Role.OUT, out_bias),
    )


LATENT_ATTENTION = (
    Row(LAYER + "self_attn.q_proj.weight", Role.LATENT_Q, when=lambda settings: not settings["q_lora_rank"]),
    Row(LAYER + "self_attn.q_a_proj.weight", Role.Q_DOWN, "attention_bias", when="q_lora_rank"),
    Row(LAYER + "self_attn.q_a_layernorm.weight", Role.Q_DOWN_NORM, when="q_lora_rank"),
    Row(LAYER + "self_attn.q_b_proj.weight", Role.Q_UP, when="q_lora_rank"),
    Row(LAYER + "self_attn.kv_a_proj_with_mqa.weight", Role.KV_DOWN, "attention_bias"),
    Row(LAYER + "self_attn.kv_a_layernorm.weight", Role.KV_DOWN_NORM),
    Row(LAYER + "self_attn.kv_b_proj.weight", Role.KV_UP),
    Row(LAYER + "self_attn.o_proj.weight", Role.OUT, "attention_bias"),
)


def head_norms(when: Condition = True) -> tuple[Row, ...]:
    return (
        Row(LAYER + "self_attn.q_norm.weight", Role.Q_NORM, when=when),
        Row(LAYER + "self_attn.k_norm.weight", Role.K_NORM, when=when),
    )


def wide_norms(cut: Split | None = None) -> tuple[Row, ...]:
    """Q and K norms that span all heads."""
    return (
        Row(LAYER + "self_attn.q_norm.weight", Role.Q_NORM, shape=Role.Q.shape[:1], cut=cut),
        Row(LAYER + "self_attn.k_norm.weight", Role.K_NORM, shape=Role.K.shape[:1], cut=cut),
    )


def with_biases(rows: Iterable[Row]) -> tuple[Row, ...]:
    """The norms among the rows as LayerNorm has them."""
    return tuple(row._replace(bias=True) if row.roles[0].name.endswith("NORM") else row for row in rows)


def plain_mlp(up: str, down: str, bias: Condition) -> tuple[Row, ...]:
    """One with no gate."""
    return Row(f"{LAYER}mlp.{up}.weight", Role.UP, bias), Row(f"{LAYER}mlp.{down}.weight", Role.DOWN, bias)


def mlp(module: str = "mlp", bias: Condition = False) -> tuple[Row, ...]:
    return gated(module, (Role.GATE, Role.UP, Role.DOWN), bias=bias)


def gated(
    module: str, roles: tuple[Role, ...], bias: Condition = False, when: Condition = True
) -> tuple[Row, ...]:
    return tuple(
        Row(f"{LAYER}{module}.{name}_proj.weight", role, bias, when)
        for name, role in zip(("gate", "up", "down"), roles, strict=True)
    )


GATE_UP = (Role.EXPERT_GATE, Role.EXPERT_UP)
_ROUTER = Row(LAYER + "mlp.gate.weight", Role.ROUTER)
EXPERTS = (_ROUTER, *gated("mlp.experts.{expert}", (*GATE_UP, Role.EXPERT_DOWN)))
FUSED_EXPERTS = (
    _ROUTER,
    Row(LAYER + "mlp.experts.gate_up_proj", GATE_UP),
    Row(LAYER + "mlp.experts.down_proj", Role.EXPERT_DOWN),
)
MIXTRAL_EXPERTS = (
    Row(LAYER + "block_sparse_moe.gate.weight", Role.ROUTER),
    Row(LAYER + "block_sparse_moe.experts.{expert}.w1.weight", Role.EXPERT_GATE),
    Row(LAYER + "block_sparse_moe.experts.{expert}.w3.weight", Role.EXPERT_UP),
    Row(LAYER + "block_sparse_moe.experts.{expert}.w2.weight", Role.EXPERT_DOWN),
)
SHARED = (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN)
BALANCED_EXPERTS = (
    *EXPERTS,
    Row(LAYER + "mlp.gate.e_score_correction_bias", Role.ROUTER_CORRECTION),
    *gated("mlp.shared_experts", SHARED, when="n_shared_experts"),
)
ROUTER_LAST = (*GATE_UP, Role.EXPERT_DOWN, Role.ROUTER)  # an `order`
# Two common spellings of the experts' settings, as `keys`.
LOCAL_EXPERTS = {"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"}
ROUTED_EXPERTS = {"num_experts": "n_routed_experts"}


def every_layer(settings: Settings, layer: int) -> bool:
    return True


def by_step(settings: Settings, layer: int) -> bool:
    on_step = (layer + 1) % settings.size("decoder_sparse_step") == 0
    return on_step and bool(settings["num_experts"]) and layer not in (settings["mlp_only_layers"] or ())


def after_dense_layers(settings: Settings, layer: int) -> bool:
    return bool(layer >= settings["first_k_dense_replace"])


def of_kind(kind: str, rows: Iterable[Row]) -> tuple[Row, ...]:
    return tuple(row._replace(kind=kind) for row in rows)


def of_layer(settings: Settings, key: str, layer: int, meanings: Mapping[Any, T]) -> T:
    """What a layer's entry in one of the config's lists stands for."""
    entries = settings[key]
    if layer >= len(entries):
        raise CheckpointError(f"the config's {key} has {len(entries)} entries, and none for layer {layer}")
    if entries[layer] not in meanings:
        raise CheckpointError(
            f"the config's {key} has {plain(repr(entries[layer]))}; it can have {', '.join(map(str, meanings))}"
        )
    return meanings[entries[layer]]


def after_the_last(kind: str | None = None, copies: bool = True) -> Prediction:
    """Multi-token prediction as DeepSeek stores it."""
    own = "model.layers.{first}."
    return Prediction(
        LAYER,
        lambda settings: [LayerKind(True, kind)],
        own + "enorm.weight",
        own + "hnorm.weight",
        own + "eh_proj.weight",
        own + "shared_head.norm.weight",
        follows=True,
        copies=(own + "embed_tokens.weight", own + "shared_head.head.weight") if copies else (),
    )


def by_mlp_types(settings: Settings, layer: int) -> bool:
    if settings["mlp_layer_types"]:
        return of_layer(settings, "mlp_layer_types", layer, {"dense": False, "sparse": True})
    return after_dense_layers(settings, layer)


def product(*sizes: Size) -> Size:
    return lambda settings: prod(map(settings.size, sizes))


def own(name: str, megatron: str, *shape: Size, scope: str = "layer", cut: Split | None = None) -> Row:
    """A row with a role of its own, which only Megatron has a place for."""
    role = Custom(name.rpartition("}.")[2].removesuffix(".weight"), scope, {"megatron": megatron})
    return Row(name, role, shape=shape, cut=cut)


def layer_types(slides: Callable[[Settings, int], object]) -> Callable[[Settings], list[str]]:
    """The default of `layer_types`, from a function that tells whether a layer has the sliding window."""
    return lambda settings: [
        "sliding_attention" if slides(settings, layer) else "full_attention"
        for layer in range(settings.size("num_hidden_layers"))
    ]
