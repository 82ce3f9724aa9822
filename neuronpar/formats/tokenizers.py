"""What a tokenizer's files say of its ids."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from neuronpar import storage
from neuronpar.errors import if_usable
from neuronpar.formats import jsonfile

TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_WITH_IDS = (TOKENIZER_CONFIG, "added_tokens.json", "tokenizer.json")
_HEAD = 2 << 20  # bytes; parsing all of a large tokenizer would take longer than a small conversion
_ADDED = re.compile(r'"added_tokens"\s*:\s*')
# A file that cannot be understood is copied like any other, and says nothing here.
_NOT_UNDERSTOOD = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


def token_count(files: Mapping[str, str]) -> int:
    """One more than the largest id in these side files, given by name, or 0 if they show none.

    Of a large tokenizer.json only the added tokens are read. They are where a vocabulary grows.
    """
    ids = [-1]
    for name in files.keys() & _WITH_IDS:
        with if_usable(*_NOT_UNDERSTOOD):
            ids += (int(number) for _, number in _tokens(name, files[name]))
    return max(ids) + 1


def special_id(files: Mapping[str, str], role: str) -> int | None:
    """The id of the token that has a role such as `eos_token`, if the files show it."""
    with if_usable(*_NOT_UNDERSTOOD):
        stated = jsonfile.read(files[TOKENIZER_CONFIG])
        if _SPECIAL in files and "added_tokens_decoder" not in stated:  # only then does transformers read it
            stated |= jsonfile.read(files[_SPECIAL])
        text = stated[role]["content"] if isinstance(stated[role], dict) else stated[role]
        known = (pair for name in _WITH_IDS if name in files for pair in _tokens(name, files[name]))
        return next((int(number) for token, number in known if token == text), None) if text else None
    return None


def _tokens(name: str, path: str) -> Iterator[tuple[Any, Any]]:
    """Pairs of a token's text and its id."""
    store = storage.open_store(path)
    if name == "added_tokens.json":
        yield from jsonfile.read(path).items()
    elif name == TOKENIZER_CONFIG:
        added = jsonfile.read(path).get("added_tokens_decoder", {})
        yield from ((token.get("content"), number) for number, token in added.items())
    elif store.size <= _HEAD:
        whole = jsonfile.read(path)
        yield from ((token.get("content"), token["id"]) for token in whole.get("added_tokens", ()))
        vocab = whole["model"]["vocab"]
        yield from vocab.items() if isinstance(vocab, dict) else ((one[0], i) for i, one in enumerate(vocab))
    elif found := _ADDED.search(text := storage.read_range(store, 0, _HEAD).decode(errors="replace")):
        added = json.JSONDecoder().raw_decode(text, found.end())[0]
        yield from ((token.get("content"), token["id"]) for token in added)
