"""NxD Training's LoRA, whose rank files hold the factors beside the layers that they adapt.

Each rank's factors are folded into its own shards, as NxD's `merge_lora` does. So it does not matter that the
factor which is not cut may differ between ranks.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from neuronpar.layouts.disk import Fold
from neuronpar.plan import View

SETTINGS = "lora_config"
_BASE = ".base_layer."


def folded(views: Mapping[str, View], settings: object, fold: Fold) -> dict[str, View]:
    """A rank's tensors under their plain names. Factors that cannot be folded in stay, to be refused."""
    layers: dict[str, View] = {}
    factors: dict[str, View] = {}
    rest = dict(views)
    for name, view in views.items():
        module, found, leaf = name.partition(_BASE)
        if not found or not isinstance(settings, dict):
            continue
        rest[f"{module}.{leaf}"] = rest.pop(name)
        down, up = f"{module}.lora_A.weight", f"{module}.lora_B.{leaf}"
        if down in views and up in views:
            # Q, K and V are one module with one A. Here each counts as a module of its own.
            layers[f"{module}.{leaf}.weight"] = view
            factors |= {
                f"{module}.{leaf}.lora_A.weight": views[down],
                f"{module}.{leaf}.lora_B.weight": views[up],
            }
            rest.pop(down, None)
            del rest[up]
    if not layers:
        return rest
    assert isinstance(settings, dict)
    config = {
        "peft_type": "LORA",
        "lora_alpha": settings.get("lora_alpha"),
        "use_rslora": settings.get("use_rslora"),
    }
    merged = cast("dict[str, View]", fold(layers, factors, config))  # what was in one place still is
    return rest | {name.removesuffix(".weight"): view for name, view in merged.items()}
