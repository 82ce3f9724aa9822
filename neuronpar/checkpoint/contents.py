"""What the file jobs need of anything that has been opened, be it a model or an adapter."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isfinite
from typing import Any, ClassVar, TypeVar

from neuronpar import storage
from neuronpar.checkpoint import replicas
from neuronpar.checkpoint.replicas import Policy
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, Inconsistent, listing, plain
from neuronpar.layouts import Layout
from neuronpar.layouts.base import NO_DRIFT, Drift, EntriesOf, Output, require_count
from neuronpar.models import fp8
from neuronpar.plan import Difference, Held, Limits, Shape, Source, Tensor
from neuronpar.units import parse_size

_Self = TypeVar("_Self", bound="Contents")


@dataclass(frozen=True, kw_only=True)
class Contents(ABC):
    """Logical tensors and where their bytes are. Only headers have been read."""

    root: str
    layout: Layout
    held: Sequence[Held]
    extras: dict[str, Shape] = field(default_factory=dict)  # logical tensors that no table describes
    files: Sequence[str] = ()  # every file that holds any of the bytes
    side_folders: Sequence[str] = ()
    kv_order: str | None = None  # as the caller gave it
    drift: Drift = NO_DRIFT
    replicas: Policy = None
    left_out: dict[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    config_name: ClassVar[str]

    @property
    @abstractmethod
    def config(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def config_after_cast(self, dtype: DType) -> Mapping[str, Any]: ...

    @property
    @abstractmethod
    def shapes(self) -> dict[str, Shape]: ...

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """As a Hugging Face folder would store them."""

    @abstractmethod
    def output(self, layout: Layout, typing: EntriesOf) -> Output:
        """The files in another layout, or LayoutError."""

    @abstractmethod
    def replaces(self, layout: Layout) -> Sequence[str]:
        """The patterns of the names that an earlier `output` in that layout may have left in a folder."""

    def keeps_type(self, name: str) -> bool:
        """Whether a cast spares a tensor: scales are not weights, and routing corrections are too fine."""
        return name.endswith(("_scale", fp8.SUFFIX, "e_score_correction_bias"))

    def settled(self: _Self, limits: Limits) -> _Self:
        """Reads the copies that are allowed to differ, and keeps the first of those that do."""
        tolerated = self._tolerated()
        if not tolerated:
            return self
        differing = [found.name for found in self.source.select(tolerated).check_replicas(limits)]
        largest = replicas.largest_differences(self.source, differing, limits)
        cause = self.drift.cause
        if self.replicas is None:  # drift is gradual, and does not explain a NaN in one copy
            differing = [name for name in differing if isfinite(largest[name])]
        elif not set(differing) <= set(self.drift.names):
            cause = "--replicas first asks for that, though the files may be from different steps"
        if not differing:
            return self
        return replace(
            self,
            held=replicas.first_copies(self.held, {name: self.shapes[name] for name in differing}),
            warnings=[*self.warnings, replicas.warning(differing, cause, largest)],
        )

    def _tolerated(self) -> list[str]:
        if self.replicas == "first":
            return list(self.shapes)
        if self.replicas == "strict":
            return []
        return [name for name in self.shapes if name in self.drift.names]

    @cached_property
    def dtypes(self) -> dict[str, DType]:
        """As stored. The files decide, whatever the config says."""
        dtypes: dict[str, DType] = {}
        for held in self.held:
            for piece in held.pieces:
                if dtypes.setdefault(piece.name, held.view.dtype) is not held.view.dtype:
                    raise CheckpointError(
                        f"{plain(held.name)} is {held.view.dtype}, but other parts of {plain(piece.name)} are "
                        f"{dtypes[piece.name]}. Are the files from different runs?"
                    )
        return dtypes

    @cached_property
    def scaled(self) -> frozenset[str]:
        """The logical tensors that are block-scaled FP8."""
        return frozenset(piece.name for held in self.held if held.view.scale for piece in held.pieces)

    @cached_property
    def source(self) -> Source:
        """The stored bits: FP8 weights and their scales are separate tensors."""
        source = Source(self.shapes, map(_unscaled, self.held) if self.scaled else self.held)
        if missing := source.missing():
            raise CheckpointError(
                f"{self.root} holds only part of {listing(missing)}; are some ranks' files missing?"
            )
        return source

    def stamp(self) -> str:
        """Changes when any of the weight files does."""
        stamps = zip(self.files, storage.map_io(storage.stamp, self.files), strict=True)
        return digest(os.fsencode(f"{path.removeprefix(self.root)} {stamp}") for path, stamp in stamps)

    def require_agreement(self, differences: Sequence[Difference]) -> None:
        """Raises for any copies of one tensor that were found to differ."""
        if not differences:
            return
        name, index, _, ours, theirs = differences[0]
        if self.replicas == "strict" and name in self.drift.names:
            why = f"{self.drift.cause}. Without --replicas strict, rank 0's copy is taken"
        else:
            why = "The files may be from different steps or runs, or the replicas drifted apart in training"
            if self.kv_order:
                why += f", or the source's KV order is not {self.kv_order}"
            why += (
                ". If they are of one step, --replicas first (replicas='first' in Python) takes rank 0's copy"
            )
        raise Inconsistent(
            f"the copies of {plain(name)} in {self.root} differ, first at {list(index)}: {ours} against "
            f"{theirs}. {why}"
        )


def _unscaled(held: Held) -> Held:
    return held._replace(view=held.view._replace(scale=None)) if held.view.scale else held


def files_of(held: Iterable[Held]) -> list[str]:
    return list(dict.fromkeys(one.view.store.name for one in held))


def renamed(held: Iterable[Held], name: str) -> list[Held]:
    """The same bytes as parts of another logical tensor."""
    return [one._replace(pieces=[piece._replace(name=name) for piece in one.pieces]) for one in held]


def digest(parts: Iterable[bytes]) -> str:
    import hashlib

    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def make_limits(
    threads: int | None = None,
    max_memory: int | str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Limits:
    if threads is not None:
        require_count("threads", threads)
    return Limits(
        threads=threads, max_memory=None if max_memory is None else parse_size(max_memory), progress=progress
    )
