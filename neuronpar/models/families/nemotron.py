"""Nemotron, and the other models whose MLP is a squared ReLU with no gate."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, NORMS, attention, plain_mlp, with_biases
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.table import Family

_SQUARED_RELU = (*ENDS, *attention(), *plain_mlp("up_proj", "down_proj", "mlp_bias"), *NORMS)

NEMOTRON = Family(
    "nemotron", "NemotronForCausalLM",
    rows=with_biases(_SQUARED_RELU),
    defaults=defaults_of("nemotron"),
    keys={"rms_norm_eps": "norm_eps"},
    traits=frozenset({"layer_norm", "unit_offset_norm"}),
    order=(),
)  # fmt: skip

ARCEE = Family(
    "arcee", "ArceeForCausalLM",
    rows=_SQUARED_RELU,
    defaults=defaults_of("arcee"),
    order=(),
)  # fmt: skip

JAIS2 = Family(
    "jais2", "Jais2ForCausalLM",
    rows=NEMOTRON.rows,
    defaults=defaults_of("jais2"),
    keys={"rms_norm_eps": "layer_norm_eps"},
    traits=frozenset({"layer_norm"}),
    order=(),
)  # fmt: skip

FAMILIES = (NEMOTRON, ARCEE, JAIS2)
