"""What the jobs return. Each is plain data, which `to_dict` gives in the form that `--json` prints."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from math import isfinite
from typing import Any, NamedTuple

from neuronpar.errors import counted, plain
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
    if isinstance(value, float) and not isfinite(value):  # which JSON has no number for
        return str(value)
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


class Distance(NamedTuple):
    """The largest `abs(a - b)` and `abs(a - b) / abs(b)` over a tensor. Both are infinite for a lone NaN."""

    absolute: float
    relative: float

    def __str__(self) -> str:
        return f"by up to {self.absolute:.3g}, or {self.relative:.3g} relative"


class Health(NamedTuple):
    """A tensor's values. The range and the Euclidean norm are those of the finite ones, if it has any."""

    least: float | None
    most: float | None
    norm: float
    nans: int
    infinities: int
    first: Shape | None  # the index of the first that is not finite

    @property
    def all_zeros(self) -> bool:
        return self.least == self.most == 0 and self.first is None


@dataclass(frozen=True, kw_only=True)
class Verification(Report):
    """The outcome of a comparison, which is true if nothing differs.

    `differences` has the worst first. `distances` has every tensor whose values differ, even within a tolerance.
    """

    a: str
    b: str
    equal: bool
    tensor_count: int
    bytes: int
    seconds: float
    differences: list[Mismatch]
    distances: dict[str, Distance] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        tensors = counted(self.tensor_count, "tensor")
        if self.equal and self.distances:
            name, largest = next(iter(self.distances.items()))
            return f"close: all {tensors}. {len(self.distances):,} differ; most {plain(name)}, {largest}"
        if self.equal:
            return f"equal: all {tensors}"
        lines = [str(difference) for difference in self.differences[:10]]
        if len(self.differences) > 10:
            lines.append(f"and {len(self.differences) - 10} more")
        differing = len({difference.name for difference in self.differences})
        return "\n  ".join([f"different: {differing} of {tensors}", *lines])
