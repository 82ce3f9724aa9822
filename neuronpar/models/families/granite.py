"""IBM's Granite."""

from __future__ import annotations

from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.families.llama import LLAMA
from neuronpar.models.table import Family

GRANITE = Family(
    "granite", "GraniteForCausalLM",
    rows=LLAMA.rows,
    defaults=defaults_of("granite"),
    order=(),
)  # fmt: skip

FAMILIES = (GRANITE,)
