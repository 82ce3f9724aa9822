"""Gets a folder of Neuron or Megatron shards past `from_pretrained`, which looks for Hugging Face's files.

It is shown a temporary folder with the config and a token weight file, and the loader looks up the shards.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from neuronpar.checkpoint.find import find
from neuronpar.checkpoint.open import open_model
from neuronpar.checkpoint.replicas import settled
from neuronpar.errors import CheckpointError
from neuronpar.layouts import HuggingFace
from neuronpar.layouts.contents import Contents
from neuronpar.models.config import CONFIG, load_config
from neuronpar.plan import Limits

_FILE_CHOICES = ("subfolder", "variant", "use_safetensors")


class OpenShards(NamedTuple):
    path: str  # as the caller gave it
    weights: Contents


OPEN: dict[str, OpenShards] = {}  # by the folder that stands for them


@contextmanager
def presented(path: Any, options: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The path and keywords to give upstream. They are the caller's own unless the path holds shards."""
    subfolder = options.get("subfolder") or ""
    folder = os.path.join(str(path), subfolder)
    if not _has_only_shards(folder):
        yield path, options
        return
    from safetensors.torch import save_file

    options = {key: value for key, value in options.items() if key not in _FILE_CHOICES}
    if isinstance(config := options.get("config"), (str, os.PathLike)) and os.path.isdir(config):
        options["config"] = os.path.join(config, subfolder)
    # The model is built from the config as it is, so a padded vocabulary keeps its rows.
    config, own = options.get("config"), os.path.join(folder, CONFIG)
    if config is None and os.path.exists(own):
        config = load_config(own).values | {key: options[key] for key in ("vocab_size",) if key in options}
    elif isinstance(config, (str, os.PathLike)):
        config = load_config(config).values
    weights = settled(open_model(folder, fallback_config=config), Limits())
    with TemporaryDirectory(prefix="neuronpar-") as stand_in:
        Path(stand_in, CONFIG).write_text(json.dumps(dict(weights.config), default=str))
        # `dtype="auto"` takes this tensor's type if the config states none.
        token = torch.zeros(1, dtype=getattr(torch, weights.dtypes[weights.model.embedding.name].name))
        save_file({"token": token}, os.path.join(stand_in, "model.safetensors"), {"format": "pt"})
        OPEN[stand_in] = OpenShards(str(path), weights)
        try:
            yield stand_in, options
        finally:
            del OPEN[stand_in]


def restore_name(model: Any, path: str) -> None:
    """PEFT records it as an adapter's base model."""
    model.config.name_or_path = path
    for module in model.modules():
        if "name_or_path" in vars(module):
            module.name_or_path = path


def _has_only_shards(folder: str) -> bool:
    if not os.path.isdir(folder) or any(not place.bare for place in HuggingFace.locate(folder)):
        return False
    try:
        return not find(folder, sharded=True).place.adapter
    except CheckpointError:
        return False
