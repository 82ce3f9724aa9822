"""Files to files."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from neuronpar import storage
from neuronpar.checkpoint import less_one
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.optimizer import for_target, prove
from neuronpar.checkpoint.replicas import settled
from neuronpar.checkpoint.reports import Report
from neuronpar.checkpoint.write import Target, write
from neuronpar.errors import LayoutError, NoConfig, warn
from neuronpar.formats import jsonfile
from neuronpar.jobs.inspect import Inspection, summary
from neuronpar.layouts import Layout, on_disk
from neuronpar.layouts.contents import Contents, Policy
from neuronpar.models.config import CONFIG, ConfigLike
from neuronpar.plan.budget import make_limits
from neuronpar.ranks.joining import for_files
from neuronpar.ranks.team import SILENCE, Team
from neuronpar.storage import hub


@dataclass(frozen=True, kw_only=True)
class Conversion(Report):
    """What `convert` wrote, or in a dry run would write.

    Fields:
        source: The `Inspection` of the source.
        path: The destination.
        layout: The layout of the output.
        file_count: The number of output files.
        bytes: The size of all output files together.
        dry_run: Whether this was a dry run.
        seconds: How long the conversion took.
        resumed_files: The number of files that were kept from an interrupted run.
        replaced: The files and folders in `path` that the output replaces.
    """

    source: Inspection
    path: str
    layout: Layout
    file_count: int
    bytes: int
    dry_run: bool
    seconds: float = 0.0
    resumed_files: int = 0
    replaced: list[str] = field(default_factory=list)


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
    optimizer: bool = False,
) -> Conversion:
    """Writes a checkpoint to a folder in another layout or type, and returns a `Conversion`.

    Arguments:
        src: A folder, a weight file, a URL such as `s3://...`, or a Hub id. Its layout is detected.
        dst: The folder or URL to write.
        to: The layout to write, such as `Neuron(tp=4)`. A name, such as "hf" or "dcp", gives that layout's
            defaults.
        dtype: The type to cast floating-point weights to, such as "bf16". It also dequantizes. None keeps
            every bit.
        config: A config to use in place of the source's own: a path, a Hub id, a dict or a transformers
            config.
        overwrite: Replace a checkpoint in `dst` once the new one is whole.
        beside: Add the weights to a folder that has other content, and keep its config and tokenizer.
        resume: Keep the files that an interrupted run of the same conversion finished.
        dry_run: Check what the files' headers can show and report the sizes, but write nothing.
        fsync: Wait for the disk before marking the output complete.
        threads: The most threads to use.
        max_memory: A bound on the threads' buffers, in bytes or as text such as "500MB".
        drop: Glob patterns of tensors to leave out. A tensor that the architecture needs is never dropped.
        extras_from: A checkpoint that supplies the tensors outside the language model, such as a vision
            tower.
        merge_adapter: The path of a LoRA adapter to fold into the weights.
        source_kv_order: The order of a Neuron source's copied KV heads, if its files do not show that:
            "tiled", "blocked" or "mispaired".
        replicas: What to do where the ranks' copies of a tensor differ: "first" takes rank 0's, and "strict"
            refuses. None accepts a difference only in tensors that the trainer is known to let drift.
        distributed: A process group whose ranks all make this call and share its work, or True for all ranks.
        timeout: The seconds to wait for a rank that has gone silent.
        progress: A function that is called with the bytes done and the bytes in all.
        optimizer: Carry Adam's state and the position of the run too, so that training can go on from the
            result.

    >>> report = npar.convert("examples/tiny-llama", "shards", to=npar.Neuron(tp=4, pp=2))
    >>> report.layout.tp, report.source.model_type, report.warnings
    (4, 'llama', [])
    """
    started = time.perf_counter()
    layout, limits = on_disk(to), make_limits(threads, max_memory, progress)

    if optimizer and (beside or merge_adapter is not None):
        raise LayoutError("an optimizer's state is not carried beside other files, or into a merged adapter")

    def opened(src: PathLike, dry_run: bool) -> tuple[Contents, Contents]:
        """The source, and what is to be written."""
        # The config that stays beside the weights decides whether they keep a padded vocabulary.
        staying = storage.join(os.fspath(dst), CONFIG)
        fallback = jsonfile.read(staying) if beside and storage.exists(staying) else None
        source = open_contents(
            src,
            config,
            fallback_config=fallback,
            drop=drop,
            extras_from=extras_from,
            source_kv_order=source_kv_order,
            replicas=replicas,
            optimizer=bool(optimizer),
            dequantize=dtype is not None,
        )
        quiet = team.watching(limits._replace(progress=None))
        if merge_adapter is not None:
            from neuronpar.checkpoint.lora.merge import merged  # only this needs NumPy

            source = settled(source, quiet)
            try:
                adapter = open_contents(merge_adapter, replicas=replicas)
            except NoConfig:  # a model's shards, which `merged` refuses as such
                adapter = open_contents(merge_adapter, fallback_config=source.model.config)
            adapter = settled(adapter, quiet)
            return source, less_one.for_layout(merged(source, adapter, dtype), layout)
        if not dry_run:
            prove(source := settled(source, quiet), quiet)
        return source, less_one.for_layout(for_target(source, layout, dtype), layout)

    target = Target(
        path=os.fspath(dst),
        layout=layout,
        overwrite=overwrite,
        keep_others=beside,
        keep_config=beside,
        resume=resume,
        dry_run=dry_run,
        fsync=fsync,
        limits=limits,
    )

    def at_hand() -> PathLike:
        """A Hub id is looked at first, so that what its headers refuse costs no download."""
        if optimizer or not (view := hub.view(src)):
            return src
        if dry_run:
            return view.path
        source, contents = opened(view.path, dry_run=True)
        write(contents, replace(target, dry_run=True, resume=False, overwrite=overwrite or resume), Team())
        return view.download(
            [*source.files, *(one for one in source.side_files.values() if isinstance(one, str))]
        )

    with for_files(distributed, timeout) as team:
        source, contents = team.run(lambda: opened(at_hand(), dry_run))
        written = write(contents, target, team)
    report = Conversion(
        source=summary(source),
        path=written.path,
        layout=layout,
        file_count=written.file_count,
        bytes=written.bytes,
        dry_run=dry_run,
        seconds=time.perf_counter() - started,
        resumed_files=written.resumed_files,
        replaced=written.replaced,
        left_out=dict(contents.left_out),
        notes=[*contents.notes, *written.notes],
        warnings=[*contents.warnings, *written.warnings],
    )
    warn(report.warnings)
    return report
