"""optimum-neuron's two consolidation functions."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from neuronpar.jobs.consolidate import consolidate
from neuronpar.jobs.open_checkpoint import open_checkpoint
from neuronpar.layouts import HuggingFace


def consolidate_model_parallel_checkpoints(
    checkpoint_dir: Path, adapter_name: str | None = None
) -> dict[str, Any]:
    """Reads the full model in a `shards` or `adapter_shards` folder, as torch tensors by Hugging Face name.

    `checkpoint_dir` is that folder. An `adapter_shards` folder holds one adapter, so `adapter_name` is not
    needed to find it.

    >>> import torch
    >>> report = npar.convert("examples/tiny-llama", "run", to=npar.Neuron(tp=2))
    >>> npar.consolidate_model_parallel_checkpoints("run/shards")["lm_head.weight"].shape
    torch.Size([96, 32])
    """
    return {name: tensor[...] for name, tensor in open_checkpoint(checkpoint_dir, framework="torch").items()}


def consolidate_model_parallel_checkpoints_to_unified_checkpoint(
    checkpoint_dir: str | Path,
    output_dir: str | Path,
    save_format: Literal["pytorch", "safetensors"] = "safetensors",
) -> None:
    """Writes the full model of the shards in `checkpoint_dir` into `output_dir`. It needs no torch.

    It replaces weights that are there, and nothing else. `save_format` is "safetensors" or "pytorch".

    >>> report = npar.convert("examples/tiny-llama", "run", to=npar.Neuron(tp=2))
    >>> npar.consolidate_model_parallel_checkpoints_to_unified_checkpoint("run", "model")
    >>> npar.verify("examples/tiny-llama", "model").equal
    True
    """
    consolidate(checkpoint_dir, output_dir, to=HuggingFace(save_format), beside=True, overwrite=True)
