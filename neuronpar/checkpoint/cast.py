"""Casting a model's weights."""

from __future__ import annotations

from dataclasses import replace

from neuronpar import dtypes
from neuronpar.errors import LayoutError, plain
from neuronpar.layouts.contents import Contents
from neuronpar.models import Role, quantization

TARGETS = (dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)


def cast(contents: Contents, dtype: object) -> Contents:
    """With floating-point weights in `dtype` and FP8 weights dequantized, unless `dtype` is None.

    Integers and scales are no weights, and routing corrections are too fine, so these keep their types.
    """
    if dtype is None:
        return contents
    target, model = dtypes.parse(dtype), contents.model
    if target not in TARGETS:
        raise ValueError(f"cannot cast a model to {target}; use bf16, fp16 or fp32")
    if quantization.any_quantized(contents.dtypes):
        quantization.scales_of(model.config)  # which refuses a packed format
    quantization.refuse_packed(name for name, stored in contents.dtypes.items() if not stored.castable)
    used_up = set(map(quantization.scale_name, contents.scaled))
    quantized = any(stored.size == 1 and stored.name != "bool" for stored in contents.dtypes.values())
    types = dict(contents.dtypes)
    for name, stored in contents.weights.dtypes.items():
        param = model.params.get(name)
        spared = param.role is Role.ROUTER_CORRECTION if param else name.endswith("e_score_correction_bias")
        spared = spared or name.partition("[")[0].endswith(model.family.precise)
        # Elsewhere such a name is a weight's, as `layer_scale`.
        if (quantized or model.has_table) and not param:
            spared = spared or name.endswith("_scale") or quantization.is_scale(name)
        if stored in dtypes.UNCONVERTED and not spared:
            raise LayoutError(
                f"{plain(name)} is {stored}, which can be copied but not cast; convert without --dtype to keep it"
            )
        types[name] = stored if spared or not stored.castable else target
        if types[name] is not stored and stored.size == 1 and name not in contents.scaled:
            raise LayoutError(
                f"{plain(name)} is {stored} with no {plain(quantization.scale_name(name))}. A cast without its "
                "scales would give wrong weights; convert without --dtype to keep it as it is"
            )
    if used_up:
        companions = {
            name: kept
            for name, own in model.companions.items()
            if (kept := tuple(one for one in own if name + one.suffix not in used_up))
        }
        extras = {name: shape for name, shape in model.extras.items() if name not in used_up}
        model = model.having(companions=companions, extras=extras)
    return replace(contents, model=model, cast_to=target, types=types)
