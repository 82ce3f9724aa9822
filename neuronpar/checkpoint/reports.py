"""What the jobs return. Each is plain data, which `to_dict` gives in the form that `--json` prints."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from neuronpar.errors import plain
from neuronpar.layouts import Layout
from neuronpar.plan import Shape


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


class Mismatch(NamedTuple):
    name: str
    kind: str  # "missing", "shape", "dtype", "values", or "replicas" for copies within one checkpoint
    detail: str
    index: Shape | None = None  # type: ignore[assignment]  # the first element that differs
    count: int | None = None  # type: ignore[assignment]

    def __str__(self) -> str:
        return plain(f"{self.name}: {self.detail}")


@dataclass(frozen=True, kw_only=True)
class Verification(Report):
    """True when every tensor of both checkpoints is equal, byte for byte."""

    a: str
    b: str
    equal: bool
    tensor_count: int
    bytes: int
    seconds: float
    differences: list[Mismatch]

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        if self.equal:
            return f"equal: all {self.tensor_count} tensors"
        lines = [str(difference) for difference in self.differences[:10]]
        if len(self.differences) > 10:
            lines.append(f"and {len(self.differences) - 10} more")
        differing = len({difference.name for difference in self.differences})
        return "\n  ".join([f"different: {differing} of {self.tensor_count} tensors", *lines])
