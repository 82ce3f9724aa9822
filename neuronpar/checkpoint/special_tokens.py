"""The ids of special tokens in configs that came from another folder than the tokenizer.

Training often changes the end or padding token, and saves only the tokenizer. Files that were saved together are
left as they are.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.errors import if_usable
from neuronpar.formats import jsonfile
from neuronpar.formats.tokenizers import TOKENIZER_CONFIG, special_id
from neuronpar.layouts.contents import Contents
from neuronpar.models.config import CONFIG, text_part

_GENERATION = "generation_config.json"


def aligned(contents: Contents) -> Contents:
    files = {name: path for name, path in contents.side_files.items() if isinstance(path, str)}
    if TOKENIZER_CONFIG not in files or contents.model.is_adapter:
        return contents
    home = storage.parent(files[TOKENIZER_CONFIG])
    foreign_config = not storage.exists(storage.join(home, CONFIG))
    if "ForSequenceClassification" in str(contents.model.config.get("architectures")):
        return _scoring_last_token(contents, special_id(files, "pad_token")) if foreign_config else contents
    if _GENERATION in files and storage.parent(files[_GENERATION]) != home:
        with if_usable():
            return _stopping(contents, special_id(files, "eos_token"), jsonfile.read(files[_GENERATION]))
    elif _GENERATION not in contents.side_files and foreign_config and contents.model.has_table:
        return _stopping(contents, special_id(files, "eos_token"), None)
    return contents


def _stopping(contents: Contents, end: int | None, generation: Mapping[str, Any] | None) -> Contents:
    """`generate` heeds the generation config if there is one, and else the model's."""
    configured = _stated(contents, "eos_token_id")
    stated = (generation or {}).get("eos_token_id", configured)
    old = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if end is None or end in old:
        return contents
    if generation is None:
        contents = _with(contents, "eos_token_id", [end, *old])
    else:
        updated = jsonfile.dumps({**generation, "eos_token_id": [end, *old]})
        contents = replace(contents, side_files={**contents.side_files, _GENERATION: updated})
        if contents.model.has_table and not (isinstance(configured, list) and end in configured):
            contents = _with(contents, "eos_token_id", end)
    note = f"the tokenizer ends a text with the token {end}, so that is added to eos_token_id, for generation to stop"
    return contents.said(notes=[note])


def _scoring_last_token(contents: Contents, pad: int | None) -> Contents:
    """A decoder's classifier scores the last token that is not the config's padding."""
    if pad is None or pad == _stated(contents, "pad_token_id"):
        return contents
    if not contents.model.has_table and _stated(contents, "pad_token_id") is not None:
        return contents  # it may be an encoder, whose positions count from that id
    if contents.model.has_table and pad >= contents.model.vocab:
        return contents
    note = f"the tokenizer pads with the token {pad}, so pad_token_id is set to that, for batches to be scored right"
    return _with(contents, "pad_token_id", pad).said(notes=[note])


def _stated(contents: Contents, key: str) -> Any:
    config = contents.model.config
    return text_part(config).get(key) if config.get(key) is None else config[key]


def _with(contents: Contents, key: str, value: object) -> Contents:
    """A tower's own ids stay."""
    config = {**contents.model.config, key: value}
    if (text := text_part(config)) is not config:
        config["text_config"] = {**text, key: value}
    return replace(contents, model=contents.model.having(config=config))
