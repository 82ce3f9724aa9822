"""Whether vLLM can hold a model, and at which sizes."""

from __future__ import annotations

from neuronpar.arithmetic import choices, divisors
from neuronpar.errors import LayoutError
from neuronpar.layouts.rules import undivided
from neuronpar.layouts.vllm.classes import INSTEAD
from neuronpar.layouts.vllm.cut import Cutter, vocabulary_rows
from neuronpar.layouts.vllm.options import VLLMOptions
from neuronpar.models import Model, Role


def check(layout: VLLMOptions, model: Model) -> None:
    Cutter(layout, model)
    if layout.ep > max(model.experts, 1) or (layout.width > layout.tp and not model.experts):
        axis = f"ep={layout.ep}" if layout.ep > 1 else f"etp={layout.etp}"
        raise LayoutError(f"{axis} is too many for a model with {model.experts or 'no'} experts")
    if problem := _tp_problem(model, layout.tp, layout.ep > 1):
        raise LayoutError(f"{problem}; tp can be {choices(_working_tp(model, layout.ep > 1))}")
    if layout.etp and (problem := undivided(model, layout.etp, "etp", routed=True)):
        raise LayoutError(problem)
    layout.stages(model)


def sizes(layout: VLLMOptions, model: Model) -> dict[str, list[int]]:
    """Files have no data-parallel ranks, so their `ep` is 1 or their `tp`."""
    try:
        check(layout, model)
    except LayoutError:
        return {}
    found = {"tp": _working_tp(model, False), "pp": list(range(1, model.layers + 1))}
    spread = [tp for tp in _working_tp(model, True) if tp <= model.experts]
    return {**found, "ep": spread} if spread else found


def require_plain(model: Model) -> None:
    if model.companions:
        raise LayoutError(
            f"the vllm layout has no quantized weights. Dequantize them with --dtype bf16 (dtype= in Python). "
            f"Or else {INSTEAD}"
        )


def _working_tp(model: Model, whole_experts: bool) -> list[int]:
    return [tp for tp in divisors(model.heads) if not _tp_problem(model, tp, whole_experts)]


def _tp_problem(model: Model, tp: int, whole_experts: bool) -> str | None:
    if problem := undivided(model, tp, routed=False if whole_experts else None):
        return problem
    if Role.K in model.roles and model.kv_heads % tp and tp % model.kv_heads:
        return f"tp={tp} neither divides {model.kv_heads} KV heads (num_key_value_heads) nor is a multiple of them"
    if (rows := vocabulary_rows(model)) % tp:
        return f"vLLM pads vocab_size={model.vocab} to {rows}, which does not divide over tp={tp}"
    return None
