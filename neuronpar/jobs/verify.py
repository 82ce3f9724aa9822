"""Comparing two checkpoints, whatever their layouts."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf, prod
from typing import Any, NamedTuple

from neuronpar.checkpoint import crc, pair_remarks
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.copies import faulty_copies, largest_differences
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.identity import stamp
from neuronpar.checkpoint.measures import distances, has_values, health
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.pair import alike, open_pair
from neuronpar.checkpoint.replicas import settled
from neuronpar.checkpoint.reports import Distance, Mismatch, Verification, faults
from neuronpar.dtypes import FLOAT32
from neuronpar.errors import Changed, Inconsistent, counted, listing, warn
from neuronpar.layouts.contents import Contents, Policy
from neuronpar.layouts.training import Training
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Difference, Held, Limits, check_members
from neuronpar.plan.budget import make_limits
from neuronpar.plan.engine import Tolerance
from neuronpar.ranks.joining import for_files
from neuronpar.ranks.team import SILENCE, Team

_IN_BITS = " only in the sign of a zero or the bits of a NaN"


class _Share(NamedTuple):
    """What one rank has found in its tensors."""

    differences: list[Mismatch]
    apart: dict[str, Distance]
    recast: set[str]  # the tensors that differ only in their types, or by the rounding that goes with that
    with_nans: list[str]  # the tensors that differ in type, and have a NaN in one place on both sides


def verify(
    a: PathLike,
    b: PathLike,
    config: ConfigLike | None = None,
    *,
    threads: int | None = None,
    max_memory: int | str | None = None,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
    distributed: object = False,
    timeout: float = SILENCE,
    progress: Callable[[int, int], None] | None = None,
    optimizer: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Compares two checkpoints in any layouts, and returns a `Verification`, which is true if nothing differs.

    The copies of a tensor within each checkpoint are compared too. With no tolerance the comparison is byte
    for byte.

    Arguments:
        a, b: The checkpoints, each given like the `src` of `convert`.
        config: The config for a checkpoint that has none of its own. By default that side uses the other's.
        optimizer: Compare Adam's moments, the master weights and the step too. They are compared by value, so
            a tensor that was only widened to another type is equal.
        rtol, atol: With either one, values are compared across types, and are close if `abs(a - b) <= atol +
            rtol * abs(b)`. The one that is left out is 1e-5 for `rtol` and 1e-8 for `atol`.
        threads, max_memory, drop, source_kv_order, replicas, distributed, timeout, progress: As in `convert`.

    >>> half = npar.convert("examples/tiny-llama", "half", dtype="fp16").path
    >>> result = npar.verify("examples/tiny-llama", half)
    >>> result.equal, result.differences[0].kind
    (False, 'dtype')
    >>> npar.verify("examples/tiny-llama", half, atol=1e-7).equal
    True
    """
    started = time.perf_counter()
    limits, tolerance = make_limits(threads, max_memory, progress), _tolerance(rtol, atol)

    def opened(*where: Any, **fallback: Any) -> Contents:
        contents = open_contents(
            *where,
            **fallback,
            drop=drop,
            source_kv_order=source_kv_order,
            replicas=replicas,
            optimizer=bool(optimizer),
            dequantize=bool(tolerance),
        )
        return cast(contents, FLOAT32) if tolerance and contents.scaled else contents

    def compared() -> tuple[Contents, Contents, _Share, list[str]]:
        try:
            return *_compare(*pair, limits, team, tolerance), []
        except Changed:
            raise
        except Inconsistent as error:
            # A changed byte also breaks its zip member's CRC, but where it is makes the better answer.
            return *_compare(_unchecked(pair[0]), _unchecked(pair[1]), limits, team, tolerance), [str(error)]

    with for_files(distributed, timeout) as team:
        pair = team.run(lambda: open_pair((a, b), config, opened))
        if pair[0].root == pair[1].root:  # two files of one folder
            pair = replace(pair[0], root=os.fspath(a)), replace(pair[1], root=os.fspath(b))
        if team.size > 1:
            team.require_same(team.run(lambda: {"sources": [stamp(one) for one in pair]}))
        first, second, *own = team.run(compared)
        shares, damaged = zip(*team.gather(own), strict=True)
        found, measured, by_rank, with_nans = zip(*shares, strict=True)
        recast = set(chain(*by_rank))
        damage = list(chain(*damaged)) or _damage_in_the_rest(pair, (first, second), limits, team)
        warnings = [*team.lead(lambda: pair_remarks.warnings(first, second)), *damage]
    order = {name: index for index, name in enumerate(first.model.shapes | second.model.shapes)}
    apart = dict(
        sorted(
            chain(*(one.items() for one in measured)), key=lambda item: (-item[1].absolute, order[item[0]])
        )
    )

    def badness(mismatch: Mismatch) -> tuple[bool, bool, float, int]:
        measurable = mismatch.kind in ("values", "dtype")
        distance = apart[mismatch.name].absolute if measurable and mismatch.name in apart else 0
        return measurable, measurable and mismatch.name in recast, -distance, order[mismatch.name]

    differences = sorted(chain(*found), key=badness)
    if first.training and second.training and (ours := _steps(first.training)) != _steps(second.training):
        differences.insert(0, Mismatch("step", "step", f"{ours} against {_steps(second.training)}"))
    if damage and not differences:
        raise Inconsistent(damage[0])
    notes = [*pair_remarks.notes(first, second), *_on_types(differences, recast, apart)]
    if nans := sorted(chain(*with_nans), key=order.__getitem__):
        warnings.append(f"both sides have NaNs, which no tolerance makes close, in {listing(nans, 3)}")
    warn(warnings)
    return Verification(
        a=first.root,
        b=second.root,
        equal=not differences,
        tensor_count=len(first.model.shapes | second.model.shapes),
        bytes=sum(prod(shape) * first.dtypes[name].size for name, shape in first.model.shapes.items()),
        seconds=time.perf_counter() - started,
        differences=differences,
        distances=apart,
        left_out=pair_remarks.left_out(first, second),
        notes=notes,
        warnings=warnings,
    )


