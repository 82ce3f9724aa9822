"""The files that travel with a model's weights so that it loads with no manual step."""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeVar

from neuronpar import storage
from neuronpar.errors import if_usable, listing

T = TypeVar("T")

_VOCABULARIES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model",
    "sentencepiece.bpe.model", "sentencepiece.model", "spm.model", "tiktoken.model", "qwen.tiktoken", "source.spm",
)  # fmt: skip
_TOKENIZER = (
    *_VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt",
    "target.spm", "bpe.codes", "normalizer.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
_TEMPLATES = "additional_chat_templates"
_SETTINGS = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# Tokenizers of models' own making have other names. Users' files may too, so these are copied but never removed.
_OTHER_TOKENIZERS = ("*tokenizer*", "vocab.*", "*.model", "*.spm", "*.tiktoken", "chat_template.*", "*.jinja")
HEADS = ("value_head.safetensors", "value_head.bin", "sparse_linear.pt", "colbert_linear.pt", "spk_dict.pt")
PATTERNS = (
    *_TOKENIZER, *_OTHER_TOKENIZERS, *_SETTINGS, *HEADS, "*processor_config.json", "modules.json",
    "config_sentence_transformers.json", "sentence_*_config.json", "quantize_config.json", "quant_config.json",
    "hf_quant_config.json", "*.py", "README.md", "LICENSE*", "NOTICE*", "USE_POLICY*",
)  # fmt: skip
_FOLDERS = (_TEMPLATES, "custom_generate", "*_tokenizer", "[0-9]_[A-Z]*", "[0-9][0-9]_[A-Z]*")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(
        name.startswith(start) and name.endswith(end) and fnmatchcase(name, pattern)
        for start, end, pattern in _with_ends(*patterns)
    )


@lru_cache(maxsize=64)
def _with_ends(*patterns: str) -> list[tuple[str, str, str]]:
    """The plain start and end of each rule out most names, so that few patterns are ever compiled."""
    return [
        (plain[0], plain[-1], pattern) for pattern in patterns for plain in [re.split(r"[][*?]", pattern)]
    ]


def is_tokenizer(name: str) -> bool:
    if "/" in name:
        return name.startswith(_TEMPLATES + "/")
    return name in _TOKENIZER or (matches(name, _OTHER_TOKENIZERS) and not name.endswith(".py"))


def is_loaded(name: str) -> bool:
    """Whether transformers reads a file of that name."""
    return is_tokenizer(name) or name in _SETTINGS


def has_vocabulary(names: Iterable[str]) -> bool:
    """Whether these files make a tokenizer. One for bytes or characters has only its config."""
    return any(name in (*_VOCABULARIES, "tokenizer_config.json") for name in names)


def loaded_in(folder: str) -> list[str]:
    """The files there that transformers reads by their exact names, and that would mix with another model's."""
    templates = storage.listdir(storage.join(folder, _TEMPLATES))
    exact = [name for name in storage.listdir(folder) if name in (*_TOKENIZER, *_SETTINGS)]
    return exact + [f"{_TEMPLATES}/{name}" for name in templates if name.endswith(".jinja")]


def combined(groups: Sequence[Mapping[str, T]]) -> dict[str, T]:
    """The first group that has a name supplies it, but all of the tokenizer comes from one.

    That is the first with a whole tokenizer. A config alone is all that some have, and part of what others do.
    """

    def wholeness(group: Mapping[str, T]) -> tuple[bool, bool, bool]:
        return any(n in _VOCABULARIES for n in group), has_vocabulary(group), any(map(is_tokenizer, group))

    chosen = max(groups, key=wholeness, default={})
    found: dict[str, T] = {}
    for group in groups:
        for name, value in group.items():
            if group is chosen or not is_tokenizer(name):
                found.setdefault(name, value)
    return found


def passed_over(groups: Sequence[Mapping[str, object]], found: Mapping[str, object]) -> list[str]:
    """A warning if the first tokenizer files among a checkpoint's own `groups` are not the ones `found`."""
    first = next((own for group in groups if (own := [v for n, v in group.items() if is_tokenizer(n)])), [])
    lost = [path for path in first if path not in found.values()]
    source = next((path for name, path in found.items() if has_vocabulary([name])), "")
    return (
        [f"{listing(lost)} is not a whole tokenizer, so all of it is taken from beside {source}"]
        if lost
        else []
    )


def in_folder(folder: str) -> dict[str, str]:
    found, names = {}, storage.listdir(folder)
    folders = (*_FOLDERS, *(_modules(folder) if "modules.json" in names else ()))
    for name in names:
        path = storage.join(folder, name)
        if name.startswith(".") or not matches(name, (*PATTERNS, *folders)):
            continue
        if not storage.is_dir(path):
            found[name] = path
        elif matches(name, folders):
            inner = (one for one in storage.walk(path) if "__pycache__" not in one)
            found.update((f"{name}/{one}", storage.join(path, one)) for one in inner)
    return found


def _modules(folder: str) -> list[str]:
    """Patterns for the folders that sentence-transformers' list of modules names."""
    with if_usable(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        modules = json.loads(storage.read_bytes(storage.join(folder, "modules.json"), 1 << 20))
        return [glob.escape(module["path"].partition("/")[0]) for module in modules]
    return []
