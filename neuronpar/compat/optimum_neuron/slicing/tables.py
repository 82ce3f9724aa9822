"""What each of the two specs stores, base weights and LoRA factors alike. Names have no adapter's name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from neuronpar.compat.optimum_neuron.slicing.blocks import Fusion, Section, by_heads, split, whole
from neuronpar.errors import LayoutError

# The leaves of a linear layer, and which axes of its weight each has: the outputs (0) or the inputs (1).
_AXES = {"weight": (0, 1), "bias": (0,), "lora_A.weight": (1,), "lora_B.weight": (0,), "lora_B.bias": (0,)}


def _leaves(spec: Any) -> list[str]:
    """A LoRA bias does not depend on the base layer's having one."""
    return [leaf for leaf in _AXES if spec.bias or leaf != "bias"]


def of(spec: Any, module: str, tp: int, partition_dims: Mapping[str, int]) -> Iterator[Fusion]:
    is_fused = hasattr(spec, "fused_linear_name")
    return _fused(spec, module, tp, partition_dims) if is_fused else _grouped_query(spec, module, tp)


def _fused(spec: Any, module: str, tp: int, partition_dims: Mapping[str, int]) -> Iterator[Fusion]:
    """A leaf that has the fused axis joins its parts. One that lacks it is the same for all of them."""
    layer, axis = f"{module}.{spec.fused_linear_name}", spec.fuse_axis
    if spec.bias and axis == 1:
        raise LayoutError(
            f"{layer} fuses layers on their inputs, so their biases would add up and could not be parted "
            "again; fuse them on their outputs, or without biases"
        )
    dim = partition_dims.get(f"{layer}.weight", partition_dims.get(f"{layer}.base_layer.weight", axis))
    lengths = [size // tp if dim == axis else size for size in spec.original_dims]
    for leaf in _leaves(spec):
        names = [f"{module}.{name}.{leaf}" for name in spec.linear_names]
        cut = split(dim, tp) if dim in _AXES[leaf] else whole(tp)
        if axis in _AXES[leaf]:
            parts = [Section([name], cut, length) for name, length in zip(names, lengths, strict=True)]
            yield Fusion(f"{layer}.{leaf}", axis, parts)
        elif leaf.endswith("weight"):
            yield Fusion(f"{layer}.{leaf}", cut.axis, [Section(names, cut)])


def _grouped_query(spec: Any, module: str, tp: int) -> Iterator[Fusion]:
    """The columns of the output projection follow the query heads, whether or not Q has an adapter."""
    layer = f"{module}.{spec.gqa_qkv_projection_name}"
    query, kv = by_heads(tp, spec.num_attention_heads, spec.num_key_value_heads, spec.kv_size_multiplier)
    projections = {
        "q": (f"{module}.{spec.query_projection_name}", query, spec.q_output_size_per_partition),
        "k": (f"{module}.{spec.key_projection_name}", kv, spec.kv_output_size_per_partition),
        "v": (f"{module}.{spec.value_projection_name}", kv, spec.kv_output_size_per_partition),
    }
    for leaf in _leaves(spec):
        parts = {
            key: Section([f"{name}.{leaf}"], cut, rows) for key, (name, cut, rows) in projections.items()
        }
        if 0 not in _AXES[leaf]:
            yield Fusion(
                f"{layer}.{leaf}", 0, [Section([part.names[0] for part in parts.values()], whole(tp))]
            )
        elif spec.fuse_qkv:
            yield Fusion(f"{layer}.{leaf}_qkv", 0, list(parts.values()))
        else:
            yield from (Fusion(f"{layer}.{leaf}_{key}", 0, [part]) for key, part in parts.items())
        if 1 in _AXES[leaf]:
            name = f"{module}.{spec.output_projection_name}.{leaf}"
            yield Fusion(name, 1, [Section([name], query._replace(axis=1))])