def _on_types(differences: Sequence[Mismatch], recast: set[str], apart: Collection[str]) -> list[str]:
    if not recast:
        return []
    others = any(one.kind == "replicas" or one.name not in recast for one in differences)
    if recast.isdisjoint(apart):
        only = "only types differ, and no value does. With --rtol 0 --atol 0, values alone are compared"
        return [] if others else [only]
    what = "every difference is within rounding to 16 bits, as if one side were a cast of the other"
    if others:
        what = (
            f"for the last {counted(len(recast), 'tensor')}, the differences are within rounding to 16 bits"
        )
    return [f"the types differ, and {what}. With --rtol 0.005 --atol 1e-7, such differences count as close"]


def _tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if rtol is None and atol is None:
        return None
    tolerance = Tolerance(1e-5 if rtol is None else float(rtol), 1e-8 if atol is None else float(atol))
    if not all(0 <= value < inf for value in tolerance):
        raise ValueError(
            f"rtol and atol must be finite and not negative, not {tolerance.rtol} and {tolerance.atol}"
        )
    return tolerance


def _steps(run: Training) -> str:
    """The run's count, and those of any weights that lag."""
    return " and ".join(map(str, sorted({run.step, *run.steps.values()} - {0}, reverse=True))) or "0"


def _compare(
    a: Contents, b: Contents, limits: Limits, team: Team, tolerance: Tolerance | None
) -> tuple[Contents, Contents, _Share]:
    """Both as they were compared, and the differences in this rank's share of the tensors."""
    quiet = team.watching(limits._replace(progress=None))
    a, b = alike(settled(a, quiet), settled(b, quiet))
    types = b.dtypes | a.dtypes
    own = team.share(
        {name: prod(shape) * types[name].size for name, shape in (a.model.shapes | b.model.shapes).items()}
    )
    found, comparable, retyped = [], [], {}
    for name in own:
        if name not in a.model.shapes or name not in b.model.shapes:
            found.append(Mismatch(name, "missing", f"only in {a.root if name in a.model.shapes else b.root}"))
        elif a.model.shapes[name] != b.model.shapes[name]:
            found.append(
                Mismatch(
                    name, "shape", f"shape {list(a.model.shapes[name])} against {list(b.model.shapes[name])}"
                )
            )
        else:
            ours, theirs = a.dtypes[name], b.dtypes[name]
            floats = ours.castable and theirs.castable
            by_value = (tolerance and has_values(a, name) and has_values(b, name)) or (a.training and floats)
            if ours is not theirs and not by_value:
                retyped[name] = f"{ours} against {theirs}"
            if name not in retyped or (floats and name not in a.scaled and name not in b.scaled):
                comparable.append(name)
    differences, apart, rounded, shared_nans = distances(a, b, comparable, tolerance, team.watching(limits))
    sizes = {name: f" {distance}" for name, distance in apart.items()}
    unmeasured = (one.name for one in differences if one.name not in apart and has_values(a, one.name))
    by_no_distance = " by being NaN on both sides, which is never close" if tolerance else _IN_BITS
    sizes |= dict.fromkeys(unmeasured, by_no_distance)
    faulty = _not_finite(a, b, [name for name in apart if apart[name].absolute == inf], quiet)
    sizes |= dict.fromkeys(faulty, "")
    if tolerance:  # the distances are those of whole tensors, and a close element may have the largest
        ends = {name: f"; the whole tensor differs{sizes[name]}" for name in apart if name not in faulty}
        sizes |= dict.fromkeys(ends, " by more than the tolerance")
        for name in ends.keys() & shared_nans.keys():
            ends[name] = f"; that counts {counted(shared_nans[name], 'NaN')} on both sides{ends[name]}"
    else:
        ends = dict.fromkeys(rounded, ", which is within rounding")
    ends |= faulty
    found += _described([one for one in differences if one.name not in retyped], "values", "", sizes, ends)
    equal = (retyped.keys() & comparable) - apart.keys()
    for name, detail in retyped.items():
        if name in apart:
            detail += f"; the values differ{sizes[name]}{ends.get(name, '')}"
        found.append(Mismatch(name, "dtype", f"{detail}; the values are equal" if name in equal else detail))
    for contents in (a, b):
        found += _within(contents, [name for name in own if name in contents.model.shapes], quiet)
    return a, b, _Share(found, apart, equal | rounded, [name for name in shared_nans if name in retyped])


