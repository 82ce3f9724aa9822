"""Reports as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from neuronpar.errors import listing, plain
from neuronpar.units import format_size

if TYPE_CHECKING:
    from neuronpar.checkpoint.reports import Report, Verification
    from neuronpar.jobs.convert import Conversion
    from neuronpar.jobs.inspect import Inspection


def remarks(report: Report, only_warnings: bool) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in dict.fromkeys(report.warnings))
    if not only_warnings:
        by_reason: dict[str, list[str]] = {}
        for name, reason in report.left_out.items():
            by_reason.setdefault(reason, []).append(name)
        yield from (f"left out: {listing(names, 4)} ({reason})" for reason, names in by_reason.items())
        yield from (f"note: {note}" for note in dict.fromkeys(report.notes))


def inspection(report: Inspection, tensors: bool = False) -> str:
    traits = [f"{name} {size}" for name, size in report.dimensions.items() if size]
    if report.tied:
        traits.append("tied embeddings")
    types = ", ".join(f"{format_size(size)} {dtype}" for dtype, size in report.bytes_by_dtype.items())
    rows = [
        ("checkpoint", report.path),
        ("layout", f"{report.layout}, {_files(report.file_count)}"),
        (
            "model",
            f"{report.model_type}: {', '.join(traits) or 'no table, so its tensors are known by name'}",
        ),
        ("weights", f"{report.parameters:,} parameters in {report.tensor_count:,} tensors: {types}"),
        ("disk needed", f"{format_size(report.bytes)}, plus any copies that a layout makes"),
    ]
    if state := report.optimizer:
        seen = "" if state.samples is None else f" after {state.samples:,} samples"
        rows.append(("optimizer", f"{state.form}, at step {state.step:,}{seen}: {', '.join(state.states)}"))
        rows += [("", ", ".join(f"{key} {value}" for key, value in group.items())) for group in state.groups]
    for layout, sizes in report.works.items():
        rows.append((f"to {layout}", "; ".join(f"{axis} {_runs(values)}" for axis, values in sizes.items())))
    if report.fingerprint:
        rows.append(("fingerprint", report.fingerprint))
    lines = [f"{label:<12} {text}" for label, text in rows]
    if report.tensors and (tensors or report.fingerprint):
        width = max(map(len, report.tensors))
        for name, (dtype, shape, fingerprint) in report.tensors.items():
            lines.append(
                f"{plain(name):<{width}}  {dtype:<9} {list(shape)!s:<16} {fingerprint or ''}".rstrip()
            )
    return "\n".join(lines)


def conversion(report: Conversion) -> str:
    output = f"{format_size(report.bytes)} in {_files(report.file_count)} to {report.path} as {report.layout}"
    if report.dry_run:
        return f"{inspection(report.source)}\ndry run: would write {output}"
    if report.resumed_files == report.file_count:
        return f"{report.path} already holds this output: {format_size(report.bytes)} as {report.layout}"
    if report.resumed_files:
        kept = _files(report.resumed_files)
        return f"wrote {output} in {report.seconds:.2f} s, keeping {kept} from the interrupted run"
    return f"wrote {output} {_speed(report.bytes, report.seconds)}"


def verification(report: Verification) -> str:
    return (
        f"{report} ({format_size(report.bytes)}) {_speed(report.bytes, report.seconds)}"
        if report
        else str(report)
    )


def _speed(size: int, seconds: float) -> str:
    return f"in {seconds:.2f} s ({format_size(size / max(seconds, 1e-9))}/s)"


def _files(count: int) -> str:
    return f"{count:,} file{'' if count == 1 else 's'}"


def _runs(values: Sequence[int]) -> str:
    unbroken = len(values) > 4 and values[-1] - values[0] == len(values) - 1
    return f"{values[0]} to {values[-1]}" if unbroken else ", ".join(map(str, values))
