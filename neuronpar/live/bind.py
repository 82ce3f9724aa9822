"""Matching a rank's live tensors with those that its layout expects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy

from neuronpar.errors import CheckpointError, LayoutError, listing
from neuronpar.layouts import HuggingFace, Layout, Rank, as_layout
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.live import aliasing, dtensor
from neuronpar.live.state_dict import Home, State, matcher, meaning, own_config, places, require_same_meaning
from neuronpar.live.tensor import Part, await_devices, is_meta
from neuronpar.models import Model, fp8
from neuronpar.ops.tensors import framework_of
from neuronpar.plan import Shape, Tensor, whole

_LISTED = 50  # names of each kind in an error


def position(layout: Layout | str | None, rank: Rank | None, model: Model | None) -> tuple[Layout, Rank]:
    """Checks a caller's layout and rank. Without them, it holds a whole Hugging Face model or DTensors."""
    layout = HuggingFace() if layout is None else as_layout(layout)
    if model is not None:
        layout.check(model)
    elif not isinstance(layout, HuggingFace):
        raise TypeError(f"the layout {layout} needs the model's config; pass config=")
    if rank is None:
        if model is not None and len(layout.ranks(model)) > 1:
            raise TypeError(f"the layout {layout} has several ranks; say which this is, as in Rank(tp=0)")
        rank = Rank()
    layout.check_rank(rank)
    return layout, rank


