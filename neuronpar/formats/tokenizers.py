"""How many rows a tokenizer's ids need."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from neuronpar import storage
from neuronpar.errors import if_usable
from neuronpar.formats import jsonfile

_HEAD = 2 << 20  # bytes; parsing all of a large tokenizer would take longer than a small conversion
_ADDED = re.compile(r'"added_tokens"\s*:\s*')


def token_count(files: Mapping[str, str]) -> int:
    """One more than the largest id in these side files, given by name, or 0 if they show none.

    Of a large tokenizer.json only the added tokens are read. They are where a vocabulary grows.
    """
    ids = [-1]
    for name in files.keys() & {"tokenizer.json", "tokenizer_config.json", "added_tokens.json"}:
        # A file that cannot be understood is copied like any other, and says nothing here.
        with if_usable(AttributeError, LookupError, RecursionError, TypeError, ValueError):
            ids += map(int, _ids(name, files[name]))
    return max(ids) + 1


def _ids(name: str, path: str) -> Iterator[Any]:
    store = storage.open_store(path)
    if name == "added_tokens.json":
        yield from jsonfile.read(path).values()
    elif name == "tokenizer_config.json":
        yield from jsonfile.read(path).get("added_tokens_decoder", ())
    elif store.size <= _HEAD:
        whole = jsonfile.read(path)
        yield from (token["id"] for token in whole.get("added_tokens", ()))
        vocab = whole["model"]["vocab"]
        yield from vocab.values() if isinstance(vocab, dict) else [len(vocab) - 1]
    elif found := _ADDED.search(text := storage.read_range(store, 0, _HEAD).decode(errors="replace")):
        yield from (token["id"] for token in json.JSONDecoder().raw_decode(text, found.end())[0])
