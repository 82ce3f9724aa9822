"""What ranks say to each other, as JSON. Decoding imports nothing and calls nothing that a message names.

A list, string, number, bool or None stands for itself. Anything else is an object with one key, which names its
type: a built-in container, or one of this package's named tuples and dataclasses.
"""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from neuronpar.errors import SyncError, plain

_SCALARS = frozenset((str, int, float, bool, type(None)))
_BUILT_IN: dict[str, Callable[[Any], object]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "range": lambda bounds: range(*bounds),
    "bytes": bytes.fromhex,
}


def encode(value: object) -> bytes:
    return json.dumps(_lowered(value), separators=(",", ":"), check_circular=False).encode()


def decode(data: bytes | bytearray) -> Any:
    try:
        return json.loads(data, object_hook=_built)
    except (ValueError, TypeError, RecursionError) as error:
        raise SyncError(
            f"another rank's message cannot be read ({error}); all ranks need the same release of neuronpar"
        ) from None


def _each(items: Any) -> list[Any]:
    return [item if type(item) in _SCALARS else _lowered(item) for item in items]


def _lowered(value: Any) -> Any:
    kind: Any = type(value)
    if kind in (tuple, set, frozenset):
        return {kind.__name__: _each(value)}
    if _is_record(kind):
        items = value if isinstance(value, tuple) else (getattr(value, one.name) for one in fields(value))
        return {f"{kind.__module__}.{kind.__name__}": _each(items)}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if kind is list:
        return _each(value)
    if isinstance(value, Mapping):
        return {"dict": list(map(_each, value.items()))}
    if isinstance(value, tuple):  # such as torch.Size
        return {"tuple": _each(value)}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is bytes:
        return {"bytes": value.hex()}
    if hasattr(kind, "__index__"):
        return operator.index(value)
    raise TypeError(f"a {kind.__name__} cannot be sent to another rank")


@cache
def _is_record(kind: Any) -> bool:
    ours = kind.__module__.startswith("neuronpar.")
    return bool(ours and (is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))))


def _built(tagged: dict[str, Any]) -> object:
    ((tag, items),) = tagged.items()
    if tag in _BUILT_IN:
        return _BUILT_IN[tag](items)
    module, _, name = tag.rpartition(".")
    kind: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(kind, type) and _is_record(kind)):
        raise ValueError(f"it has a {plain(tag)}")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    record: Any = object.__new__(kind)
    vars(record).update(zip((one.name for one in fields(record)), items, strict=True))
    return record
