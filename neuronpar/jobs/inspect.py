"""Describing a checkpoint from its headers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from neuronpar.checkpoint import optimizer
from neuronpar.checkpoint.find import PathLike, find, find_trained
from neuronpar.checkpoint.fingerprints import fingerprints
from neuronpar.checkpoint.identity import digest
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.replicas import require_agreement, settled
from neuronpar.checkpoint.reports import Report
from neuronpar.errors import CheckpointError, ReadFailure, warn
from neuronpar.layouts import LAYOUTS, Layout
from neuronpar.layouts.contents import Contents, Policy
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.training import ESSENTIAL, Training
from neuronpar.models import Model, quantization
from neuronpar.models.companions import MASTER, MOMENTS
from neuronpar.models.config import ConfigLike
from neuronpar.models.roles import BY_HEADS
from neuronpar.plan import Shape
from neuronpar.plan.budget import make_limits


class TensorInfo(NamedTuple):
    dtype: str
    shape: Shape
    fingerprint: str | None = None  # 16 hexadecimal digits


class OptimizerInfo(NamedTuple):
    form: str
    step: int
    states: list[str]  # what `open_checkpoint` takes as its `state`
    groups: list[dict[str, Any]]  # the settings of each, and how many `tensors` it has
    iteration: int
    samples: int | None


@dataclass(frozen=True, kw_only=True)
class Inspection(Report):
    path: str
    layout: Layout
    model_type: str
    dimensions: dict[str, int]
    tied: bool
    parameters: int
    tensor_count: int
    file_count: int
    bytes: int  # of one copy of every tensor: the disk that a Hugging Face output needs
    bytes_by_dtype: dict[str, int]
    works: dict[str, dict[str, list[int]]]  # by layout, the values that each kind of parallelism can have
    tensors: dict[str, TensorInfo] | None = None
    fingerprint: str | None = None
    optimizer: OptimizerInfo | None = None


def inspect(
    path: PathLike,
    config: ConfigLike | None = None,
    *,
    fingerprint: bool = False,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
    threads: int | None = None,
) -> Inspection:
    """Describes a checkpoint in any layout. Only headers are read, unless `fingerprint` is asked for."""
    opened = partial(
        open_contents,
        config=config,
        drop=drop,
        source_kv_order=source_kv_order,
        replicas=replicas,
        optimizer=None,
    )
    contents = opened(path)
    try:
        found = optimizer.read(contents, tensors=False)
        if (
            not found
            and OPTIMIZER in contents.left_out.values()
            and (other := find_trained(path)) != find(path)
        ):
            found = optimizer.read(opened(other), tensors=False)
    except ReadFailure:
        raise
    except CheckpointError as error:
        found, contents = None, contents.said(notes=[f"the optimizer's state cannot be carried: {error}"])
    prints: dict[str, int] = {}
    if fingerprint:
        limits = make_limits(threads)
        contents = settled(contents, limits)
        require_agreement(contents, contents.source.check_replicas(limits))
        prints = fingerprints(contents, limits)
    tensors = {
        name: TensorInfo(
            contents.dtypes[name].name, shape, f"{prints.get(name, 0):016x}" if fingerprint else None
        )
        for name, shape in contents.model.shapes.items()
    }
    warn(contents.warnings)
    report = summary(contents, tensors, _combined(tensors) if fingerprint else None)
    return replace(report, optimizer=found and _described(found[0]))


def _described(run: Training) -> OptimizerInfo:
    groups = [{**{key: own[key] for key in ESSENTIAL}, "tensors": len(names)} for own, names in run.groups]
    states = [*MOMENTS, MASTER] if run.masters else [*MOMENTS]
    return OptimizerInfo(run.form, run.step, states, groups, run.iteration, run.samples)


def _combined(tensors: Mapping[str, TensorInfo]) -> str:
    """A model's fingerprint, as docs/fingerprint.md specifies it."""
    lines = (
        f"{name} {t.dtype} {'x'.join(map(str, t.shape))} {t.fingerprint}\n"
        for name, t in sorted(tensors.items())
    )
    return digest(line.encode(errors="surrogatepass") for line in lines)[:16]


def summary(
    contents: Contents, tensors: dict[str, TensorInfo] | None = None, fingerprint: str | None = None
) -> Inspection:
    run, contents = contents.training, contents.weights
    model, by_dtype = contents.model, Counter[str]()
    for name, dtype in contents.dtypes.items():
        by_dtype[dtype.name] += prod(model.shapes[name]) * dtype.size
    return Inspection(
        path=contents.root,
        layout=contents.layout,
        model_type=model.model_type,
        dimensions=_dimensions(model),
        tied=model.tied_head,
        parameters=sum(
            prod(shape) for name, shape in model.shapes.items() if not quantization.is_scale(name)
        ),
        tensor_count=len(model.shapes),
        file_count=len(contents.files),
        bytes=by_dtype.total(),
        bytes_by_dtype=dict(by_dtype.most_common()),
        works={name: sizes for name, layout in LAYOUTS.items() if (sizes := layout.sizes(model))},
        tensors=tensors,
        fingerprint=fingerprint,
        optimizer=_described(run) if run else None,
        left_out=dict(contents.left_out),
        notes=list(contents.notes),
        warnings=list(contents.warnings),
    )


def _dimensions(model: Model) -> dict[str, int]:
    if not model.has_table:
        return {"rank": model.config.get("r", 0)} if model.is_adapter else {}
    attention = {"heads": model.heads, "kv_heads": model.kv_heads} if model.roles & BY_HEADS else {}
    hidden = model.embedding.shape[1]
    return {
        "layers": model.layers,
        "hidden": hidden,
        **attention,
        "vocab": model.vocab,
        "experts": model.experts,
    }
