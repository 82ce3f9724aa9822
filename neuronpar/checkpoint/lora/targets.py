"""What an adapter does to each tensor that it changes, checked against the shapes on both sides."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from neuronpar.checkpoint.lora.names import Parts, lacking_factors
from neuronpar.checkpoint.lora.settings import is_named, names_in, scaling, token_indices
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.models import Model
from neuronpar.plan import Shape, Tensor


class Change(NamedTuple):
    """What an adapter does to one Hugging Face tensor, by the names of the adapter's own."""

    tensor: Tensor
    parts: Parts
    scale: float
    experts: int  # on the tensor's first axis, each with factors of its own; or 0
    by_input: bool  # whether the stored rows are inputs, as an embedding's are
    tokens: Sequence[int]  # the rows that "trainable_tokens_delta" replaces

    @property
    def factors(self) -> tuple[str, str] | None:
        """A and B."""
        names = [self.parts[part] for part in sorted(self.parts) if part.endswith(("_A", "_B"))]
        return (names[0], names[1]) if names else None


def changes_for(
    base: Model, adapter: Model, targets: Mapping[str, Parts], found: Mapping[str, Tensor]
) -> list[Change]:
    if lacking := lacking_factors(adapter):
        raise CheckpointError(f"the adapter has only one of two factors, and lacks {listing(lacking, 4)}")
    scale, made = scaling(adapter.config), []
    parameters = names_in(adapter.config, "target_parameters")
    stacks = [n for n, tensor in found.items() if len(tensor.shape) == 3 and not n.endswith(".weight")]
    flipped = _experts_by_input(base, adapter, [(found[name].shape, targets[name]) for name in stacks])
    for name, tensor in found.items():
        parts, module = targets[name], name.rpartition(".")[0]
        shapes = {part: adapter.shapes[stored] for part, stored in parts.items()}
        experts = tensor.shape[0] if name in stacks and "lora_A" in parts else 0
        by_input = flipped if experts else _by_input(tensor, shapes, base, adapter)
        tokens = token_indices(adapter.config, module) if "trainable_tokens_delta" in parts else []
        expected = fitting_factors(
            tensor.shape[bool(experts) :], shapes, by_input, bool(adapter.config.get("use_dora"))
        )
        if "saved" in parts:
            expected["saved"] = tensor.shape
        if tokens and min(tokens) >= 0 and max(tokens) < tensor.shape[0]:
            expected["trainable_tokens_delta"] = (len(tokens), *tensor.shape[1:])
        down = targets.get(f"{module}.weight", {}).get("lora_A") if "lora_bias" in parts else None
        if down:
            expected["lora_bias"] = tensor.shape
        rank = (
            *(adapter.shapes[down] if down else shapes.get("lora_A") or shapes.get("lora_embedding_A", ())),
            1,
        )[0]
        if shapes != expected or not all(map(prod, shapes.values())) or rank % (experts or 1):
            raise CheckpointError(
                f"the adapter does not fit {plain(tensor.name)}, of shape {list(tensor.shape)}: it has {shapes} for "
                f"it, where {expected} could be merged. Is it the adapter of another model, or were tokens added?"
            )
        factor = scale(name if is_named(name, parameters) else module, rank // (experts or 1))
        made.append(Change(tensor, parts, factor, experts, by_input, tokens))
    return made


def _by_input(tensor: Tensor, shapes: Mapping[str, Shape], base: Model, adapter: Model) -> bool:
    piece = tensor.pieces[0]
    if "lora_embedding_A" in shapes or len(tensor.shape) != 2:
        return "lora_embedding_A" in shapes
    if piece.name in base.params:
        return bool(piece.axes[0])
    # GPT-2's kind of layer stores [in, out]. Only the adapter's config says so of a square one.
    if tensor.shape[0] == tensor.shape[1]:
        return bool(adapter.config.get("fan_in_fan_out"))
    return shapes.get("lora_B", ())[:1] == tensor.shape[1:]


def _experts_by_input(base: Model, adapter: Model, stacks: Sequence[tuple[Shape, Parts]]) -> bool:
    """Before 0.19, PEFT took every stack for [experts, in, out]. Since then it does so only for gpt-oss."""
    for (_, rows, columns), parts in stacks:
        if rows != columns and "lora_B" in parts:
            return adapter.shapes[parts["lora_B"]][:1] == (columns,)
    version = [int(number) for number in re.findall(r"\d{1,4}", str(adapter.config.get("peft_version")))]
    return version < [0, 19] or base.model_type == "gpt_oss"


def fitting_factors(
    shape: Shape, shapes: Mapping[str, Shape], by_input: bool, dora: bool
) -> dict[str, Shape]:
    """The factors that would fit a matrix or a convolution's kernel, if the adapter has any for it."""
    embedding = "lora_embedding_A" in shapes
    if len(shape) < 2 or not any(part.startswith("lora_") for part in shapes):
        return {}
    down, up = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A", "lora_B")
    outputs, inputs, *kernel = shape[::-1] if by_input else shape
    rank, ones = (*shapes.get(down, ()), 0)[0], (1,) * len(kernel)
    expected = {down: (rank, inputs, *kernel), up: (outputs, rank, *ones)}
    if dora and not embedding:
        expected["lora_magnitude_vector"] = (1, outputs, *ones) if kernel else (outputs,)
    return expected
