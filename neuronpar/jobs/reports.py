"""What the jobs return. Each is plain data, which `to_dict` gives in the form that `--json` prints."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from neuronpar.errors import CheckpointWarning, printable
from neuronpar.layouts import Layout


@dataclass(frozen=True, kw_only=True)
class Report:
    left_out: dict[str, str] = field(default_factory=dict)  # what was not read: name and reason
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {item.name: _plain(getattr(self, item.name)) for item in fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, Layout):
        return {"name": value.name, **value.options()}
    if isinstance(value, Report):
        return value.to_dict()
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def warn(messages: Iterable[str]) -> None:
    """Raises a report's warnings as Python warnings, on behalf of the job's caller."""
    for message in messages:
        warnings.warn(printable(message), CheckpointWarning, stacklevel=3)
