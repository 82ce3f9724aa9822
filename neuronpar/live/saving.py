"""What saving with and without a process group share: the files to come, and who writes which."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from neuronpar import dtypes
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.optimizer import for_target, having
from neuronpar.checkpoint.replicas import warning
from neuronpar.checkpoint.reports import Report
from neuronpar.checkpoint.write import Target
from neuronpar.dtypes import DType
from neuronpar.errors import LayoutError, SyncError, listing, plain
from neuronpar.layouts import Layout, Rank
from neuronpar.layouts.contents import NO_DRIFT, Contents, Drift, Policy
from neuronpar.layouts.optimizer import adam
from neuronpar.layouts.training import Group, Training
from neuronpar.live import fingerprints
from neuronpar.live.fingerprints import Cell
from neuronpar.live.tensor import Part
from neuronpar.models import Model, quantization
from neuronpar.models.config import DTYPE_KEYS, amended
from neuronpar.plan import Shape
from neuronpar.plan.boxes import Box

_MOST_GATHERING = 32


@dataclass(frozen=True, kw_only=True)
class Saved(Report):
    """What `save_shard` did on one rank.

    Fields:
        path: The destination.
        complete: Whether the whole checkpoint is there. In a process group it always is.
        bytes: The bytes that this rank wrote.
        waiting_for: The ranks that have yet to save their part.
    """

    path: str
    complete: bool
    bytes: int
    waiting_for: list[Rank] = field(default_factory=list)


class Inventory(NamedTuple):
    """What one or several ranks have, as plain data."""

    types: dict[str, str]  # by logical tensor
    extras: dict[str, Shape]
    groups: Sequence[Group] = ()  # of the optimizer
    steps: Mapping[str, int] = {}

    @classmethod
    def merged(cls, inventories: Iterable[Inventory]) -> Inventory:
        types: dict[str, str] = {}
        extras: dict[str, Shape] = {}
        groups: dict[tuple[int, str], Group] = {}
        steps: dict[str, int] = {}
        for one in inventories:
            for index, (stated, names) in enumerate(one.groups):
                settings = adam.settings(stated, "a rank's optimizer")
                known = groups.get((index, repr(settings)), Group(settings, []))
                groups[index, repr(settings)] = Group(settings, list(dict.fromkeys([*known.names, *names])))
            for name, step in one.steps.items():
                if steps.setdefault(name, step) != step:
                    raise SyncError(
                        f"the ranks' optimizers are at the steps {steps[name]} and {step} for {plain(name)}"
                    )
            for name, dtype in one.types.items():
                if types.setdefault(name, dtype) != dtype:
                    raise LayoutError(f"parts of {plain(name)} are {types[name]}, and others are {dtype}")
            for name, shape in one.extras.items():
                if extras.setdefault(name, tuple(shape)) != tuple(shape):
                    raise LayoutError(f"{plain(name)} has the shapes {list(extras[name])} and {list(shape)}")
        return cls(types, extras, list(groups.values()), steps)


@dataclass(frozen=True, kw_only=True)
class Save:
    """One rank's part in a save."""

    model: Model  # as this rank's tensors show it
    layout: Layout  # of the live tensors
    rank: Rank
    parts: Sequence[Part]
    target: Target
    side_files: Mapping[str, str | bytes]
    empty: Mapping[str, DType] = field(default_factory=dict)  # the types of the tensors with no elements
    dtype: DType | None = None
    check_replicas: bool = True
    replicas: Policy = None
    tolerated: Drift = NO_DRIFT  # the tensors whose copies may differ between the ranks of the layout
    save_id: int | str | None = None
    writers: int | None = None  # how many of the ranks may write files that need others' tensors
    groups: Sequence[Group] = ()  # of an optimizer, whose moments are then among the parts
    steps: Mapping[str, int] = field(default_factory=dict)
    kept: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)  # as a `Training` has its files

    @property
    def settings(self) -> dict[str, str]:
        """What all ranks must agree on."""
        count = sum(prod(param.shape) for param in self.model.params.values())
        model = f"{self.model.model_type} of {count:,} parameters"
        own = {"layout": self.layout, "to": self.target.layout, "dtype": self.dtype, "save_id": self.save_id}
        if self.groups:
            own["optimizer"] = "given"
        if self.tolerated.names and not self.model.is_adapter:  # whose names are a stage's own
            own["tensors whose copies may differ"] = len(self.tolerated.names)
        return {"model": model} | {key: str(value) for key, value in own.items()}

    def tolerates(self, name: str) -> bool:
        """A rank knows only its own stage's tensors of an adapter, and judges the others' alike."""
        unknown = self.model.is_adapter and name not in self.model.extras
        return name in self.tolerated.names or bool(unknown and self.tolerated.cause)

    def inventory(self) -> Inventory:
        own = (Inventory({p.name: part.dtype.name for p in part.pieces}, {}) for part in self.parts)
        # No rank has any part of an empty tensor.
        empty = {name: dtype.name for name, dtype in self.empty.items()}
        return Inventory.merged([*own, Inventory(empty, dict(self.model.extras), self.groups, self.steps)])

    def contents(self, inventory: Inventory) -> Contents:
        """The model that the ranks have between them, with its types but not yet its bytes."""
        types = {name: dtypes.parse(dtype) for name, dtype in inventory.types.items()}
        model = self.model.having(extras=inventory.extras, companions={}, states={})
        if absent := [name for name in model.shapes if name not in types]:
            raise self.incomplete(absent)
        if scaled := [name for name in model.shapes if quantization.scale_name(name) in types]:
            if self.dtype:
                raise LayoutError(
                    "FP8 weights are saved as they are; leave dtype out, and convert the result"
                )
            if model.has_table and (scales := quantization.block_scales(model.config)):
                model = model.accompanied(scales, [name for name in scaled if name in model.params])
        # A loader believes the config, which may be from before the model was cast.
        floats = (types[name].name for name in model.shapes if types[name].castable and types[name].size > 1)
        if actual := next(floats, None):
            stale = [key for key in DTYPE_KEYS if model.config.get(key) not in (None, actual)]
            model = model.having(config=amended(model.config, **dict.fromkeys(stale, actual)))
        run = None
        if self.groups:
            model = model.having(states=having(types, model.shapes))
            run = Training.counted(
                inventory.groups,
                inventory.steps,
                form="a live optimizer",
                in_order=self.layout.by_name,
                files=self.kept,
            )
        contents = Contents(
            model=model, layout=self.layout, types=types, side_files=self.side_files, training=run
        )
        return for_target(contents, self.target.layout, self.dtype)

    def incomplete(self, names: Sequence[str]) -> LayoutError:
        return LayoutError(
            f"the ranks that are saving do not hold all of {listing(names)}; every rank that has a part of the "
            f"model in the layout {self.layout} must take part, each with its own tensors and Rank"
        )

    def prints(self, grid: fingerprints.Grid) -> list[fingerprints.Print]:
        """Of the tensors that have several copies."""
        names = set(grid.replicated()) if self.check_replicas else set()
        if self.check_replicas and self.model.has_table:  # other ranks' extras may not be in the grid
            names.update(self.model.extras)
        shapes = {name: shape for name, shape in self.model.shapes.items() if name in names}
        return fingerprints.take(shapes, [part.held() for part in self.parts], grid, self.target.limits, {})


