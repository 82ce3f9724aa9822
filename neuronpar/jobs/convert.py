"""Files to files."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from neuronpar.errors import OutputError, listing
from neuronpar.formats import jsonfile, storage
from neuronpar.jobs import writing
from neuronpar.jobs.blueprint import Blueprint, draw
from neuronpar.jobs.casting import Casting
from neuronpar.jobs.destination import Destination
from neuronpar.jobs.finding import PathLike, find
from neuronpar.jobs.inspect import Inspection, summary
from neuronpar.jobs.reports import Report, warn
from neuronpar.jobs.weights import Weights, digest, make_limits, open_weights
from neuronpar.layouts import LAYOUTS, HuggingFace, Layout, as_layout
from neuronpar.models import Model
from neuronpar.models.config import CONFIG, ConfigLike
from neuronpar.plan import Limits


@dataclass(frozen=True, kw_only=True)
class Conversion(Report):
    source: Inspection
    path: str
    layout: Layout
    file_count: int
    bytes: int  # of all output files
    dry_run: bool
    seconds: float = 0.0
    resumed_files: int = 0


def convert(
    src: PathLike,
    dst: PathLike,
    to: Layout | str = "hf",
    dtype: object = None,
    config: ConfigLike | None = None,
    *,
    overwrite: bool = False,
    beside: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    fsync: bool = True,
    threads: int | None = None,
    max_memory: int | str | None = None,
    drop: Collection[str] = (),
    extras_from: PathLike | None = None,
    source_kv_order: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    """Writes the checkpoint at `src`, whose layout is detected, to the folder `dst` in the layout `to`.

    `beside` adds the weights to a folder that has other content, and keeps its config and side files.
    `progress` is called with the bytes done and the bytes in all. The other options are the command's.
    """
    started = time.perf_counter()
    layout = as_layout(to)
    limits = make_limits(threads, max_memory, progress)
    weights = open_weights(src, config, drop=drop, extras_from=extras_from, kv_order=source_kv_order)
    report = convert_weights(
        weights,
        os.fspath(dst),
        layout,
        dtype,
        limits=limits,
        overwrite=overwrite,
        beside=beside,
        resume=resume,
        dry_run=dry_run,
        fsync=fsync,
    )
    warn(report.warnings)
    return replace(report, seconds=time.perf_counter() - started)


def convert_weights(
    weights: Weights,
    dst: str,
    layout: Layout,
    dtype: object,
    *,
    limits: Limits | None = None,
    overwrite: bool = False,
    beside: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    fsync: bool = True,
) -> Conversion:
    """`convert`, for weights that are open already."""
    limits = limits or Limits()
    if not dry_run:
        layout.check(weights.model)  # before settling the tie reads any weights
        weights = weights.settle_tie(limits._replace(progress=None))
    casting = Casting(weights, dtype)
    blueprint = draw(casting, layout)
    if beside:
        blueprint = _without_what_is_there(blueprint, casting, dst)
    destination = Destination(
        dst,
        [*blueprint.copies, *blueprint.files],
        blueprint.markers,
        overwrite=overwrite,
        flush=fsync,
        beside=layout.owned if beside else None,
    )
    sources = [*weights.files, *blueprint.copies.values()]
    destination.check([*sources, storage.join(weights.root, CONFIG)])

    nbytes = blueprint.nbytes()
    warnings = [*weights.warnings, *blueprint.warnings]
    written = writing.Written(0, [])
    if dry_run:
        try:
            writing.require_space(destination.root, nbytes)
        except OutputError as error:
            warnings.append(str(error))
    else:
        identity = {
            "source": weights.stamp(),
            "config": digest([jsonfile.dumps(weights.model.config)]),
            "layout": str(layout),
            "dtype": str(casting.dtype),
            "number of tensors": len(casting.dtypes),
            "source's layout": f"{weights.layout} {weights.kv_order or ''}".strip(),
            "plan": digest(frame.data for frame in blueprint.files.values() if frame.slots),
        }
        written = writing.write(casting, blueprint, destination, identity, limits, resume)
    if written.overflowed:
        warnings.append(
            f"overflow: finite values became infinite as {casting.dtype} in {listing(written.overflowed)}"
        )
    return Conversion(
        source=summary(weights),
        path=destination.root,
        layout=layout,
        file_count=len(blueprint.files) + len(blueprint.copies),
        bytes=nbytes,
        dry_run=dry_run,
        resumed_files=written.resumed_files,
        left_out=weights.left_out,
        notes=[*weights.notes, *blueprint.notes],
        warnings=warnings,
    )


def consolidate(src: PathLike, dst: PathLike | None = None, **options: Any) -> Conversion:
    """`convert` from the shards in `src`, even if it has Hugging Face weights too; by default next to them."""
    _, place, notes = find(src, [layout for layout in LAYOUTS if layout is not HuggingFace])
    if dst is None or os.path.realpath(dst) == os.path.realpath(place.root):
        dst, options["beside"] = place.root, True
    report = convert(place.weights, dst, **options)
    return replace(report, notes=[*notes, *report.notes])


def _without_what_is_there(blueprint: Blueprint, casting: Casting, root: str) -> Blueprint:
    present = set(storage.listdir(root))
    copies = {name: path for name, path in blueprint.copies.items() if name.partition("/")[0] not in present}
    if CONFIG not in present:
        return replace(blueprint, copies=copies)
    there = Model.from_config(root)
    if casting.dtype or there.params != casting.weights.model.params:
        raise OutputError(
            f"these weights need another config.json than the one in {root}; write them elsewhere"
        )
    files = {name: frame for name, frame in blueprint.files.items() if name != CONFIG}
    return replace(
        blueprint, files=files, copies=copies, markers=[m for m in blueprint.markers if m != CONFIG]
    )
