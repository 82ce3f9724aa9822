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
    """The base of every report that a job returns.

    Fields:
        left_out: The tensors and files that were not read or carried, each with the reason.
        notes: What the job decided or found that is useful to know.
        warnings: What may make the result other than you expect. Each is also issued as a
            `CheckpointWarning`.
    """

    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, in the form that the command prints with `--json`."""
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
    """One way in which a tensor differs.

    Fields:
        name: The tensor's name.
        kind: "missing", "shape", "dtype" or "values"; "replicas" if copies within one checkpoint differ; or
            "step" for two optimizers' counts of steps, which are no tensor.
        detail: The difference in words.
        index: The index of the first element that differs, if that is known.
        count: The number of elements that differ, if that is known.
    """

    name: str
    kind: str
    detail: str
    index: Shape | None = None  # type: ignore[assignment]
    count: int | None = None  # type: ignore[assignment]

    def __str__(self) -> str:
        return plain(f"{self.name}: {self.detail}")


class Distance(NamedTuple):
    """How far apart two tensors are. Both fields are infinite if one side has a NaN where the other has none.

    Fields:
        absolute: The largest `abs(a - b)`.
        relative: The largest `abs(a - b) / abs(b)`.
    """

    absolute: float
    relative: float

    def __str__(self) -> str:
        if not isfinite(self.absolute):
            return "by a NaN or an infinity"
        zero = "" if isfinite(self.relative) else " (against a zero)"
        return f"by up to {self.absolute:.3g}, or {self.relative:.3g} relative{zero}"


class Health(NamedTuple):
    """What `inspect(check=True)` found in one tensor.

    Fields:
        least, most: The range of the finite values, or None if there are none.
        norm: The Euclidean norm of the finite values.
        nans, infinities: How many elements are NaN, and how many are infinite.
        first: The index of the first element that is not finite, or None.
    """

    least: float | None
    most: float | None
    norm: float
    nans: int
    infinities: int
    first: Shape | None

    @property
    def all_zeros(self) -> bool:
        """Whether every element is zero."""
        return self.least == self.most == 0 and self.first is None


def faults(nans: int, infinities: int, first: Shape | None) -> str:
    counts = (nans, "NaN"), (infinities, "infinity" if infinities == 1 else "infinities")
    return (
        " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
        + f", first at {list(first or ())}"
    )


@dataclass(frozen=True, kw_only=True)
class Verification(Report):
    """The outcome of a comparison. It is true if nothing differs.

    Fields:
        a, b: What was compared.
        equal: Whether nothing differs, or with a tolerance, whether everything is close.
        tensor_count, bytes: The number and the size of the tensors.
        seconds: How long the comparison took.
        differences: A list of `Mismatch`, with the worst first.
        distances: By name, the `Distance` of every tensor whose values differ, even within a tolerance.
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
        every = tensors if self.tensor_count == 1 else f"all {tensors}"
        if self.equal and self.distances:
            name, largest = next(iter(self.distances.items()))
            which = (
                "1 differs:" if len(self.distances) == 1 else f"{len(self.distances):,} differ, most of all"
            )
            return f"close: {every}\n  {which} {plain(name)}, {largest}"
        if self.equal:
            return f"equal: {every}"
        lines = [str(difference) for difference in self.differences[:10]]
        if len(self.differences) > 10:
            lines.append(
                f"and {len(self.differences) - 10} more, which --json lists (`differences` in Python)"
            )
        names = {one.name for one in self.differences if one.kind != "step"}
        step = "the step and " if any(one.kind == "step" for one in self.differences) else ""
        return "\n  ".join([f"different: {step}{len(names)} of {tensors}", *lines])
