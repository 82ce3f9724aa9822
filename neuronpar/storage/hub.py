"""Turning a Hub id into a local folder."""

from __future__ import annotations

import os
import re

from neuronpar import storage
from neuronpar.errors import CheckpointError
from neuronpar.storage import side_files

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = (("*.safetensors", "*.safetensors.index.json"), ("pytorch_model*.bin*", "adapter_model.bin"))
_SECOND_COPIES = ["consolidated*", "original/*", "metal/*", "checkpoint-*/*"]


def resolve(source: str | os.PathLike[str], weights: bool = True) -> str:
    """A path or URL that exists is returned as it is; `owner/name` or `owner/name@revision` is downloaded."""
    path = os.fspath(source)
    if storage.exists(path):
        return path if storage.is_remote(path) else os.path.abspath(path)
    match = _HUB_ID.fullmatch(path)
    if match is None or os.path.exists(match["owner"]):
        raise CheckpointError(f"{path}: no such file or folder")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise CheckpointError(
            f"{path}: no such file or folder. If it is a Hub id, install huggingface_hub to download it"
        ) from None
    patterns = [*_CONFIGS, *side_files.PATTERNS, "additional_chat_templates/*"]
    try:
        # The older format is fetched only for a model that has no other.
        for wanted in _WEIGHTS if weights else ((),):
            folder: str = snapshot_download(
                match["repo"],
                revision=match["revision"],
                allow_patterns=[*patterns, *wanted],
                ignore_patterns=_SECOND_COPIES,
            )
            if any(side_files.matches(name, wanted) for name in os.listdir(folder)):
                break
    except Exception as error:  # the client's errors share no base across its versions
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CheckpointError(
            f"{path}: no such file or folder. It was also tried as a Hub id, which failed with: {reason}"
        ) from error
    return folder
