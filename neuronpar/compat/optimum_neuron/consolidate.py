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
    """The full model in a `shards` or `adapter_shards` folder, as torch tensors by Hugging Face name.

    An `adapter_shards` folder holds one adapter, so `adapter_name` is not needed to find it.
    """
    return {name: tensor[...] for name, tensor in open_checkpoint(checkpoint_dir, framework="torch").items()}


def consolidate_model_parallel_checkpoints_to_unified_checkpoint(
    checkpoint_dir: str | Path,
    output_dir: str | Path,
    save_format: Literal["pytorch", "safetensors"] = "safetensors",
) -> None:
    """Writes the full model into `output_dir`, replacing weights that are there and nothing else."""
    consolidate(checkpoint_dir, output_dir, to=HuggingFace(save_format), beside=True, overwrite=True)
