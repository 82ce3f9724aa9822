"""The language models within Qwen's multimodal ones. On text alone, their rotary positions are the usual ones."""

from __future__ import annotations

from dataclasses import replace

from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.families.qwen import QWEN2, QWEN3

_QWEN2_5 = replace(QWEN2, defaults=defaults_of("qwen2_5_vl_text"))
# By the type of the config that has their settings. transformers 4 keeps those of Qwen2.5-VL in the outer one.
WITHIN = {
    "qwen2_5_vl": _QWEN2_5,
    "qwen2_5_vl_text": _QWEN2_5,
    "qwen3_vl_text": replace(QWEN3, defaults=defaults_of("qwen3_vl_text")),
}
