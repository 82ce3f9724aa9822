"""How a stored tensor is cut according to optimum-neuron's own metadata, with no model table."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from neuronpar.arithmetic import block, kv_slots
from neuronpar.errors import CheckpointError, plain
from neuronpar.layouts.neuron.metadata import GROUPED_SPEC, Stage
from neuronpar.plan import Piece, Shape, whole
from neuronpar.plan.compose import concat, put, stretch

# What follows the name of a layer that a spec covers.
_LEAF = re.compile(r"(?P<inner>(?:base_layer|lora_[AB])\.|)(?P<kind>weight|bias)(?:_(?P<parts>q|k|v|qkv))?")
# A logical tensor, its whole size on the axis that is cut, and a run of that axis.
_Stretch = tuple[str, int, range]
_Readings = tuple[int, list[list[_Stretch]]]  # the axis, and the runs of each reading


def readings(
    name: str, shape: Shape, stage: Stage, tp: int, rank: int, shapes: dict[str, Shape]
) -> list[Sequence[Piece]]:
    """The pieces of a stored tensor: one list, or for a fused layer's lora_A one for each of its parts.

    The logical tensors have Hugging Face's names, and their shapes are added to `shapes`.
    """
    try:
        axis, cuts = _cut(name, shape, stage, tp, rank)
    except (ArithmeticError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"the metadata for {plain(name)} is malformed: {error!r}") from error
    result: list[Sequence[Piece]] = []
    for runs in cuts:
        stored = [
            stretch(logical, shape, axis, run) if shape else whole(logical, ()) for logical, _, run in runs
        ]
        position = sum(len(run) for _, _, run in runs)
        for logical, size, _ in runs:
            entire = put(shape, axis, size) if shape else ()
            if shapes.setdefault(logical, entire) != entire:
                raise CheckpointError(f"the ranks' parts of {plain(name)} differ in shape")
        if shape and position != shape[axis]:
            raise CheckpointError(
                f"{plain(name)} has the shape {list(shape)}, but the metadata gives it {position} on axis {axis}"
            )
        result.append(concat(name, stored, axis).pieces if shape else stored[0].pieces)
    return result


def _cut(name: str, shape: Shape, stage: Stage, tp: int, rank: int) -> _Readings:
    for owner, kind, spec in _specs_over(name, stage):
        if cut := _cut_by_spec(name, shape, owner, kind == GROUPED_SPEC, spec, tp, rank):
            return cut
    if stage.heads and not stage.specs:
        raise CheckpointError(
            "adapters from optimum-neuron 0.1 and earlier are not supported with copied KV heads"
        )
    axis = stage.axes.get(name)
    if axis is None:
        return 0, [[_entire(name, shape)]]
    size, stride = shape[axis] * tp, stage.strides.get(name, 1)
    if not 0 < stride <= max(shape[axis], 1):
        raise ValueError(f"a partition_stride of {stride}")
    runs = [(name, size, block(size, stride * tp, turn * tp + rank)) for turn in range(stride)]
    return range(len(shape))[axis], [runs]


def _entire(name: str, shape: Shape) -> _Stretch:
    rows = shape[0] if shape else 0
    return name, rows, range(rows)


def _cut_by_spec(
    name: str, shape: Shape, owner: str, grouped: bool, spec: Mapping[str, Any], tp: int, rank: int
) -> _Readings | None:
    """None for a tensor that the spec leaves to be cut by its own attributes."""
    fused = f"{owner}.{spec['gqa_qkv_projection_name' if grouped else 'fused_linear_name']}."
    if grouped:
        parts = _grouped_runs(spec, tp, rank)
        output = f"{owner}.{spec['output_projection_name']}."
        if name in (f"{output}weight", f"{output}base_layer.weight", f"{output}lora_A.weight"):
            size, runs = parts[spec["query_projection_name"]]  # its input follows the query heads
            return 1, [[(name, size, run) for run in runs]]
    else:
        sizes = zip(spec["linear_names"], map(int, spec["original_dims"]), strict=True)
        parts = {str(part): (size, [block(size, tp, rank)]) for part, size in sizes}
    if not name.startswith(fused):
        return None
    leaf = _LEAF.fullmatch(name.removeprefix(fused))
    if leaf is None or spec.get("fuse_axis", 0) != 0:
        raise CheckpointError(
            f"{plain(name)} belongs to a fused layer, which can be separated only by rows, and only into "
            "weights, biases, lora_A and lora_B"
        )
    names = {part: f"{owner}.{part}.{leaf['inner']}{leaf['kind']}" for part in parts}
    if leaf["inner"] == "lora_A.":
        return 0, [[_entire(logical, shape)] for logical in names.values()]
    held = [part for i, part in enumerate(parts) if not leaf["parts"] or "qkv"[i] in leaf["parts"]]
    return 0, [[(names[part], parts[part][0], run) for part in held for run in parts[part][1]]]


def _specs_over(name: str, stage: Stage) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    while name := name.rpartition(".")[0]:
        yield from ((name, kind, spec) for kind, spec in stage.specs.get(name, ()))


def _grouped_runs(spec: Mapping[str, Any], tp: int, rank: int) -> dict[str, tuple[int, list[range]]]:
    """For Q, K and V: the number of rows, and this rank's runs of them."""
    heads, kv_heads, copies = (
        int(spec[key]) for key in ("num_attention_heads", "num_key_value_heads", "kv_size_multiplier")
    )
    size = int(spec["q_output_size_per_partition"]) * tp // heads
    if not 0 < kv_heads * copies <= heads <= 1 << 16:
        raise ValueError(f"{heads} heads and {copies} copies of {kv_heads} KV heads")
    every = kv_slots(heads, kv_heads, copies)
    slots = [every[i] for i in block(kv_heads * copies, tp, rank)]
    queries = [range(slot.query_heads.start * size, slot.query_heads.stop * size) for slot in slots]
    keys = [range(slot.kv_head * size, (slot.kv_head + 1) * size) for slot in slots]
    return {
        spec["query_projection_name"]: (heads * size, queries),
        spec["key_projection_name"]: (kv_heads * size, keys),
        spec["value_projection_name"]: (kv_heads * size, keys),
    }
