"""The axis that each table cuts, against the tensor-parallel plan of transformers' config class."""

from fnmatch import fnmatchcase

import pytest

from neuronpar.layouts.optimizer import modules
from neuronpar.models import Model, families
from neuronpar.testing.generate import tiny_config
from tests.support import tables

pytestmark = pytest.mark.torch

AXES = {"colwise": 0, "rowwise": 1}  # the other styles leave a layer's weight whole, or are about its inputs
# transformers cuts these to store them, and gathers the result at once. Megatron has its own way with them.
ONLY_STORED = ("linear_attn.out_proj", "index_qk_proj", "input_mix_weight_down")


def compared(model_type, plan):
    """Our axis and the plan's, for each weight of a layer that the plan cuts."""
    model = modules.in_memory(Model(tiny_config(model_type)), fused=True)
    for group in model.groups():
        name = group.name.removeprefix(model.body)
        for pattern, style in plan.items():
            axis = next((axis for word, axis in AXES.items() if word in style), None)
            if axis is None or not (fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".weight")):
                continue
            if group.params[0].layer is not None and not pattern.endswith(ONLY_STORED):
                for param in group.params:
                    yield f"{model_type} {pattern}", param.axis, 1 - axis if group.row.transposed else axis


def test_the_axes_are_those_of_transformers_plan():
    transformers = pytest.importorskip("transformers", minversion="5")
    plans = {name: transformers.CONFIG_MAPPING[name].base_model_tp_plan or {} for name in families()}
    found = {name: list(compared(name, plan)) for name, plan in plans.items()}
    differing = {where for axes in found.values() for where, ours, theirs in axes if ours != theirs}
    assert differing == set()
    claimed = {name for name, (_, cuts) in tables.documented().items() if cuts == "Plan"}
    assert claimed == {name for name, axes in found.items() if axes}
