"""Checkpoints to test with, and their comparison."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from neuronpar.jobs.verify import verify
from neuronpar.layouts import LAYOUTS, Layout, as_layout
from neuronpar.testing.generate import generate


def tiny_checkpoint(
    folder: str | os.PathLike[str],
    model_type: Any = "llama",
    *,
    layout: Layout | str | None = None,
    seed: int = 0,
    dtype: str = "bf16",
    **config: Any,
) -> Path:
    """Writes a small model with random weights and returns its folder.

    `model_type` is an architecture's name or a whole config, and `config` changes entries of it. The
    checkpoint is a Hugging Face one unless a `layout` is given. A seed gives the same weights in any layout.
    """
    if misplaced := [
        option.name for kind in LAYOUTS.values() for option in fields(kind) if option.name in config
    ]:
        raise TypeError(
            f"{misplaced[0]} is no entry of a config; it goes into the layout, as in layout=Neuron(tp=2)"
        )
    return Path(
        generate(folder, model_type, seed=seed, dtype=dtype, layout=as_layout(layout or "hf"), **config)
    )


def assert_same_weights(a: Any, b: Any, config: Any = None) -> None:
    """Fails, naming the tensors that differ, unless two checkpoints in any layouts hold the same bits."""
    __tracebackhide__ = True
    report = verify(a, b, config=config)
    if not report:
        raise AssertionError(f"{a} and {b} hold different weights:\n{report}")
