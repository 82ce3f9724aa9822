"""What optimum-neuron's and neuronx-distributed's model objects say about themselves."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from neuronpar.layouts import Layout, Neuron
from neuronpar.layouts.contents import NO_DRIFT, Drift
from neuronpar.layouts.neuron import drift
from neuronpar.models import Model


def stage_tensors(module: Any) -> Mapping[str, Any] | None:
    """The tensors of an `NxDPPModel`'s own stage. The mapping is a copy, so nothing may be replaced in it."""
    for inner in module.modules():
        if hasattr(type(inner), "local_state_dict"):
            return MappingProxyType(inner.local_state_dict())
    return None


def whole_model(module: Any) -> Any:
    """The model that an `NxDPPModel` was made of, or else `module`."""
    return getattr(module, "original_torch_module", module)


def stage_names(module: Any) -> Collection[str] | None:
    """Until it becomes a pipeline, an optimum-neuron model has every stage's parameters. These are its own."""
    names: Collection[str] | None = getattr(module, "parameters_for_current_stage", None)
    return names


def known_drift(trn_config: Any, model: Model, layout: Layout) -> Drift:
    if trn_config is None or not isinstance(layout, Neuron):
        return NO_DRIFT
    if model.is_adapter:  # PEFT makes the uncut tensors without the mark that has their gradients summed
        return Drift({name for name in model.extras if ".lora_" in name}, drift.CAUSE)
    return Drift(drift.drifting(model, layout.tp, layout.pp, vars(trn_config), bf16=True), drift.CAUSE)
