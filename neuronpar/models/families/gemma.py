"""Gemma, up to Gemma 3."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, NORMS, NORMS_AROUND, attention, head_norms, mlp
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.table import Family

GEMMA = Family(
    "gemma", "GemmaForCausalLM",
    rows=(*ENDS, *attention(), *mlp(), *NORMS),
    defaults=defaults_of("gemma"),
    traits=frozenset({"unit_offset_norm", "scaled_embedding", "gelu_is_tanh"}),
    harmless=("hidden_activation",),
    order=(),
)  # fmt: skip

GEMMA2 = Family(
    "gemma2", "Gemma2ForCausalLM",
    rows=(*ENDS, *attention(), *mlp(), *NORMS_AROUND),
    defaults=defaults_of("gemma2", sliding_window_pattern=2),
    keys={"hidden_act": "hidden_activation"},
    traits=frozenset({"unit_offset_norm", "scaled_embedding"}),
    harmless=("sliding_window_size",),
    order=(),
)  # fmt: skip

GEMMA3 = Family(
    "gemma3_text", "Gemma3ForCausalLM",
    rows=(*ENDS, *attention(), *head_norms(), *mlp(), *NORMS_AROUND),
    defaults=defaults_of("gemma3_text", sliding_window_pattern=6),
    keys=GEMMA2.keys,
    traits=GEMMA2.traits,
    order=(),
)  # fmt: skip

VAULTGEMMA = Family(
    "vaultgemma", "VaultGemmaForCausalLM",
    rows=(*ENDS, *attention(), *mlp(), *NORMS_AROUND[::2]),
    defaults=defaults_of("vaultgemma", sliding_window_pattern=2),
    keys=GEMMA2.keys,
    traits=GEMMA2.traits,
    order=(),
)  # fmt: skip

FAMILIES = (GEMMA, GEMMA2, GEMMA3, VAULTGEMMA)
