"""Whether Neuron can hold a model, and at which sizes."""

from __future__ import annotations

from dataclasses import replace

from neuronpar import arithmetic
from neuronpar.arithmetic import choices, divisors
from neuronpar.errors import LayoutError
from neuronpar.layouts.neuron.cut import NeuronCutter
from neuronpar.layouts.neuron.options import GRANITE, NeuronOptions
from neuronpar.layouts.rules import undivided
from neuronpar.models import Model


def check(layout: NeuronOptions, model: Model) -> None:
    _check_roles(layout, model)
    if layout.vocab_rows(model) < model.vocab:
        raise LayoutError(
            f"padded_vocab_size={layout.padded_vocab_size} is less than vocab_size={model.vocab}, and would lose tokens"
        )
    if problem := _tp_problem(layout, model):
        works = _working_tp(replace(layout, kv_size_multiplier=None), model)
        raise LayoutError(f"{problem}; tp can be {choices(works)}")
    if layout.pp * layout.vpp > 1 and layout.format == "optimum" and model.model_type == GRANITE:
        raise LayoutError("optimum-neuron cannot run granite as a pipeline; pp and vpp can be 1")
    arithmetic.neuron_stages(model.layers, layout.pp, layout.vpp)
    if layout.ep > 1 and not model.experts:
        raise LayoutError(f"ep={layout.ep} needs a model with experts; ep can be 1")
    arithmetic.local_experts(model.experts, layout.ep, 0)


def sizes(layout: NeuronOptions, model: Model) -> dict[str, list[int]]:
    try:
        _check_roles(layout, model)
    except LayoutError:
        return {}
    stages = 1 if model.model_type == GRANITE else model.layers
    found = {"tp": _working_tp(layout, model), "pp": list(range(1, stages + 1))}
    return {**found, "ep": divisors(model.experts)} if model.experts else found


def tp_with_padding(layout: NeuronOptions, model: Model) -> list[int]:
    """The sizes that work only with a padded vocabulary."""
    padded = replace(layout, padded_vocab_size=arithmetic.padded_vocab(model.vocab, model.heads, 1))
    return sorted({*_working_tp(padded, model)} - {*_working_tp(layout, model)})


def _check_roles(layout: NeuronOptions, model: Model) -> None:
    NeuronCutter(replace(layout, tp=1, kv_size_multiplier=None), model)


def _working_tp(layout: NeuronOptions, model: Model) -> list[int]:
    return [tp for tp in divisors(model.heads) if not _tp_problem(replace(layout, tp=tp), model)]


def _tp_problem(layout: NeuronOptions, model: Model) -> str | None:
    tp = layout.tp
    if problem := undivided(model, tp):
        return problem
    multipliers = arithmetic.kv_multipliers(model.heads, model.kv_heads, tp)
    asked = layout.kv_size_multiplier or layout.multiplier(model)
    if asked not in multipliers:
        return (
            f"kv_size_multiplier={asked} does not fit {model.heads} heads and {model.kv_heads} KV heads at "
            f"tp={tp}, where kv_size_multiplier can be {choices(multipliers)}"
        )
    if layout.cuts_vocabulary(model) and (rows := layout.vocab_rows(model)) % tp:
        return (
            f"{'padded_vocab_size' if layout.padded_vocab_size else 'vocab_size'}={rows} does not divide over "
            f"tp={tp}. Pad it with --padded-vocab-size {arithmetic.padded_vocab(rows, tp, 1)} "
            "(padded_vocab_size= in Python), or take another size"
        )
    return None
