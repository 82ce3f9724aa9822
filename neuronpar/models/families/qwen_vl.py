"""The language models within Qwen's multimodal ones. On text alone, their rotary positions are the usual ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from neuronpar.models.families.blocks import FUSED_EXPERTS
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family

_QWEN2_5 = replace(QWEN2, defaults=defaults_of("qwen2_5_vl_text"))
# The releases and transformers 4 have each expert as [in, out], and transformers 5 has [out, in] under the same name.
_MOE = replace(
    QWEN3_MOE,
    model_type="qwen3_vl_moe_text",
    architecture="Qwen3VLMoeForConditionalGeneration",
    rows=(
        *(row for row in QWEN3_MOE.rows if "{expert}" not in row.name),
        *(row._replace(transposed=True) for row in FUSED_EXPERTS[1:]),
    ),
    defaults=defaults_of("qwen3_vl_moe_text"),
    traits=frozenset({"softmax_after_top_k"}),
    order=None,
    fused_order=None,
)
# By the type of the config that has their settings. transformers 4 keeps those of Qwen2.5-VL in the outer one.
WITHIN = {
    "qwen2_5_vl": _QWEN2_5,
    "qwen2_5_vl_text": _QWEN2_5,
    "qwen3_vl_text": replace(QWEN3, defaults=defaults_of("qwen3_vl_text")),
    "qwen3_vl_moe_text": _MOE,
}


def is_ambiguous(family: Family, text: Mapping[str, Any]) -> bool:
    """Whether a stack of experts is square, so that nothing in it shows which way round it is."""
    if family is not _MOE:
        return False
    settings = Settings(text, family.keys, family.defaults)
    width = settings["moe_intermediate_size"]
    return isinstance(width, int) and settings["hidden_size"] in (width, 2 * width)
