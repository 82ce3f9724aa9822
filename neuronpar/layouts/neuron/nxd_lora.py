"""NxD Training's LoRA, whose rank files hold the factors beside the layers that they adapt.

Each rank's factors are folded into its own shards, as NxD's `merge_lora` does. So the factor which is not cut
may differ between ranks, and that shows only where several ranks hold a copy of one KV head.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import cast

from neuronpar.layouts.contents import Drift
from neuronpar.layouts.disk import Fold
from neuronpar.models import Model, Role
from neuronpar.plan import Held, View

SETTINGS = "lora_config"
_BASE = ".base_layer."


def frozen(views: Mapping[str, View]) -> dict[str, View]:
    """A rank's tensors, with the adapted layers' under their plain names."""
    return {name.replace(_BASE, "."): view for name, view in views.items()}


def drift(model: Model, held: Iterable[Held]) -> Drift:
    """The K and V that had factors folded in."""
    names = {piece.name for one in held if getattr(one.view.store, "computed", False) for piece in one.pieces}
    return Drift(
        {name for name, param in model.params.items() if name in names and param.role in (Role.K, Role.V)},
        "each rank of NxD trains LoRA factors of its own, so the copies of a KV head differ once those are folded in",
    )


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
