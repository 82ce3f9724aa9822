"""An opened checkpoint, in the one form that every job works from."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.formats import jsonfile, storage
from neuronpar.jobs import extras, manifest
from neuronpar.jobs.finding import PathLike, find
from neuronpar.layouts import Layout, scales
from neuronpar.layouts.base import Hints, require_choice, require_count
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.models import Model, Role
from neuronpar.models.config import CONFIG, ConfigLike, amended, load_config
from neuronpar.plan import Difference, Held, Limits, Shape, Source
from neuronpar.units import parse_size


class Inconsistent(CheckpointError):
    """The source contradicts itself, so nothing that was written from it is worth keeping."""


@dataclass(frozen=True)
class Weights:
    """Every logical tensor of a checkpoint and where its bytes are. Only headers have been read.

    The logical tensors are the model's, their FP8 scales, and the `extras` that are carried whole.
    """

    root: str
    model: Model
    layout: Layout
    held: Sequence[Held]
    spelling: Spelling
    head_copies: Sequence[Held] = ()  # of a tied model, until `settle_tie` has compared them
    extras: dict[str, Shape] = field(default_factory=dict)
    files: Sequence[str] = ()  # every file that holds any of its bytes
    side_folders: Sequence[str] = ()
    kv_order: str | None = None  # as the caller gave it
    left_out: dict[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = {name: param.shape for name, param in self.model.params.items()}
        if block := scales.block_of(self.model.config):
            shapes |= {
                name + scales.SUFFIX: scales.blocks(shapes[name], block)
                for name in self.scaled & shapes.keys()
            }
        return shapes | self.extras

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
        source = Source(self.shapes, (_unscaled(held) for held in self.held))
        if missing := source.missing():
            raise CheckpointError(
                f"{self.root} holds only part of {listing(missing)}; are files of some ranks missing?"
            )
        return source

    def stamp(self) -> str:
        """Changes when any of the weight files does."""
        stamps = zip(self.files, storage.map_io(storage.stamp, self.files), strict=True)
        return digest(os.fsencode(f"{path.removeprefix(self.root)} {stamp}") for path, stamp in stamps)

    def require_agreement(self, differences: Sequence[Difference]) -> None:
        """Raises for any copies of one tensor that were found to differ."""
        for difference in differences:
            raise Inconsistent(
                f"the copies of {plain(difference.name)} in {self.root} differ, first at {list(difference.index)}: "
                f"{difference.ours} against {difference.theirs}. The files may be from different steps or runs, or "
                "the replicas drifted apart in training"
            )

    def settle_tie(self, limits: Limits) -> Weights:
        """Compares a tied model's stored head with its embedding, and unties the model if they differ."""
        if not self.head_copies:
            return self
        embedding = self.model.embedding
        shapes = {embedding.name: embedding.shape}
        first = [held for held in self.held if held.pieces[0].name == embedding.name]
        shared = {_bytes_of(held) for held in first}
        copies = [held for held in self.head_copies if _bytes_of(held) not in shared]
        same_type = all(held.view.dtype is self.dtypes[embedding.name] for held in copies)
        if not copies or (same_type and not Source(shapes, [*first, *copies]).check_replicas(limits)):
            return replace(self, head_copies=())
        head = self.model.row(Role.HEAD).name
        warning = (
            f"the config ties {head} to {embedding.name}, but the stored tensors differ. Both are kept, and "
            "tie_word_embeddings is set to false"
        )
        return replace(
            self,
            model=Model(amended(self.model.config, tie_word_embeddings=False), with_head=True),
            held=[*self.held, *renamed(self.head_copies, head)],
            head_copies=(),
            warnings=[*self.warnings, warning],
        )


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


def renamed(held: Iterable[Held], name: str) -> list[Held]:
    """The same bytes as parts of another logical tensor."""
    return [one._replace(pieces=[piece._replace(name=name) for piece in one.pieces]) for one in held]


def _unscaled(held: Held) -> Held:
    return held._replace(view=held.view._replace(scale=None)) if held.view.scale else held


def _bytes_of(held: Held) -> tuple[Any, ...]:
    view = held.view
    return view.store.name, view.offset, view.dtype, view.strides, *held.pieces


def open_weights(
    source: PathLike,
    config: ConfigLike | None = None,
    *,
    fallback_config: ConfigLike | None = None,
    drop: Collection[str] = (),
    extras_from: PathLike | None = None,
    kv_order: str | None = None,
) -> Weights:
    """`config` replaces the checkpoint's own; `fallback_config` is used only if it has none."""
    require_choice("the source's kv_order", kv_order, (None, "tiled", "blocked", "mispaired"))
    layout, place, notes = find(source)
    own = storage.join(place.root, CONFIG)
    values, side_folders = None, [place.root]
    if config is None and storage.exists(own):
        values = jsonfile.read(own)
    elif (given := fallback_config if config is None else config) is not None:
        values, folder = load_config(given)
        side_folders += [folder] if folder else []
    if values is not None:
        scales.block_of(values)  # refuses packed formats by name, before their shapes can confuse a reader
    recorded, kept_aside = ({}, {}) if layout.holds_extras else manifest.read(place.root)
    opened = layout.read(place, Hints(values, recorded, kv_order))
    model, spelling = opened.model, Spelling.recalled(opened.model, recorded | opened.recorded)

    unclaimed = {name: [view] for name, view in kept_aside.items()} | opened.unclaimed
    if extras_from is not None:
        original = open_weights(extras_from)
        unclaimed = {
            held.name: [held.view] for held in original.held if held.name in original.extras
        } | unclaimed
        spelling = original.spelling
        notes.append(
            f"{len(original.extras)} tensors outside the language model are taken from {original.root}"
        )
    carried, dropped = extras.sort(unclaimed, model, spelling, [drop] if isinstance(drop, str) else drop)
    if _lost_prediction_layers(model, layout, carried, dropped):
        model = Model(amended(model.config, **{extras.PREDICTION_LAYERS: 0}), model.causal)
        notes.append(
            f"there are no multi-token prediction layers, so {extras.PREDICTION_LAYERS} is set to 0; "
            "--extras-from ORIGINAL restores them"
        )
    return Weights(
        root=place.root,
        model=model,
        layout=opened.layout,
        held=[*opened.held, *carried],
        head_copies=opened.head_copies,
        extras={held.name: held.view.shape for held in carried},
        spelling=spelling,
        files=list(
            dict.fromkeys(one.view.store.name for one in (*opened.held, *opened.head_copies, *carried))
        ),
        side_folders=side_folders,
        kv_order=kv_order,
        left_out=opened.left_out | dropped,
        notes=notes,
        warnings=opened.warnings,
    )


def _lost_prediction_layers(
    model: Model, layout: type[Layout], carried: Sequence[Held], dropped: Collection[str]
) -> bool:
    """Whether the config promises layers that were dropped, or that a trainer never had."""
    if not model.settings[extras.PREDICTION_LAYERS] or any(
        extras.is_prediction_layer(held.name, model) for held in carried
    ):
        return False
    return not layout.holds_extras or any(extras.is_prediction_layer(name, model) for name in dropped)
