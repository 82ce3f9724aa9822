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
    """Writes a small model with random weights into `folder`, and returns that as a path.

    Arguments:
        model_type: An architecture's name, or a whole config.
        layout: The layout to write. By default it is Hugging Face's.
        seed: Decides the weights. One seed gives the same weights in every layout.
        dtype: The weights' type.
        config: Other keywords change entries of the config.

    >>> folder = npar.testing.tiny_checkpoint("tiny", "qwen3", num_hidden_layers=3)
    >>> npar.inspect(folder).dimensions["layers"]
    3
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
    """Fails, naming the tensors that differ, unless the checkpoints `a` and `b` hold the same bits.

    They may be in any layouts. `config` is for one that has none of its own.

    >>> shards = npar.testing.tiny_checkpoint("shards", layout=npar.Neuron(tp=2))
    >>> npar.testing.assert_same_weights(shards, npar.testing.tiny_checkpoint("whole"))
    """
    __tracebackhide__ = True
    report = verify(a, b, config=config)
    if not report:
        raise AssertionError(f"{a} and {b} hold different weights:\n{report}")
