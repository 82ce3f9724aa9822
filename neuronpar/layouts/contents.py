"""An opened checkpoint, or the ranks' memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from neuronpar.dtypes import FLOAT32, DType
from neuronpar.errors import CheckpointError, LayoutError, listing, plain
from neuronpar.layouts.base import Layout
from neuronpar.layouts.share import Share
from neuronpar.layouts.training import Training
from neuronpar.models import Model
from neuronpar.models.companions import MASTER, STATES
from neuronpar.models.config import amended
from neuronpar.plan import Entry, Held, Piece, Source, Tensor, View
from neuronpar.plan.boxes import Box
from neuronpar.plan.stores import Store

# Which copies of a tensor may differ: any with "first", none with "strict", and with None those of the `Drift`.
Policy = Literal["first", "strict"] | None


class Drift(NamedTuple):
    """The logical tensors whose copies a trainer is known to let drift apart, and why."""

    names: Collection[str] = ()
    cause: str = ""

    def with_state(self) -> Drift:
        """A copy that is trained apart has its own state too."""
        suffixes = ("", *(state.suffix for state in STATES.values()))
        return Drift({name + suffix for name in self.names for suffix in suffixes}, self.cause)


NO_DRIFT = Drift()
Trained = tuple[Training, list[Held]]
# Reads the optimizer that is saved with some contents, if any, and with True also finds the bytes of its state.
ReadTraining = Callable[["Contents", bool], Trained | None]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """A model's logical tensors, and where their bytes are. No weight has been read."""

    model: Model
    layout: Layout
    held: Sequence[Held] = ()
    share: Share | None = None  # what the caller asked for, if `held` may lack the rest
    # A tied model's second copies of the embedding, which may turn out to differ from it.
    head_copies: Sequence[Held] = ()
    cast_to: DType | None = None
    types: Mapping[str, DType] = field(default_factory=dict)  # of the tensors that `held` does not give one
    # For the norms that the source holds less one: by the store that has their plain values, the stored bytes.
    less_one: Mapping[Store, View] = field(default_factory=dict)
    training: Training | None = None  # if the optimizer was asked for; its tensors are the model's `states`
    read_training: ReadTraining | None = None  # from a layout's reader
    # LoRA factors that were stored among the weights: kept apart, or else folded in, for each file that had some.
    adapter: Contents | None = None
    folded: Sequence[Contents] = ()

    # In the ranks' memory: for each box of a logical tensor, a rank that holds it. A layout may cut its files alike.
    holders: Mapping[str, Mapping[Box, int]] = field(default_factory=dict)

    root: str = ""
    files: Sequence[str] = ()  # every file that holds any of the bytes
    side_files: Mapping[str, str | bytes] = field(default_factory=dict)  # by name: a path, or the content
    told: Mapping[str, Any] = field(default_factory=dict)  # what the caller said of the layout
    drift: Drift = NO_DRIFT
    replicas: Policy = None

    left_out: Mapping[str, str] = field(default_factory=dict)  # name: reason
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @property
    def config(self) -> Mapping[str, Any]:
        """After a cast it states the type, under the keys of both transformers 4 and 5."""
        config = self.model.config
        if self.cast_to is None or "model_type" not in config:
            return config
        return amended(
            config, dtype=self.cast_to.name, torch_dtype=self.cast_to.name, quantization_config=None
        )

    @cached_property
    def dtypes(self) -> dict[str, DType]:
        """The type that each logical tensor is delivered in. The files decide, whatever the config says."""
        stored: dict[str, DType] = {}
        for held in self.held:
            for piece in held.pieces:
                if stored.setdefault(piece.name, held.view.dtype) is not held.view.dtype:
                    raise CheckpointError(
                        f"{plain(held.name)} is {held.view.dtype}, but other parts of {plain(piece.name)} are "
                        f"{stored[piece.name]}. Are the files from different runs?"
                    )
        stored.update(self.types)
        return {name: stored[name] for name in self.model.shapes if name in stored}

    @cached_property
    def scaled(self) -> frozenset[str]:
        """The logical tensors that are stored as FP8 with scales."""
        return frozenset(piece.name for held in self.held if held.view.scale for piece in held.pieces)

    @cached_property
    def source(self) -> Source:
        """Without a cast it has the stored bits, so FP8 weights and their scales are separate tensors."""
        source = Source(self.model.shapes, self.held if self.cast_to else map(_unscaled, self.held))
        if not self.share and (missing := source.missing()):
            raise CheckpointError(
                f"{self.root} holds only part of {listing(missing)}; are some ranks' files missing?"
            )
        return source

    def entries(self, tensor: Tensor) -> list[Entry]:
        """What is delivered for a stored tensor: itself, and then its companions."""
        name, dtypes = tensor.pieces[0].name, self.dtypes
        for piece in tensor.pieces:
            if dtypes[piece.name] is not dtypes[name]:
                raise LayoutError(
                    f"{tensor.name} joins {name} ({dtypes[name]}) and {piece.name} ({dtypes[piece.name]}); choose "
                    "one type for them with --dtype"
                )
        entries = [Entry(tensor.name, dtypes[name], tensor.shape, tensor.pieces)]
        for companion in self.model.companions.get(name, ()):
            entries += self.entries(companion.follow(tensor, self.model.shapes))
        return entries

    def has_state(self, kind: str, entry: Entry | Tensor) -> bool:
        having = self.model.states.get(kind, ())
        return any(piece.name in having for piece in entry.pieces)

    def state(self, kind: str, entry: Entry) -> Entry:
        """One state of a stored weight. Where there is none, a moment is zero and a master is the weight."""
        having, suffix, pieces = self.model.states.get(kind, ()), STATES[kind].suffix, []
        for piece in entry.pieces:
            if piece.name in having:
                pieces.append(Piece(piece.name + suffix, *piece[1:]))
            else:
                pieces.append(piece if kind == MASTER else self.zeros(piece))
        types = {self.dtypes[piece.name] for piece in pieces if piece.name.endswith(suffix)}
        return Entry(entry.name + suffix, types.pop() if len(types) == 1 else FLOAT32, entry.shape, pieces)

    def zeros(self, piece: Piece) -> Piece:
        """Padding in the place of a piece."""
        return piece._replace(offset=self.model.shapes[piece.name])

    @property
    def weights(self) -> Contents:
        """Without the optimizer."""
        if not self.training:
            return self
        return replace(self, model=self.model.having(states={}), training=None)

    def said(
        self, *, left_out: Mapping[str, str] = {}, notes: Iterable[str] = (), warnings: Iterable[str] = ()
    ) -> Contents:
        """With more to report."""
        return replace(
            self,
            left_out={**self.left_out, **left_out},
            notes=[*self.notes, *notes],
            warnings=[*self.warnings, *warnings],
        )


def _unscaled(held: Held) -> Held:
    return held._replace(view=held.view._replace(scale=None)) if held.view.scale else held


def files_of(held: Iterable[Held]) -> Iterator[str]:
    return (one.view.store.name for one in held if not getattr(one.view.store, "computed", False))


def renamed(held: Iterable[Held], name: str) -> list[Held]:
    """The same bytes as parts of another logical tensor."""
    return [one._replace(pieces=[piece._replace(name=name) for piece in one.pieces]) for one in held]


def without(held: Iterable[Held], names: Collection[str]) -> list[Held]:
    """Less the pieces of those logical tensors."""
    kept = (one._replace(pieces=[piece for piece in one.pieces if piece.name not in names]) for one in held)
    return [one for one in kept if one.pieces]
