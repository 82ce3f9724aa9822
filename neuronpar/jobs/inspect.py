"""Describing a checkpoint from its headers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.contents import Contents, digest, make_limits
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.replicas import Policy
from neuronpar.checkpoint.reports import Report, warn
from neuronpar.checkpoint.weights import Weights
from neuronpar.layouts import LAYOUTS, Layout
from neuronpar.models import Model, fp8
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Shape


class TensorInfo(NamedTuple):
    dtype: str
    shape: Shape
    fingerprint: str | None = None  # 16 hexadecimal digits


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
    weights = open_contents(path, config, drop=drop, kv_order=source_kv_order, replicas=replicas)
    prints: dict[str, int] = {}
    if fingerprint:
        limits = make_limits(threads)
        weights = weights.settled(limits)
        weights.require_agreement(weights.source.check_replicas(limits))
        prints = weights.source.fingerprints(limits)
    tensors = {
        name: TensorInfo(
            weights.dtypes[name].name, shape, f"{prints.get(name, 0):016x}" if fingerprint else None
        )
        for name, shape in weights.shapes.items()
    }
    warn(weights.warnings)
    return summary(weights, tensors, _combined(tensors) if fingerprint else None)


def _combined(tensors: Mapping[str, TensorInfo]) -> str:
    """A model's fingerprint, as docs/fingerprint.md specifies it."""
    lines = (
        f"{name} {t.dtype} {'x'.join(map(str, t.shape))} {t.fingerprint}\n"
        for name, t in sorted(tensors.items())
    )
    return digest(line.encode(errors="surrogatepass") for line in lines)[:16]


def summary(
    weights: Contents, tensors: dict[str, TensorInfo] | None = None, fingerprint: str | None = None
) -> Inspection:
    model = weights.model if isinstance(weights, Weights) else None
    by_dtype = Casting(weights).bytes_by_dtype()
    return Inspection(
        path=weights.root,
        layout=weights.layout,
        model_type=model.family.model_type if model else "lora",
        dimensions=_dimensions(model) if model else {"rank": weights.config.get("r", 0)},
        tied=model is not None and model.head is model.embedding,
        parameters=sum(
            prod(shape) for name, shape in weights.shapes.items() if not name.endswith(fp8.SUFFIX)
        ),
        tensor_count=len(weights.shapes),
        file_count=len(weights.files),
        bytes=sum(by_dtype.values()),
        bytes_by_dtype=by_dtype,
        works={layout.name: sizes for layout in LAYOUTS if model and (sizes := layout.sizes(model))},
        tensors=tensors,
        fingerprint=fingerprint,
        left_out=weights.left_out,
        notes=list(weights.notes),
        warnings=list(weights.warnings),
    )


def _dimensions(model: Model) -> dict[str, int]:
    return {
        "layers": model.layers,
        "hidden": model.settings.size("hidden_size"),
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "vocab": model.vocab,
        "experts": model.experts,
    }
