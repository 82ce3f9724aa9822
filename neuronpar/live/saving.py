"""What saving with and without a process group share: the files to come, and who writes which."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple

from neuronpar import dtypes, storage
from neuronpar.checkpoint.blueprint import Blueprint, draw
from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.destination import Destination
from neuronpar.checkpoint.replicas import Policy, warning
from neuronpar.checkpoint.reports import Report
from neuronpar.checkpoint.weights import Weights
from neuronpar.dtypes import DType
from neuronpar.errors import LayoutError, SyncError, listing, plain
from neuronpar.layouts import Layout, Rank
from neuronpar.layouts.base import Drift
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.live import fingerprints
from neuronpar.live.fill import overflow_warning
from neuronpar.live.fingerprints import Cell
from neuronpar.live.tensor import Part
from neuronpar.models import Model, fp8
from neuronpar.models.config import amended
from neuronpar.plan import Frame, Limits, Shape, Source

_GENERATION = "generation_config.json"


@dataclass(frozen=True, kw_only=True)
class Saved(Report):
    path: str
    complete: bool  # whether the checkpoint is there; always so in a process group
    bytes: int  # that this rank wrote
    waiting_for: list[Rank] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class _Announced(Weights):
    """Weights of which only the types are known here, as their bytes are on other ranks."""

    types: Mapping[str, str]

    @cached_property
    def dtypes(self) -> dict[str, DType]:
        return {name: dtypes.parse(self.types[name]) for name in self.shapes}

    @cached_property
    def scaled(self) -> frozenset[str]:
        return frozenset(name for name in self.model.params if name + fp8.SUFFIX in self.types)


class Inventory(NamedTuple):
    """What one or several ranks have, as plain data."""

    types: dict[str, str]  # by logical tensor
    extras: dict[str, Shape]

    @classmethod
    def merged(cls, inventories: Iterable[Inventory]) -> Inventory:
        types: dict[str, str] = {}
        extras: dict[str, Shape] = {}
        for one in inventories:
            for name, dtype in one.types.items():
                if types.setdefault(name, dtype) != dtype:
                    raise LayoutError(f"parts of {plain(name)} are {types[name]}, and others are {dtype}")
            for name, shape in one.extras.items():
                if extras.setdefault(name, tuple(shape)) != tuple(shape):
                    raise LayoutError(f"{plain(name)} has the shapes {list(extras[name])} and {list(shape)}")
        return cls(types, extras)


@dataclass(frozen=True, kw_only=True)
class Save:
    """One rank's part in a save."""

    model: Model
    layout: Layout  # of the live tensors
    rank: Rank
    parts: Sequence[Part]
    shapes: Mapping[str, Shape]
    extras: dict[str, Shape]
    spelling: Spelling
    side_folders: Sequence[str]
    generation_config: bytes | None  # the live model's, for when no side folder has one
    dst: str
    to: Layout
    dtype: DType | None
    overwrite: bool
    fsync: bool
    check_replicas: bool
    replicas: Policy
    tolerated: Drift  # the tensors whose copies may differ between the ranks of the layout
    save_id: int | str | None
    limits: Limits

    @property
    def settings(self) -> dict[str, str]:
        """What all ranks must agree on."""
        sizes = [(param.name, param.shape) for param in self.model.params.values()]
        model = f"{self.model.family.model_type} of {sum(prod(shape) for _, shape in sizes):,} parameters"
        own = {"layout": self.layout, "to": self.to, "dtype": self.dtype, "save_id": self.save_id}
        if self.tolerated.names:
            own["tensors whose copies may differ"] = len(self.tolerated.names)
        return {"model": model} | {key: str(value) for key, value in own.items()}

    def inventory(self) -> Inventory:
        own = (Inventory({p.name: part.dtype.name for p in part.pieces}, {}) for part in self.parts)
        return Inventory.merged([*own, Inventory({}, self.extras)])

    def draw(self, inventory: Inventory) -> tuple[Blueprint, dict[str, Shape]]:
        """The files that `convert` would write, and the shapes of the logical tensors in them."""
        types, model = inventory.types, self.model
        if absent := [name for name in (*model.params, *inventory.extras) if name not in types]:
            raise self.incomplete(absent)
        # A loader believes the config, which may be from before the model was cast.
        actual = types[model.embedding.name]
        stale = [key for key in ("dtype", "torch_dtype") if model.config.get(key) not in (None, actual)]
        weights = _Announced(
            root=self.dst,
            layout=self.layout,
            held=(),
            model=Model(amended(model.config, **dict.fromkeys(stale, actual))) if stale else model,
            spelling=self.spelling,
            extras=inventory.extras,
            side_folders=self.side_folders,
            types=types,
        )
        if weights.scaled and self.dtype:
            raise LayoutError("FP8 weights are saved as they are; leave dtype out, and convert the result")
        blueprint = draw(Casting(weights, self.dtype), self.to)
        if self.generation_config and _GENERATION not in blueprint.copies:
            blueprint.files[_GENERATION] = Frame(self.generation_config)
        return blueprint, weights.shapes

    def incomplete(self, names: Sequence[str]) -> LayoutError:
        return LayoutError(
            f"the ranks that are saving do not hold all of {listing(names)}; every rank of {self.layout} "
            "must take part, each with its own Rank"
        )

    def destination(self, blueprint: Blueprint) -> Destination:
        names = [*blueprint.copies, *blueprint.files]
        return Destination(self.dst, names, blueprint.markers, overwrite=self.overwrite, flush=self.fsync)

    def prints(self, grid: fingerprints.Grid) -> list[fingerprints.Print]:
        """Of the tensors that have several copies."""
        names = {*grid.replicated(), *self.extras} if self.check_replicas else set()
        shapes = {name: shape for name, shape in self.shapes.items() if name in names}
        return fingerprints.take(shapes, [part.held() for part in self.parts], grid, self.limits, {})

    def write(self, source: Source, files: Mapping[str, Frame]) -> tuple[int, list[str]]:
        """Writes frames to their paths. Returns the bytes written, and warnings."""
        outputs = [(storage.sink(path, frame.size), frame) for path, frame in files.items()]
        outcome = source.write(outputs, self.limits, flush=self.fsync)
        return outcome.bytes_written, overflow_warning(outcome.overflowed)


