"""Qwen4-Exp: Qwen3.5's layers over several residual streams, with an indexer and embeddings of n-grams."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import count, islice
from math import isqrt
from typing import Any

from neuronpar.errors import CheckpointError
from neuronpar.models.families.blocks import (
    FUSED_EXPERTS,
    LAYER,
    every_layer,
    of_kind,
    of_layer,
    own,
    product,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.families.qwen3_next import QWEN3_5_MOE
from neuronpar.models.roles import Custom, Role, Split
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row, Spelling

_LINEAR, _FULL = "linear_attention", "full_attention"
_KINDS = {_LINEAR: _LINEAR, _FULL: _FULL, "indexed_attention": _FULL, "qwen_sparse_attention": _FULL}
_STREAMS = product("hc_count", "hidden_size")
_TABLE = "ngram_embedding.weight"
_MOST_ROWS, _MOST_HEADS = 1 << 32, 4096  # beyond these, finding the primes would take long


def _kind(settings: Settings, layer: int) -> str:
    if settings["layer_types"]:
        return of_layer(settings, "layer_types", layer, _KINDS)
    return _LINEAR if (layer + 1) % settings.size("full_attention_interval") else _FULL


def _ngrams(settings: Settings, layer: int) -> dict[str, Any]:
    """The config counts layers from 1."""
    layers = sorted(set(settings["ple_layer_ids"] or ()))
    return {"ngram_table": layers.index(layer + 1) + 1} if layer + 1 in layers else {}


def _ngram_heads(settings: Settings) -> int:
    return (settings.size("ngram_size") - 1) * settings.size("heads_per_ngram")


def _ngram_rows(settings: Settings) -> int:
    """Each head of each table has the next prime number of rows."""
    heads, step = settings.size(_ngram_heads), settings.size("make_ngram_vocab_size_divisible_by")
    least, needed = settings.size("ngram_vocab_size_base"), heads * (settings["ngram_table"] or 1)
    if least > _MOST_ROWS or needed > _MOST_HEADS:
        stated = settings.explain("ngram_vocab_size_base", _ngram_heads)
        raise CheckpointError(f"with {stated}, the config's tables of n-grams are larger than any known")
    return -(-sum(_primes(least, needed)[-heads:]) // step) * step


@cache
def _primes(least: int, how_many: int) -> list[int]:
    every = (n for n in count(max(least, 2)) if all(n % factor for factor in range(2, isqrt(n) + 1)))
    return list(islice(every, how_many))


def _gated_residual(module: str, megatron: str, scope: str = "layer") -> Iterator[Row]:
    shapes = {
        "hc_norm": (_STREAMS,),
        "input_mix_weight_down": ("hc_lowrank", _STREAMS),
        "input_mix_weight_up": (_STREAMS, "hc_lowrank"),
        **({} if scope == "last" else {"block_inject_weight": ("hc_count", _STREAMS)}),
    }
    for name, shape in shapes.items():
        yield own(f"{module}.{name}.weight", f"{megatron}.{name}.{{}}", *shape, scope=scope)


def _indexer() -> Iterator[Row]:
    heads = product(lambda s: s.size("indexer_n_heads") + s.size("indexer_kv_heads"), "indexer_head_dim")
    for name, *shape in (
        ("index_qk_proj", heads, "hidden_size"),
        ("q_layernorm", "indexer_head_dim"),
        ("k_layernorm", "indexer_head_dim"),
    ):
        row = own(f"{LAYER}self_attn.indexer.{name}.weight", f"self_attention.indexer.{name}.{{}}", *shape)
        yield row._replace(when="indexer_n_heads")


def _embedded_ngrams() -> Iterator[Row]:
    ours, theirs = LAYER + "ple.", "per_layer_embedding."
    for name, *shape in (
        ("key_proj", _STREAMS, "ple_embed_dim"),
        ("value_proj", "hidden_size", "ple_embed_dim"),
        ("norm_key", _STREAMS),
        ("norm_query", _STREAMS),
        ("norm_conv", _STREAMS),
        ("conv1d", _STREAMS, 1, "ple_conv_kernel_size"),
    ):
        yield own(f"{ours}{name}.weight", f"{theirs}{name}.{{}}", *shape)
    ours, theirs = ours + "ple_embedding.", theirs + "ple_embedding."
    yield own(
        ours + _TABLE,
        theirs + _TABLE,
        _ngram_rows,
        lambda s: s.size("ple_embed_dim") // s.size(_ngram_heads),
        cut=Split(0),
    )
    for name, size in (
        ("layer_multipliers", "ngram_size"),
        ("ngram_heads_vocab_sizes", _ngram_heads),
        ("ngram_heads_offsets", _ngram_heads),
    ):
        yield Row(
            ours + name,
            Custom(name, names={"megatron": theirs + name}, learned=False, index=True),
            shape=(size,),
        )


QWEN4_EXP = Family(
    "qwen4_exp_text", "Qwen4ExpForCausalLM",
    rows=(
        *(row for row in QWEN3_5_MOE.rows if row.role not in (Role.ATTENTION_NORM, Role.MLP_NORM, Role.FINAL_NORM)),
        *of_kind(_FULL, _indexer()),
        *(row._replace(when="ngram_table") for row in _embedded_ngrams()),
        *_gated_residual(LAYER + "attn_hyper_connection", "self_attention_hyper_connection"),
        *_gated_residual(LAYER + "mlp_hyper_connection", "mlp_hyper_connection"),
        *_gated_residual("model.hyper_connection_mixer", "decoder.final_norm", "last"),
    ),
    defaults=defaults_of(
        "qwen4_exp_text", full_attention_interval=4, partial_rotary_factor=1.0,
        ple_embed_dim=lambda settings: settings["hidden_size"],
    ),
    sparse=every_layer,
    kind=_kind,
    per_layer=_ngrams,
    fused_experts=FUSED_EXPERTS,
    other_endings={_TABLE: "ngram_embedding.shard_{part}.weight"},
    parts="split_ngram_parts",
    released_as=Spelling("model.", "", endings=(_TABLE,)),
    traits=frozenset({"unit_offset_norm"}),
    needs=("Qwen4-Exp's gated residual streams in place of the norms, and its indexer and n-grams if it has them",),
    harmless=(
        *QWEN3_5_MOE.harmless, "hc_count", "heads_per_ngram", "indexer_budget", "indexer_compress_ratio",
        "indexer_kv_heads", "make_ngram_vocab_size_divisible_by", "ngram_vocab_size_base", "number_of_conv_states",
        "output_gate_type", "ple_layer_ids", "seed", "split_ngram_parts",
    ),
)  # fmt: skip

FAMILIES = (QWEN4_EXP,)
