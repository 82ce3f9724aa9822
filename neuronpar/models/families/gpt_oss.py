"""OpenAI's gpt-oss."""

from __future__ import annotations

from neuronpar.models.families.blocks import (
    ENDS,
    GATE_UP,
    LAYER,
    LOCAL_EXPERTS,
    NORMS,
    attention,
    every_layer,
)
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.roles import Role
from neuronpar.models.table import Family, Row

GPT_OSS = Family(
    "gpt_oss", "GptOssForCausalLM",
    rows=(
        *ENDS,
        *attention(),
        Row(LAYER + "self_attn.sinks", Role.SINKS),
        Row(LAYER + "mlp.router.weight", Role.ROUTER, bias=True),
        Row(LAYER + "mlp.experts.gate_up_proj", GATE_UP, bias=True, transposed=True, interleaved=True),
        Row(LAYER + "mlp.experts.down_proj", Role.EXPERT_DOWN, bias=True, transposed=True),
        *NORMS,
    ),
    defaults=defaults_of("gpt_oss", sliding_window_pattern=2),
    keys=LOCAL_EXPERTS,
    sparse=every_layer,
    traits=frozenset({"softmax_after_top_k", "clamped_swiglu"}),
    harmless=("experts_per_token", "initial_context_length"),
    order=(Role.SINKS, Role.Q, Role.K, Role.V, Role.OUT),
)  # fmt: skip

FAMILIES = (GPT_OSS,)
