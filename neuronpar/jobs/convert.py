"""Files to files."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from neuronpar import storage
from neuronpar.checkpoint import write
from neuronpar.checkpoint.adapter import AdapterWeights
from neuronpar.checkpoint.blueprint import Blueprint, draw
from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.contents import Contents, digest, make_limits
from neuronpar.checkpoint.destination import Destination
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.finished import already_written
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.replicas import Policy
from neuronpar.checkpoint.reports import Report, warn
from neuronpar.checkpoint.weights import Weights
from neuronpar.errors import CheckpointError, OutputError, listing
from neuronpar.formats import jsonfile
from neuronpar.jobs.inspect import Inspection, summary
from neuronpar.layouts import Layout, as_layout
from neuronpar.models import Model
from neuronpar.models.config import CONFIG, ConfigLike
from neuronpar.plan import Limits
from neuronpar.ranks.joining import for_files
from neuronpar.ranks.team import SILENCE, Team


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
    merge_adapter: PathLike | None = None,
    source_kv_order: str | None = None,
    replicas: Policy = None,
    distributed: object = False,
    timeout: float = SILENCE,
    progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    """Writes the checkpoint at `src`, whose layout is detected, to the folder `dst` in the layout `to`.

    `beside` adds the weights to a folder that has other content, and keeps its config and side files.
    `distributed` is a process group whose ranks all make this call, or True for all ranks.
    `progress` is called with the bytes done and the bytes in all. The other options are the command's.
    """
    started = time.perf_counter()
    layout = as_layout(to)
    limits = make_limits(threads, max_memory, progress)

    def opened() -> Contents:
        # The config that stays beside the weights decides whether they keep a padded vocabulary.
        staying = storage.join(os.fspath(dst), CONFIG)
        fallback = jsonfile.read(staying) if beside and storage.exists(staying) else None
        weights = open_contents(
            src,
            config,
            fallback_config=fallback,
            drop=drop,
            extras_from=extras_from,
            kv_order=source_kv_order,
            replicas=replicas,
        )
        return weights if merge_adapter is None else _merged(weights, merge_adapter, dtype)

    with for_files(distributed, timeout) as team:
        report = convert_weights(
            team.run(opened),
            os.fspath(dst),
            layout,
            dtype,
            limits=limits,
            team=team,
            overwrite=overwrite,
            beside=beside,
            resume=resume,
            dry_run=dry_run,
            fsync=fsync,
        )
    warn(report.warnings)
    return replace(report, seconds=time.perf_counter() - started)


def _merged(base: Contents, path: PathLike, dtype: object) -> Weights:
    from neuronpar.checkpoint.lora import merged  # only this needs NumPy

    adapter = open_contents(path, replicas=base.replicas)
    order = "the base goes first, as the source, and the adapter after --merge-adapter"
    if not isinstance(base, Weights):
        raise CheckpointError(f"{base.root} is a LoRA adapter, not a model; {order}")
    if not isinstance(adapter, AdapterWeights):
        raise CheckpointError(f"{adapter.root} is a model, not a LoRA adapter; {order}")
    return merged(base, adapter, dtype)


def convert_weights(
    weights: Contents,
    dst: str,
    layout: Layout,
    dtype: object,
    *,
    limits: Limits | None = None,
    team: Team | None = None,
    overwrite: bool = False,
    beside: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    fsync: bool = True,
) -> Conversion:
    """`convert`, for weights that are open already."""
    limits, team = limits or Limits(), team or Team()

    def planned() -> tuple[Casting, Blueprint]:
        settled = weights if dry_run else weights.settled(team.watching(limits._replace(progress=None)))
        casting = Casting(settled, dtype)
        blueprint = draw(casting, layout)
        return casting, _without_what_is_there(blueprint, casting, dst) if beside else blueprint

    casting, blueprint = team.run(planned)
    weights = casting.weights
    destination = Destination(
        dst,
        [*blueprint.copies, *blueprint.files],
        blueprint.markers,
        overwrite=overwrite,
        flush=fsync,
        beside=weights.replaces(layout) if beside else None,
    )
    nbytes = blueprint.nbytes()
    warnings = [*weights.warnings, *blueprint.warnings]
    written = write.Written(0, [])
    if dry_run:
        casting.source()  # which checks that every tensor is there
        destination.check(blueprint.sources(weights))
        try:
            write.require_space(destination.root, nbytes)
        except OutputError as error:
            warnings.append(str(error))
    else:
        identity = team.run(lambda: _identity(casting, blueprint, layout))
        team.require_same({**identity, "destination": dst})
        resume = any(team.gather(resume))  # a launcher's restart may have told only some ranks
        kept = already_written(casting, blueprint, destination, limits, team) if resume else None
        written = kept or write.Writing(casting, blueprint, destination, identity, limits, team).run(resume)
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


def _identity(casting: Casting, blueprint: Blueprint, layout: Layout) -> dict[str, Any]:
    """What decides the bytes of the output."""
    weights = casting.weights
    framed = ((name.encode(), frame.data) for name, frame in blueprint.files.items() if frame.slots)
    return {
        "source": weights.stamp(),
        "config": digest([jsonfile.dumps(weights.config)]),
        "layout": str(layout),
        "dtype": str(casting.dtype),
        "number of tensors": len(casting.dtypes),
        "source's layout": f"{weights.layout} {weights.kv_order or ''}".strip(),
        "choice of replicas": weights.replicas,
        "plan": digest(chain.from_iterable(framed)),
    }


def _without_what_is_there(blueprint: Blueprint, casting: Casting, root: str) -> Blueprint:
    weights, present = casting.weights, set(storage.listdir(root))
    copies = {name: path for name, path in blueprint.copies.items() if name.partition("/")[0] not in present}
    config = weights.config_name
    if config not in present:
        return replace(blueprint, copies=copies)
    if isinstance(weights, Weights):
        fits = not casting.dtype and Model.from_config(root).params == weights.model.params
    else:
        fits = jsonfile.read(storage.join(root, config)) == weights.config
    if not fits:
        raise OutputError(f"these weights need another {config} than the one in {root}; write them elsewhere")
    files = {name: frame for name, frame in blueprint.files.items() if name != config}
    return replace(
        blueprint, files=files, copies=copies, markers=[m for m in blueprint.markers if m != config]
    )
