"""Hugging Face checkpoints with random weights, for tests, examples and benchmarks."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from math import prod
from typing import Any

from neuronpar import dtypes
from neuronpar.checkpoint import less_one
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.write import Target, write
from neuronpar.errors import LayoutError
from neuronpar.layouts import HuggingFace, Layout, on_disk
from neuronpar.layouts.contents import Contents
from neuronpar.models import Custom, Model, Param, Role, families
from neuronpar.plan import View, held_whole, row_major
from neuronpar.ranks.team import Team

# Under Llama's spelling of each key. A family gets those that its defaults mention.
_TINY: dict[str, Any] = {
    "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64, "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24, "intermediate_size": 48, "num_experts": 4, "num_experts_per_tok": 2,
    "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "q_lora_rank": 24, "kv_lora_rank": 16,
    "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 12, "query_pre_attn_scalar": 8,
    "full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 4,
    "linear_value_head_dim": 6, "mamba_num_heads": 8, "mamba_d_ssm": 64, "mamba_d_state": 6, "mamba_n_groups": 4,
    "index_n_heads": 2, "index_head_dim": 8, "index_topk": 64, "o_groups": 2, "o_lora_rank": 12,
    "num_hash_layers": 1, "global_head_dim": 16,
    "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 4, "hc_lowrank": 6, "indexer_n_heads": 2,
    "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8, "indexer_compress_ratio": 2,
    "ngram_vocab_size_base": 50, "split_ngram_parts": 3, "ple_layer_ids": [1],
}  # fmt: skip
_BLOCK = 1 << 16  # elements drawn from one seed


def tiny_config(model_type: str, **overrides: Any) -> dict[str, Any]:
    """The config of a model of a few ten thousand parameters."""
    family = families().get(model_type)
    if family is None:
        raise LayoutError(f"unknown architecture {model_type!r}; supported: {', '.join(sorted(families()))}")
    roles = {role for row in family.rows for role in row.roles}
    needed = {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"}
    if Role.POSITIONS not in roles and Role.K in roles:
        needed.add("num_key_value_heads")
    config: dict[str, Any] = {"model_type": model_type, "architectures": [family.architecture]}
    kv_heads = "num_key_value_heads"
    follows = kv_heads in family.keys or callable(family.defaults.get(kv_heads))  # from other settings
    for key, value in _TINY.items():
        if key == kv_heads and follows:
            continue
        if key in needed or family.keys.get(key, key) in family.defaults:
            config[family.keys.get(key, key)] = value
    if Role.KV_UP in roles:
        config.pop("num_key_value_heads", None)  # so that it comes last
        config["num_key_value_heads"] = overrides.get("num_attention_heads", config["num_attention_heads"])
    if "layers_block_type" in family.defaults:  # one of each kind
        config["num_hidden_layers"] = layers = overrides.get("num_hidden_layers", 4)
        config |= {"hybrid_override_pattern": ("ME*-" * layers)[:layers], "mamba_head_dim": 8}
    if family.defaults.get("n_shared_experts", 1) is None:
        config["n_shared_experts"] = 1
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return {
        **config,
        **tokens,
        "tie_word_embeddings": family.defaults.get("tie_word_embeddings", False),
        **overrides,
    }


class _Noise:
    """A tensor's float32 values, drawn when they are read so that a model of any size fits in memory."""

    def __init__(self, param: Param, seed: int) -> None:
        self.name = param.name
        self.size = 4 * prod(param.shape)
        self._seed = (seed, zlib.crc32(param.name.encode()))
        self._mean = 1.0 if param.role.name.endswith("NORM") and not param.bias else 0.0
        self._width = (
            (12 / param.shape[1]) ** 0.5 if len(param.shape) == 2 else 0.4
        )  # keeps activations near 1

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy

        step = 4 * _BLOCK
        for start in range(offset - offset % step, offset + len(buffer), step):
            count = min(step, self.size - start) // 4
            values = numpy.random.default_rng((*self._seed, start)).random(count, dtype=numpy.float32)
            data = ((values - 0.5) * self._width + self._mean).data.cast("B")
            low, high = max(start, offset), min(start + step, offset + len(buffer))
            buffer[low - offset : high - offset] = data[low - start : high - start]


class _Indices:
    """A tensor of int64 that are 1 or 2, which any model can look up."""

    def __init__(self, param: Param, seed: int) -> None:
        self.name, self.size = param.name, 8 * prod(param.shape)
        self._seed = (seed, zlib.crc32(param.name.encode()))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy

        values = numpy.random.default_rng(self._seed).random(self.size // 8) * 2 + 1
        buffer[:] = values.astype("<i8").data.cast("B")[offset : offset + len(buffer)]


def _drawn(param: Param, seed: int) -> View:
    if isinstance(param.role, Custom) and param.role.index:
        return View(_Indices(param, seed), 0, dtypes.parse("int64"), param.shape, row_major(param.shape, 8))
    return View(_Noise(param, seed), 0, dtypes.FLOAT32, param.shape, row_major(param.shape, 4))


def generate(
    folder: PathLike,
    model: str | Mapping[str, Any] = "llama",
    *,
    seed: int = 0,
    dtype: object = "bf16",
    layout: Layout | None = None,
    **overrides: Any,
) -> str:
    """Writes a checkpoint for a config, or for the tiny config of a `model_type`, and returns its folder."""
    config = tiny_config(model, **overrides) if isinstance(model, str) else {**model, **overrides}
    built = Model(config)
    built.require_table("a random model")
    held = [held_whole(name, _drawn(param, seed)) for name, param in built.params.items()]
    contents = cast(Contents(model=built, layout=HuggingFace(), held=held), dtype)
    target = on_disk(layout or "hf")
    write(
        less_one.for_layout(contents, target),
        Target(path=os.fspath(folder), layout=target, config_as_given=True, fsync=False),
        Team(),
    )
    return os.fspath(folder)
