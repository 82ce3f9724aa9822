"""The Hugging Face model without storage, whose tensors serve as handles."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch


def empty_model(folder: str | os.PathLike[str], auto_model: str, trust_remote_code: bool) -> Any:
    """Builds the transformers class `auto_model` from the folder's config, with the folder's code if trusted."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    keyword = "dtype" if hasattr(config, "dtype") else "torch_dtype"  # renamed in transformers 4.56
    options = {keyword: getattr(config, keyword)}
    kind = getattr(transformers, auto_model)
    with torch.device("meta"):
        if hasattr(kind, "from_config"):
            return kind.from_config(config, trust_remote_code=trust_remote_code, **options)
        return kind._from_config(config, **options)


def is_mixtral(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) == "mixtral"


def expert_names(model: Any) -> tuple[str, str, str]:
    """What checkpoints call one expert's gate, up and down projections."""
    return ("w1", "w3", "w2") if is_mixtral(model) else ("gate_proj", "up_proj", "down_proj")


def are_stacked_experts(gate_up: Sequence[int], down: Sequence[int]) -> bool:
    """Whether these shapes are [E, 2F, H] and [E, H, F]. Transposed experts never pass, even at 2F = H."""
    return len(down) == 3 and tuple(gate_up) == (down[0], 2 * down[2], down[1])


def unfuse_experts(model: Any) -> None:
    """Gives a transformers 5 model one module per expert, under the names that checkpoints use."""
    for parent in list(model.modules()):
        experts = getattr(parent, "experts", None)
        fused = dict(experts.named_parameters(recurse=False)) if isinstance(experts, torch.nn.Module) else {}
        if fused.keys() != {"gate_up_proj", "down_proj"}:
            continue
        down = fused["down_proj"]
        if are_stacked_experts(fused["gate_up_proj"].shape, down.shape):
            parent.experts = torch.nn.ModuleList(_expert(down, expert_names(model)) for _ in range(len(down)))
    if is_mixtral(model):
        for layer in model.model.layers:
            if hasattr(layer, "mlp"):
                layer.block_sparse_moe = layer.mlp
                del layer.mlp


def _expert(down: torch.Tensor, names: Sequence[str]) -> torch.nn.Module:
    _, hidden, width = down.shape
    expert = torch.nn.Module()
    for name, shape in zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
        projection = torch.nn.Module()  # a Linear would spend far longer on values that do not exist
        projection.weight = torch.nn.Parameter(torch.empty(shape, dtype=down.dtype, device="meta"))
        projection.bias = None
        expert.add_module(name, projection)
    return expert
