"""The files that travel with a model's weights so that it loads with no manual step."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from neuronpar import storage

# What transformers reads. One of these left from another model would change how a new one behaves.
LOADED = (
    "generation_config.json", "*tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*",
    "merges.txt", "tekken.json", "*.model", "*.spm", "*.tiktoken", "*processor_config.json",
    "chat_template.*", "*.jinja", "additional_chat_templates",
)  # fmt: skip
PATTERNS = (*LOADED, "*.py", "README.md", "LICENSE*", "NOTICE*", "USE_POLICY*")
STEP = re.compile(r"(?:checkpoint|step)[-_](\d+)")  # a checkpoint's name in a run folder


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def run_of(folder: str) -> str | None:
    """The run folder, if this is one of its checkpoints."""
    return storage.parent(folder) if STEP.fullmatch(storage.basename(folder)) else None


def find(folders: Sequence[str]) -> dict[str, str]:
    """Each side file's path by its relative name. The first folder that has a name supplies it."""
    found = _matching(folders, PATTERNS)
    if not any("tokenizer" in name for name in found):  # many scripts save it once, beside the checkpoints
        return _matching(filter(None, map(run_of, folders)), LOADED) | found
    return found


def _matching(folders: Iterable[str], patterns: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in folders:
        for name in sorted(storage.listdir(folder)):
            if name.startswith(".") or not matches(name, patterns):
                continue
            path = storage.join(folder, name)
            if not storage.is_dir(path):
                found.setdefault(name, path)
            elif name in LOADED:
                for inner in sorted(storage.walk(path)):
                    found.setdefault(f"{name}/{inner}", storage.join(path, inner))
    return found