def disagreement(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    return ", ".join(
        f"{key} {theirs.get(key)} against {ours[key]}" for key in ours if theirs.get(key) != ours[key]
    )


def differing(save: Save, taken: Mapping[str, Sequence[fingerprints.Print]]) -> list[str]:
    """The tensors whose copies differ. Raises unless all of them may."""
    drifted, model = fingerprints.add_up(taken.items())[1], save.model
    if refused := [one for one in drifted if one.name not in save.tolerated.names]:
        advice = "If they are of one step, replicas='first' saves rank 0's copy"
        if model.head is model.embedding and any(one.name == model.embedding.name for one in refused):
            advice = "If the head is meant to differ from the embedding, set tie_word_embeddings=False in the config"
        raise SyncError(
            f"nothing was saved, as replicas have drifted apart or are from different steps: {listing(refused, 4)}. "
            + advice
        )
    return [one.name for one in drifted]


def drift_warning(save: Save, names: Sequence[str]) -> list[str]:
    return [warning(names, save.tolerated.cause)] if names else []


def first_holders(holdings: Sequence[Sequence[Cell]], names: Collection[str]) -> list[list[Cell]]:
    """The holdings, as if only the earliest rank that has a box of one of those tensors held it."""
    holder: dict[Cell, int] = {}
    return [
        [box for box in boxes if box.name not in names or holder.setdefault(box, rank) == rank]
        for rank, boxes in enumerate(holdings)
    ]


class Division(NamedTuple):
    writers: dict[str, int]  # by file
    shared: set[str]  # the files whose writer needs other ranks' pieces


def divide(blueprint: Blueprint, holdings: Sequence[Sequence[Cell]], shapes: Mapping[str, Shape]) -> Division:
    """Gives each file to the least busy of the ranks that hold all of it, or of all ranks if none does."""
    holders: dict[str, dict[Cell, set[int]]] = {}
    for rank, boxes in enumerate(holdings):
        for box in boxes:
            holders.setdefault(box.name, {}).setdefault(box, set()).add(rank)
    division, load, everyone = Division({}, set()), [0] * len(holdings), set(range(len(holdings)))
    for name, frame in blueprint.files.items():
        if not frame.slots:
            continue
        able = set(everyone)
        for box in fingerprints.boxes_of(
            (piece for slot in frame.slots for piece in slot.entry.pieces), shapes
        ):
            known = holders.get(box.name, {})
            able &= known.get(box) or {r for other in known if _contains(other, box) for r in known[other]}
            if not able:
                division.shared.add(name)
                break
        writer = division.writers[name] = min(able or everyone, key=lambda rank: (load[rank], rank))
        load[writer] += sum(prod(slot.entry.shape) for slot in frame.slots)
    return division


def _contains(outer: Cell, inner: Cell) -> bool:
    axes = zip(outer.offset, outer.extent, inner.offset, inner.extent, strict=True)
    return all(start <= first and first + count <= start + size for start, size, first, count in axes)