def disagreement(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    return ", ".join(
        f"{key} {theirs.get(key)} against {ours.get(key)}"
        for key in {**ours, **theirs}
        if theirs.get(key) != ours.get(key)
    )


def differing(save: Save, taken: Mapping[str, Sequence[fingerprints.Print]]) -> list[str]:
    """The tensors whose copies differ. Raises unless all of them may."""
    drifted, model = fingerprints.add_up(taken.items())[1], save.model
    if refused := [one for one in drifted if not save.tolerates(one.name)]:
        advice = "If they are of one step, replicas='first' saves rank 0's copy"
        if model.tied_head and any(one.name == model.embedding.name for one in refused):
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


def holders(holdings: Sequence[Sequence[Cell]]) -> dict[str, dict[Box, int]]:
    """For each box of each tensor, one of the ranks that have it. Replicas take turns."""
    every: dict[Cell, list[int]] = {}
    for rank, boxes in enumerate(holdings):
        for box in boxes:
            every.setdefault(box, []).append(rank)
    found: dict[str, dict[Box, int]] = {}
    for turn, (box, ranks) in enumerate(every.items()):
        found.setdefault(box.name, {})[box.offset, box.extent] = ranks[turn % len(ranks)]
    return found


class Division(NamedTuple):
    writers: dict[str, int]  # by file
    shared: set[str]  # the files whose writer needs other ranks' pieces


def divide(
    blueprint: Blueprint,
    holdings: Sequence[Sequence[Cell]],
    shapes: Mapping[str, Shape],
    writers: int | None = None,
) -> Division:
    """Gives each file to the least busy of the ranks that hold all of it, or if none does of the first `writers`.

    By default those are spread over the ranks, and few, since each takes a thread on every rank that it reads from.
    """
    ranks = range(len(holdings))
    gathering = ranks[:writers] if writers else ranks[:: -(-len(ranks) // _MOST_GATHERING)]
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
        writer = division.writers[name] = min(able or gathering, key=lambda rank: (load[rank], rank))
        load[writer] += sum(prod(slot.entry.shape) for slot in frame.slots)
    return division


def _contains(outer: Cell, inner: Cell) -> bool:
    axes = zip(outer.offset, outer.extent, inner.offset, inner.extent, strict=True)
    return all(start <= first and first + count <= start + size for start, size, first, count in axes)
