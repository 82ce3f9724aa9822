"""LG's EXAONE 4."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, NORMS_AFTER, attention, head_norms, layer_types, mlp
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family


def _slides(settings: Settings, layer: int) -> bool:
    pattern = settings["sliding_window_pattern"]  # a length, or a letter for each layer as in "LLLG"
    return bool(
        settings["sliding_window"] and (layer + 1) % (len(pattern) if isinstance(pattern, str) else pattern)
    )


def _rope_layers(settings: Settings) -> list[int]:
    """Where some layers have a window, only those use RoPE."""
    return [
        int(settings["sliding_window"] is None or kind == "sliding_attention")
        for kind in settings["layer_types"]
    ]


EXAONE4 = Family(
    "exaone4", "Exaone4ForCausalLM",
    rows=(*ENDS, *attention(False, False), *head_norms(), *mlp(), *NORMS_AFTER),
    defaults=defaults_of("exaone4", layer_types=layer_types(_slides), no_rope_layers=_rope_layers),
    order=(),
)  # fmt: skip

FAMILIES = (EXAONE4,)
