"""Numbers about tensors' values. The engine measures floating-point types, and NumPy the rest, a box at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from math import inf, prod, sqrt
from typing import Any, NamedTuple

from neuronpar import dtypes
from neuronpar.checkpoint.boxes import read_box
from neuronpar.checkpoint.reports import Distance, Health
from neuronpar.layouts.contents import Contents
from neuronpar.plan import Difference, Entry, Limits, Shape, whole
from neuronpar.plan.boxes import chunks
from neuronpar.plan.engine import Measures, Tolerance
from neuronpar.plan.source import index_of

_AT_A_TIME = 1 << 19  # elements


def has_values(contents: Contents, name: str) -> bool:
    """Two values packed in a byte are not measured."""
    return contents.dtypes[name] is not dtypes.FLOAT4_PAIR and 0 not in contents.model.shapes[name]


def health(contents: Contents, tensors: Iterable[str], limits: Limits) -> dict[str, Health]:
    names = [name for name in tensors if has_values(contents, name)]
    floats = [name for name in names if contents.dtypes[name].castable]
    found = contents.source.select(floats).survey(limits)
    return {name: _health(*(found.get(name) or _surveyed(contents, name, limits))) for name in names}


def _health(measures: Measures, first: Shape | None) -> Health:
    least, most = (measures.least, measures.most) if measures.finite else (None, None)
    return Health(least, most, sqrt(measures.squares), measures.nans, measures.infinities, first)


class Distances(NamedTuple):
    differences: list[Difference]  # in bytes, or else beyond the tolerance
    apart: dict[str, Distance]
    rounded: set[str]  # with no tolerance, those that differ in type, and in value only as a cast would
    shared_nans: dict[str, int]  # the elements that are NaN on both sides; not for tensors of the same bits


def distances(
    a: Contents, b: Contents, names: Collection[str], tolerance: Tolerance | None, limits: Limits
) -> Distances:
    floats = [name for name in names if a.dtypes[name].castable and b.dtypes[name].castable]
    rest = [name for name in names if not (a.dtypes[name].castable and b.dtypes[name].castable)]
    found, measures = a.source.select(floats).measure(b.source.select(floats), limits, tolerance)
    alike = [name for name in rest if a.dtypes[name] is b.dtypes[name]]
    unequal = {one.name: one for one in a.source.select(alike).compare(b.source.select(alike), limits)}
    for name in rest:
        difference = unequal.get(name)
        if (
            (difference or a.dtypes[name] is not b.dtypes[name])
            and has_values(a, name)
            and has_values(b, name)
        ):
            measures[name], far = _compared(a, b, name, tolerance or Tolerance(0, 0), limits)
            difference = far if tolerance or not difference else difference
        found += [difference] if difference else []
    apart = {name: Distance(one.absolute, one.relative) for name, one in measures.items() if one.absolute}
    retyped = (name for name in floats if name in apart and a.dtypes[name] is not b.dtypes[name])
    rounded = {name for name in retyped if not tolerance and not measures[name].unexplained}
    return Distances(found, apart, rounded, {name: one.nans for name, one in measures.items() if one.nans})


def _values(contents: Contents, name: str, limits: Limits) -> Iterator[Any]:
    """In row-major order, as float64 or complex128."""
    shape, dtype = contents.model.shapes[name], contents.dtypes[name]
    entry = Entry(name, dtype, shape, whole(name, shape).pieces)
    for box in chunks(shape, _AT_A_TIME):
        stored = read_box(contents, entry, *box, "numpy", limits._replace(progress=None)).reshape(-1)
        yield stored.astype("complex128" if dtype.name == "complex64" else "float64")


def _surveyed(contents: Contents, name: str, limits: Limits) -> tuple[Measures, Shape | None]:
    import numpy

    least, most, squares, nans, amiss, done, first = inf, -inf, 0.0, 0, 0, 0, None
    for values in _values(contents, name, limits):
        sound = numpy.isfinite(values)
        if first is None and not sound.all():
            first = index_of(done + int(sound.argmin()), contents.model.shapes[name])
        finite = abs(values[sound]) if values.dtype.kind == "c" else values[sound]
        least, most = float(finite.min(initial=least)), float(finite.max(initial=most))
        squares += float(finite @ finite)
        nans, amiss, done = (
            nans + int(numpy.isnan(values).sum()),
            amiss + len(values) - len(finite),
            done + len(values),
        )
    return Measures(
        0, 0, least, most, squares, prod(contents.model.shapes[name]) - amiss, nans, amiss - nans
    ), first


def _compared(
    a: Contents, b: Contents, name: str, tolerance: Tolerance, limits: Limits
) -> tuple[Measures, Difference | None]:
    import numpy

    absolute, relative, count, done, first = 0.0, 0.0, 0, 0, 0
    for ours, theirs in zip(_values(a, name, limits), _values(b, name, limits), strict=True):
        far = ~numpy.isclose(ours, theirs, *tolerance)
        first = first if count else done + int(far.argmax())
        count, done = count + int(far.sum()), done + len(ours)
        apart = (ours != theirs) & ~(numpy.isnan(ours) & numpy.isnan(theirs))
        with numpy.errstate(all="ignore"):
            gaps = abs(ours - theirs)[apart]
            sizes = (
                numpy.where(numpy.isnan(one), inf, one).max(initial=0)
                for one in (gaps, gaps / abs(theirs[apart]))
            )
            absolute, relative = map(max, (absolute, relative), map(float, sizes))
    far_ones = Difference(name, index_of(first, a.model.shapes[name]), count, "", "") if count else None
    return Measures(absolute, relative), far_ones