class Binding:
    """What one rank holds of a model. `bind` finds its tensors, and may be called again when they move.

    Tensors outside the model's table are `extras`, logical tensors of their own. A checkpoint's are given
    as `offered`. Otherwise they are what a Hugging Face model has besides, or a sharded one's buffers:
    nothing says how an unknown parameter of a sharded model is cut.
    """

    def __init__(
        self,
        model: Model | None,
        layout: Layout | str | None,
        rank: Rank | None,
        *,
        written: bool,
        ignore: Collection[str] = (),
        offered: Mapping[str, Shape] | None = None,
    ) -> None:
        self.model = model
        self.layout, self.rank = position(layout, rank, model)
        self.spelling = model and Spelling.usual(model)
        self.parts: list[Part] = []  # tied names have one between them
        self.shapes: dict[str, Shape] = {}
        self.extras: dict[str, Shape] = {}
        self.places: list[Home] = []  # where the parts are kept, and tensors of which this rank has nothing
        self.derived: dict[str, Home] = {}  # buffers that a model computes, which are passed over
        self.skipped: set[str] = set()  # logical tensors that `ignore` takes away
        self._written, self._ignored, self._offered = written, matcher(ignore), offered
        self._block = model and fp8.block_of(model.config)
        self._checked_config: Any = None
        self._expected: dict[Spelling | None, list[Tensor]] = {}

    def bind(self, state: State, objection: Callable[[Part], str | None] = lambda part: None) -> Binding:
        """Raises one LayoutError that lists everything wrong, including what `objection` says of a part."""
        found = places(state, self._ignored)
        self._check_own_config(state)
        problems: dict[str, list[str]] = {"missing": [], "unexpected": [], "misshapen": [], "unusable": []}
        parts: dict[Hashable, Part] = {}
        pairs = self._match(found, problems)
        self.places = [place for _, place in pairs]
        for tensor, place in pairs:
            value = place.tensor
            try:
                framework_of(value)
                if tuple(value.shape) != tensor.shape:
                    problems["misshapen"].append(
                        f"{tensor.name} ({list(value.shape)}, not {list(tensor.shape)})"
                    )
                elif part := self._part(tensor, value):
                    if message := objection(part):
                        raise ValueError(message)
                    parts.setdefault((aliasing.identity(part), *part.pieces), part)
            except (TypeError, ValueError) as error:
                problems["unusable"].append(f"{tensor.name} ({error})")
        self.parts = list(parts.values())
        if self._written:
            problems["unusable"] += [
                f"{b.name} (it shares memory with {a.name}, but the model gives them different values)"
                for a, b in aliasing.overlaps(self.parts)
            ]
        if lines := [f"{kind}: {listing(names, _LISTED)}" for kind, names in problems.items() if names]:
            where = "" if isinstance(self.layout, HuggingFace) else f" as {self.rank} of {self.layout}"
            advice = ["Pass ignore= to leave out tensors that are not the model's."]
            if any(".lora_" in name for name in found):
                problems["unexpected"] += found
                advice = [
                    "This is a PEFT model: load its base before wrapping it, and merge it before saving."
                ]
            raise LayoutError(
                "\n  ".join(
                    [f"these tensors do not fit the model{where}:", *lines]
                    + advice * bool(problems["unexpected"])
                )
            )
        await_devices(self.parts)
        return self

    @property
    def has_meta(self) -> bool:
        return any(is_meta(dtensor.local(place.tensor)) for place in self.places)

    def _check_own_config(self, state: State) -> None:
        """A sharded model's config is passed over, as it may count one rank's heads."""
        own = own_config(state)
        if own is not self._checked_config and self.model and isinstance(self.layout, HuggingFace):
            with suppress(CheckpointError):  # a family that is not known here says nothing
                require_same_meaning(
                    meaning(Model.from_config(own or self.model.config)), meaning(self.model)
                )
        self._checked_config = own

    def _match(self, found: dict[str, Home], problems: dict[str, list[str]]) -> list[tuple[Tensor, Home]]:
        """Pairs tensors by name, and takes note of the logical shapes."""
        self.shapes = {name: param.shape for name, param in self.model.params.items()} if self.model else {}
        self.extras, self.derived, self.skipped = {}, {}, set()
        tensors = self._tensors(found)
        # One of a tied pair of names is enough.
        present = {tuple(tensor.pieces) for tensor in tensors if tensor.name in found}
        pairs = []
        for tensor in tensors:
            if tensor.name in found:
                pairs.append((tensor, found.pop(tensor.name)))
                if self._block and "float8" in str(getattr(pairs[-1][1].tensor, "dtype", "")):
                    tensors.append(fp8.scales_of(tensor, self.shapes, self._block))
                    for name in {piece.name for piece in tensor.pieces}:
                        self.shapes[name + fp8.SUFFIX] = fp8.blocks(self.shapes[name], self._block)
            elif tuple(tensor.pieces) in present:
                continue
            elif self._ignored(tensor.name) and not tensor.name.endswith(fp8.SUFFIX):
                self.skipped.update(piece.name for piece in tensor.pieces)
            else:
                problems["missing"].append(tensor.name)
        for name, place in found.items():
            if self.model and name.endswith(self.model.family.derived):
                self.derived[name] = place
            elif extra := self._extra(name, place):
                self.extras[extra.name] = extra.shape
                pairs.append((extra._replace(name=name), place))
            else:
                problems["unexpected"].append(name)
        self.shapes |= self.extras
        return pairs

    def _tensors(self, names: Collection[str]) -> list[Tensor]:
        if self.model is None:
            return []
        spelled = Spelling.of(self.model, names) if isinstance(self.layout, HuggingFace) else None
        self.spelling = spelled or self.spelling
        if spelled not in self._expected:
            self._expected[spelled] = list(
                spelled.tensors(self.model, tied_head=True)
                if spelled
                else self.layout.tensors(self.model, self.rank)
            )
        return list(self._expected[spelled])

    def _extra(self, name: str, place: Home) -> Tensor | None:
        if self._offered is not None:
            # transformers holds a multimodal model's towers one level deeper than it saves them.
            stored = next((n for n in (name, name.removeprefix("model.")) if n in self._offered), None)
            return whole(stored, self._offered[stored]) if stored else None
        if (self.layout.holds_extras or place.is_buffer) and name not in self.shapes:
            return whole(name, tuple(getattr(place.tensor, "shape", ())))
        return None

    def _part(self, tensor: Tensor, value: Any) -> Part | None:
        pieces = dtensor.local_pieces(value, tensor.pieces) if dtensor.is_dtensor(value) else tensor.pieces
        value = dtensor.local(value)
        if not pieces:
            return None
        part = Part(tensor.name, value, pieces)
        if not self._written:
            if is_meta(value):
                raise ValueError("it is on the meta device, and has no values")
        elif isinstance(value, numpy.ndarray) and not value.flags.writeable:
            raise ValueError("it is read-only")
        elif 0 not in part.shape and aliasing.repeats_elements(part):
            raise ValueError("several of its elements are the same memory")
        return None if 0 in part.shape else part
