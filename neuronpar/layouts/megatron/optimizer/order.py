"""The order of a rank's parameters, which is all that the flat and the numbered forms go by."""

from __future__ import annotations

import re
from collections.abc import Iterable

from neuronpar.layouts.base import Rank
from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.plan import Tensor

# In the order in which they are built. Either layer spec has some of them.
_MODULES = (
    "embedding.word_embeddings", "embedding.position_embeddings", "input_layernorm",
    *(
        f"self_attention.{name}"
        for name in (
            "core_attention", "linear_proj", "linear_qkv", "linear_q_proj", "linear_q_down_proj", "linear_q_up_proj",
            "linear_kv_down_proj", "linear_kv_up_proj", "q_layernorm", "k_layernorm", "kv_layernorm",
        )
    ),
    "pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2", "mlp.router", "mlp.experts",
    "mlp.shared_experts.gate_weight", "mlp.shared_experts", "decoder.final_layernorm", "output_layer",
)  # fmt: skip
_FIRST = ("layer_norm_weight", "layer_norm_bias", "weight", "bias")
_NAME = re.compile(
    rf"({re.escape(names.LAYERS)}(?P<layer>\d+)\.)?(?P<module>{'|'.join(map(re.escape, _MODULES))})\.?"
    r"(local_experts\.(?P<sequential>\d+)\.)?(linear_fc(?P<fc>\d)\.)?(?P<own>\D*)(?P<grouped>\d*)"
)


def parameters(cutter: MegatronCutter, rank: Rank, chunk: int, layers: Iterable[int]) -> list[Tensor]:
    """As a virtual chunk's `named_parameters` lists them."""
    tensors = cutter.chunk(rank, chunk, layers)
    return sorted((one for one in tensors if not is_buffer(one.name)), key=lambda one: _place(one.name))


def is_buffer(name: str) -> bool:
    return name.endswith("router.expert_bias")


def is_expert(name: str) -> bool:
    return "." + names.EXPERTS in name


def _place(name: str) -> tuple[float, ...]:
    match = _NAME.fullmatch(name)
    if match is None:  # a table's own module, of which only the masters can tell
        return (float("inf"),)
    module = _MODULES.index(match["module"])
    layer = int(match["layer"]) if match["layer"] else -1 if module < 2 else float("inf")
    within = _FIRST.index(match["own"]) if match["own"] in _FIRST else len(_FIRST)
    return layer, module, *(int(match[key] or 0) for key in ("sequential", "fc", "grouped")), within
