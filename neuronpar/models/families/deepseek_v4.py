"""DeepSeek-V4: compressed attention with one KV head, several residual streams, and experts chosen by token id.

The rows have the names that transformers saves. Its class has others, and the releases differ from both.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from neuronpar.models.families.blocks import (
    FUSED_EXPERTS,
    LAYER,
    ROUTED_EXPERTS,
    SHARED,
    every_layer,
    gated,
    of_layer,
    own,
    product,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Custom, Role
from neuronpar.models.settings import Settings, Size
from neuronpar.models.table import Family, LayerKind, Prediction, Row, Spelling

_WINDOW, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}
_HIDDEN, _STREAMS = "hidden_size", product("hc_mult", "hidden_size")
_QUERY, _OUT = product("num_attention_heads", "head_dim"), product("o_groups", "o_lora_rank")
_LAST_MIX: dict[str, tuple[Size, ...]] = {"fn": ("hc_mult", _STREAMS), "base": ("hc_mult",), "scale": (1,)}
_CORE = "self_attention.core_attention."


def _kind(settings: Settings, layer: int) -> str:
    if settings["layer_types"]:
        return of_layer(settings, "layer_types", layer, {kind: kind for kind in _BY_RATIO.values()})
    if settings["compress_ratios"]:
        return of_layer(settings, "compress_ratios", layer, _BY_RATIO)
    return _SPARSE if layer > 2 and layer % 2 else _HEAVY


def _routing(settings: Settings, layer: int) -> dict[str, Any]:
    if settings["mlp_layer_types"]:
        return {"by_token": of_layer(settings, "mlp_layer_types", layer, {"hash_moe": True, "moe": False})}
    return {"by_token": layer < settings["num_hash_layers"]}


def _rate(kind: str, older_key: str) -> Size:
    usual = next(ratio for ratio, one in _BY_RATIO.items() if one == kind)
    return lambda settings: settings[older_key] or (settings["compress_rates"] or {}).get(kind, usual)


def _mixes(settings: Settings) -> int:
    return (2 + settings.size("hc_mult")) * settings.size("hc_mult")


# Each has a row as it is saved, and the name that the class gives it.
Pairs = Iterator[tuple[Row, str]]


def _ends() -> Pairs:
    yield Row("model.embed_tokens.weight", Role.EMBEDDING), "model.embed_tokens.weight"
    yield Row("model.norm.weight", Role.FINAL_NORM), "model.norm.weight"
    for name, shape in _LAST_MIX.items():
        row = own(f"model.hc_head.hc_{name}", f"decoder.hc_head_{name}", *shape, scope="last")
        yield row, row.name
    yield Row("head.weight", Role.HEAD), "lm_head.weight"


def _attention() -> Pairs:
    yield Row(LAYER + "attn_norm.weight", Role.ATTENTION_NORM), LAYER + "input_layernorm.weight"
    for saved, live, megatron, *shape in (
        ("wq_a", "q_a_proj", "linear_q_down_proj.{}", "q_lora_rank", _HIDDEN),
        ("q_norm", "q_a_norm", "q_layernorm.{}", "q_lora_rank"),
        ("wq_b", "q_b_proj", "linear_q_up_proj.{}", _QUERY, "q_lora_rank"),
        ("wkv", "kv_proj", "linear_kv_proj.{}", "head_dim", _HIDDEN),
        ("norm", "kv_norm", "kv_layernorm.{}", "head_dim"),
        ("wo_a", "o_a_proj", "linear_o_group_proj", _OUT, lambda s: s.size(_QUERY) // s.size("o_groups")),
        ("wo_b", "o_b_proj", "linear_proj.{}", _HIDDEN, _OUT),
    ):
        row = own(f"{LAYER}attn.{saved}.weight", f"self_attention.{megatron}", *shape)
        yield row, f"{LAYER}self_attn.{live}.weight"
    yield own(LAYER + "attn.attn_sink", _CORE + "attn_sink", "num_attention_heads"), LAYER + "self_attn.sinks"


def _compressor(kind: str, module: str, live: str, head: str) -> Pairs:
    """Where the groups of tokens overlap, the projections are twice as wide as a head."""
    width = product(2 if kind == _SPARSE else 1, head)
    rate = _rate(kind, "compress_rate_csa" if kind == _SPARSE else "compress_rate_hca")
    for saved, name, megatron, *shape in (
        ("ape", "position_bias", "ape", rate, width),
        ("wkv.weight", "kv_proj.weight", "linear_wkv.{}", width, _HIDDEN),
        ("wgate.weight", "gate_proj.weight", "linear_wgate.{}", width, _HIDDEN),
        ("norm.weight", "kv_norm.weight", "norm.{}", head),
    ):
        row = own(f"{LAYER}attn.{module}.{saved}", f"{_CORE}{module}.{megatron}", *shape)
        yield row._replace(kind=kind), f"{LAYER}self_attn.{live}.{name}"


def _indexer() -> Pairs:
    yield from _compressor(_SPARSE, "indexer.compressor", "compressor.indexer", "index_head_dim")
    for saved, live, *shape in (
        ("wq_b", "q_b_proj", product("index_n_heads", "index_head_dim"), "q_lora_rank"),
        ("weights_proj", "scorer.weights_proj", "index_n_heads", _HIDDEN),
    ):
        row = own(f"{LAYER}attn.indexer.{saved}.weight", f"{_CORE}indexer.linear_{saved}.{{}}", *shape)
        yield row._replace(kind=_SPARSE), f"{LAYER}self_attn.compressor.indexer.{live}.weight"


def _hyper_connection(part: str, half: str) -> Pairs:
    saved, live, megatron = f"{LAYER}hc_{part}_", f"{LAYER}{part}_hc.", f"{half}_hyper_connection."
    yield own(saved + "fn", megatron + "mapping_proj.{}", _mixes, _STREAMS), live + "fn"
    yield own(saved + "base", megatron + "bias", _mixes), live + "base"
    scales = (Custom(name, names={"megatron": f"{megatron}alpha_{name}"}) for name in ("pre", "post", "res"))
    yield Row(saved + "scale", tuple(scales), shape=(1,)), live + "scale"


def _routers() -> Pairs:
    yield Row(LAYER + "ffn_norm.weight", Role.MLP_NORM), LAYER + "post_attention_layernorm.weight"
    yield Row(LAYER + "ffn.gate.weight", Role.ROUTER), LAYER + "mlp.gate.weight"
    bias = Row(
        LAYER + "ffn.gate.bias", Role.ROUTER_CORRECTION, when=lambda settings: not settings["by_token"]
    )
    yield bias, LAYER + "mlp.gate.e_score_correction_bias"
    role = Custom("tid2eid", "sparse", {"megatron": "mlp.router.tid2eid"}, learned=False, index=True)
    table = Row(
        LAYER + "ffn.gate.tid2eid", role, when="by_token", shape=("vocab_size", "num_experts_per_tok")
    )
    yield table, LAYER + "mlp.gate.tid2eid"
    for number, live in zip("132", gated("mlp.shared_experts", SHARED, "mlp_bias"), strict=True):
        yield live._replace(name=f"{LAYER}ffn.shared_experts.w{number}.weight"), live.name


_PAIRS = (
    *_ends(),
    *_attention(),
    *_compressor(_SPARSE, "compressor", "compressor", "head_dim"),
    *_compressor(_HEAVY, "compressor", "compressor", "head_dim"),
    *_indexer(),
    *_hyper_connection("attn", "self_attention"),
    *_routers(),
    *_hyper_connection("ffn", "mlp"),
)
_RELEASED = {
    "embed_tokens.weight": "embed.weight",
    ".attn.norm.weight": ".attn.kv_norm.weight",
    **{f"hc_head.hc_{name}": f"hc_head_{name}" for name in _LAST_MIX},
}

_STEP = "mtp.{first}."
_PREDICTION = Prediction(
    "mtp.{layer}.", lambda settings: [LayerKind(True, _WINDOW)],
    _STEP + "enorm.weight", _STEP + "hnorm.weight", None, _STEP + "norm.weight",
    other_endings=_RELEASED,
    others=(
        *(own(f"{_STEP}{name}.weight", name + ".{}", _HIDDEN, _HIDDEN) for name in ("e_proj", "h_proj")),
        *(own(f"{_STEP}hc_head_{name}", f"hc_head_{name}", *shape) for name, shape in _LAST_MIX.items()),
    ),
)  # fmt: skip

DEEPSEEK_V4 = Family(
    "deepseek_v4", "DeepseekV4ForCausalLM",
    rows=(
        *(row for row, _ in _PAIRS),
        Row(LAYER + "ffn.experts.{expert}.w1.weight", Role.EXPERT_GATE),
        Row(LAYER + "ffn.experts.{expert}.w3.weight", Role.EXPERT_UP),
        Row(LAYER + "ffn.experts.{expert}.w2.weight", Role.EXPERT_DOWN),
    ),
    defaults=defaults_of("deepseek_v4", num_hash_layers=3),
    # transformers builds one shared expert, whatever n_shared_experts says.
    keys={
        **ROUTED_EXPERTS,
        "intermediate_size": "moe_intermediate_size",
        "shared_expert_intermediate_size": "moe_intermediate_size",
    },
    sparse=every_layer,
    kind=_kind,
    per_layer=_routing,
    fused_experts=(*(row._replace(name=live) for row, live in _PAIRS), *FUSED_EXPERTS[1:]),
    other_endings={**_RELEASED, "indexer.weights_proj.weight": "indexer.scorer.weights_proj.weight"},
    released_as=Spelling("", "", endings=tuple(_RELEASED)),
    prediction=_PREDICTION,
    precise=("_fn", "_base", "_scale", ".attn_sink", ".ape", ".gate.bias"),
    traits=frozenset({"softmax_after_top_k"}),
    needs=("DeepSeek-V4's compressed attention, hyper-connections, routers and clamped activation",),
    harmless=(
        "compress_rates", "compress_ratios", "compress_rope_theta", "expert_dtype", "hc_eps", "hc_sinkhorn_iters",
        "mlp_layer_types", "num_hash_layers", "o_groups", "o_lora_rank", "qk_rope_head_dim", "scoring_func",
        "topk_method",
    ),
)  # fmt: skip

FAMILIES = (DEEPSEEK_V4,)
