"""Reports as text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from neuronpar.arithmetic import choices
from neuronpar.checkpoint.reports import Health, Report, Verification, faults
from neuronpar.errors import counted, listing, plain
from neuronpar.units import format_size

if TYPE_CHECKING:
    from neuronpar.jobs.convert import Conversion
    from neuronpar.jobs.inspect import Inspection
    from neuronpar.layouts import Layout
    from neuronpar.layouts.fitting import Fit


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
    by_name = f"{report.model_type}: no table, so its tensors are known by name"
    if report.lacking and report.model_type == "unknown":
        by_name = "its tensors are read by name"
    rows = [
        ("checkpoint", report.path),
        (
            "layout",
            f"{report.layout}, {counted(report.file_count, 'file')}"
            if report.file_count
            else "unknown, since only the config was read",
        ),
        ("model", f"{report.model_type}: {', '.join(traits)}" if traits else by_name),
        ("weights", f"{report.parameters:,} parameters in {counted(report.tensor_count, 'tensor')}: {types}"),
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
    if report.health is not None:
        rows += _findings(report, report.health)
    lines = [f"{label:<12} {text}" for label, text in rows]
    if report.fits is not None:
        lines += _fits(report.fits, report.excluded)
    if report.tensors and (tensors or report.fingerprint):
        width, health = max(map(len, report.tensors)), report.health or {}
        for name, (dtype, shape, fingerprint) in report.tensors.items():
            more = filter(None, (fingerprint, _values(health[name]) if name in health else None))
            lines.append(f"{plain(name):<{width}}  {dtype:<9} {list(shape)!s:<16} {'  '.join(more)}".rstrip())
    return "\n".join(lines)


def _findings(report: Inspection, health: Mapping[str, Health]) -> Iterator[tuple[str, str]]:
    faulty = {name: one for name, one in health.items() if one.first is not None}
    every = counted(len(health), "tensor")
    lines = [f"missing or damaged: {listing(report.lacking)}"] if report.lacking else []
    if unequal := [name for name in report.faults if name not in faulty and name not in report.lacking]:
        lines.append(f"the ranks' copies differ in {listing(unequal)}")
    lines.append(
        f"NaN or infinity in {len(faulty):,} of {every}" if faulty else f"no NaN or infinity in {every}"
    )
    lines += [f"{plain(name)}: {faults(one.nans, one.infinities, one.first)}" for name, one in faulty.items()]
    yield from zip_longest(["check"], lines, fillvalue="")
    if zeros := [name for name, one in health.items() if one.all_zeros]:
        yield "all zeros", listing(zeros)


def _values(one: Health) -> str:
    return "none finite" if one.least is None else f"{one.least:.4g} to {one.most:.4g}, norm {one.norm:.5g}"


def _fits(fits: Sequence[Fit], excluded: Mapping[str, str]) -> Iterator[str]:
    names = ["fully sharded (FSDP, ZeRO-3)" if fit.layout.by_name else _arranged(fit.layout) for fit in fits]
    width = max(map(len, names))
    yield f"\n{'on the fullest rank':<{width}} {'dp':>6} {'weights':>12} {'training state':>15}"
    for name, fit in zip(names, fits, strict=True):
        yield f"{name:<{width}} {fit.dp:>6} {format_size(fit.weights):>12} {format_size(fit.training_state):>15}"
    yield "Training state is float32 gradients, and Adam's state shared among the replicas. Activations come on top."
    yield from _excluded(excluded)


def _excluded(reasons: Mapping[str, str]) -> Iterator[str]:
    """Sizes that are excluded for the same reason share a line."""
    sizes: dict[tuple[str, ...], list[int]] = {}
    for what, why in reasons.items():
        if match := re.fullmatch(r"(\w+) (\w+)=(\d+)", what):
            layout, axis, size = match.groups()
            sizes.setdefault((layout, axis, *re.split(rf"\b{axis}={size}\b", why)), []).append(int(size))
        else:
            yield f"excluded: {what}: {why}"
    for (layout, axis, *parts), values in sizes.items():
        named = f"{axis}={choices(values)}"
        yield f"excluded: {layout} {named}: {named.join(parts)}"


def _arranged(layout: Layout) -> str:
    """As the options of `convert`."""
    usual = type(layout)().options()
    flags = (
        f" --{key.replace('_', '-')} {value}"
        for key, value in layout.options().items()
        if value != usual[key]
    )
    return layout.name + "".join(flags)


def conversion(report: Conversion) -> str:
    output = f"{format_size(report.bytes)} in {counted(report.file_count, 'file')} to {report.path} as {report.layout}"
    if report.dry_run:
        return f"{inspection(report.source)}\ndry run: would write {output}"
    if report.resumed_files == report.file_count:
        return f"{report.path} already holds this output: {format_size(report.bytes)} as {report.layout}"
    if report.resumed_files:
        kept = counted(report.resumed_files, "file")
        return f"wrote {output} in {report.seconds:.2f} s, keeping {kept} from the interrupted run"
    return f"wrote {output} {_speed(report.bytes, report.seconds)}"


def verification(report: Verification) -> str:
    verdict, *details = str(report).split("\n")
    cost = f" ({format_size(report.bytes)}) {_speed(report.bytes, report.seconds)}" if report else ""
    return "\n".join([verdict + cost, *details])


def _speed(size: int, seconds: float) -> str:
    return f"in {seconds:.2f} s ({format_size(size / max(seconds, 1e-9))}/s)"


def _runs(values: Sequence[int]) -> str:
    unbroken = len(values) > 4 and values[-1] - values[0] == len(values) - 1
    return f"{values[0]} to {values[-1]}" if unbroken else listing(values, 12)