def _within(contents: Contents, names: Sequence[str], limits: Limits) -> list[Mismatch]:
    """The tensors whose copies differ."""
    differences = contents.source.select(names).check_replicas(limits)
    differing = [one.name for one in differences]
    sizes = {
        name: " from the first copy, over all the others"
        + (f", by up to {distance:.3g}" if distance < inf else "")
        for name, (distance, _) in largest_differences(contents.source, differing, limits).items()
    }
    faulty = {name: f"; {text}" for name, (_, text) in faulty_copies(contents.source, differing).items()}
    return _described(differences, "replicas", f"its copies within {contents.root} disagree: ", sizes, faulty)


def _not_finite(a: Contents, b: Contents, names: Sequence[str], limits: Limits) -> dict[str, str]:
    """Which side has NaNs or infinities in these tensors, and where."""
    found: defaultdict[str, str] = defaultdict(str)
    for contents in (a, b):
        for name, one in health(contents, names, limits).items():
            if one.first is not None:
                found[name] += f"; {contents.root} has {faults(one.nans, one.infinities, one.first)}"
    return found


def _damage_in_the_rest(
    opened: Sequence[Contents], read: Sequence[Contents], limits: Limits, team: Team
) -> list[str]:
    """Checks the CRCs of the zip members that no rank has read whole, such as those with padding."""
    members = crc.unchecked((held for one in opened for held in (*one.held, *one.head_copies)), read)
    everywhere = set.intersection(*team.collect(lambda: set(members)))
    own = team.share({member: member[1].size for member in members if member in everywhere})

    def check() -> list[str]:
        try:
            check_members({one: members[one] for one in own}, team.watching(limits._replace(progress=None)))
        except Changed:
            raise
        except Inconsistent as error:
            return [str(error)]
        return []

    return list(chain(*team.collect(check)))


def _described(
    differences: Sequence[Difference],
    kind: str,
    lead: str,
    sizes: Mapping[str, str],
    ends: Mapping[str, str],
) -> list[Mismatch]:
    return [
        Mismatch(
            name,
            kind,
            f"{lead}{count:,} {'element differs' if count == 1 else 'elements differ'}"
            + sizes.get(name, "")
            + f", first at {list(index)}"
            + (f" ({ours} against {theirs})" if ours != theirs else "")
            + ends.get(name, ""),
            index,
            count,
        )
        for name, index, count, ours, theirs in differences
    ]


def _unchecked(contents: Contents) -> Contents:
    def stripped(group: Sequence[Held]) -> list[Held]:
        return [held._replace(view=held.view._replace(checksum=None)) for held in group]

    return replace(contents, held=stripped(contents.held), head_copies=stripped(contents.head_copies))
