"""JSON as people save it: configs, indexes and metadata."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError, if_usable
from neuronpar.formats import impostors, limits
from neuronpar.formats.limits import Malformed

_CONTAINERS = 4 * limits.TENSORS  # a safetensors header has three for each tensor
_VALUES = (8 + limits.RANK) * limits.TENSORS
_END = 64  # bytes, which leave room for blank lines after the last brace
_TOO_DEEP = f"it nests deeper than the limit of {limits.NESTING} levels"


def read(path: str) -> dict[str, Any]:
    """Reads a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return loads(storage.read_bytes(path, limits.JSON_BYTES), path)


def loads(data: bytes, name: str) -> dict[str, Any]:
    try:
        value = parse(data, json.detect_encoding(data))
        _check_nesting(value)
    except (Malformed, MemoryError) as error:
        impostors.refuse(name, data)
        raise CheckpointError(f"{name} is not usable JSON: {limits.reason(error)}") from None
    return value


def is_broken(path: str, parsed: int) -> bool:
    """Whether a file is not a whole JSON object. One of more than `parsed` bytes is judged by its end alone."""
    store = storage.open_store(path)
    if store.size > parsed:
        return not storage.read_range(store, store.size - _END, _END).rstrip(b" \t\r\n\0").endswith(b"}")
    with if_usable():
        read(path)
        return False
    return True


def dumps(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def parse(
    data: bytes, encoding: str, pairs: Callable[[list[tuple[str, Any]]], object] | None = None
) -> dict[str, Any]:
    """Parses an object or raises `Malformed`."""
    # Parsed values take up to 30 times the room of their text, so they are counted first.
    if len(data) > _CONTAINERS and (
        data.count(b"[") + data.count(b"{") > _CONTAINERS or data.count(b",") > _VALUES
    ):
        raise Malformed(f"it is past the limit of {_CONTAINERS} lists and objects, or of {_VALUES} values")
    try:
        value = json.loads(data.decode(encoding), object_pairs_hook=pairs)
    except json.JSONDecodeError as error:
        raise Malformed(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise Malformed(f"byte {error.start} is not valid {error.encoding}") from None
    except ValueError:
        raise Malformed("a number has too many digits") from None
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None
    if not isinstance(value, dict):
        raise Malformed(f"it holds a {type(value).__name__} where an object is expected")
    return value


def _check_nesting(root: dict[str, Any]) -> None:
    level: list[Any] = [root]
    for _ in range(limits.NESTING):
        level = [
            child
            for value in level
            for child in (value.values() if type(value) is dict else value)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise Malformed(_TOO_DEEP)
