"""Matching a rank's live tensors with those that its layout expects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy

from neuronpar import dtypes
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, LayoutError, listing
from neuronpar.layouts import HuggingFace, Layout, Rank, as_layout
from neuronpar.live import aliasing, by_name, dtensor, own_model
from neuronpar.live.adapter import Adapter
from neuronpar.live.merging import Merging
from neuronpar.live.state_dict import (
    Home,
    State,
    matcher,
    meaning,
    modules,
    own_config,
    places,
    require_same_meaning,
    transformers_model,
)
from neuronpar.live.tensor import Part, await_devices, is_meta
from neuronpar.models import Model, Spelling, quantization
from neuronpar.ops.tensors import framework_of
from neuronpar.plan import Tensor

_LISTED = 50  # names of each kind in an error


def position(layout: Layout | str | None, rank: Rank | None, model: Model) -> tuple[Layout, Rank]:
    """Checks a caller's layout and rank. Without them, it holds a whole Hugging Face model or DTensors."""
    layout = HuggingFace() if layout is None else as_layout(layout)
    if not (layout.by_name or model.config or model.extras):
        raise TypeError(f"the layout {layout} needs the model's config; pass config=")
    layout.check(model)
    if rank is None:
        if len(layout.ranks(model)) > 1:
            raise TypeError(f"the layout {layout} has several ranks; say which this is, as in Rank(tp=0)")
        rank = Rank()
    return layout, layout.located(rank)


class Binding:
    """What one rank holds of a model. `bind` finds its tensors, and may be called again when they move.

    Tensors outside the model's table are extras. With `stored`, the model is a checkpoint's, and they are those
    that it has. Otherwise they are what a Hugging Face model has besides, or a sharded one's buffers: nothing
    says how an unknown parameter of a sharded model is cut. With `saving`, they are as their library saves them.

    Of a PEFT model, the base is written, and the merged weights are read once `fetch` has been called.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout | str | None,
        rank: Rank | None,
        *,
        written: bool,
        ignore: Collection[str] = (),
        stored: bool = False,
        saving: bool = False,
    ) -> None:
        self.layout, self.rank = position(layout, rank, model)
        self.cut = self.layout  # which gives each rank's tensors of `model`
        self._merging: Merging | None = None
        self.model = model  # as the tensors show it: with their spelling, companions and extras
        self.parts: list[Part] = []  # tied names have one between them
        self.pairs: list[tuple[Tensor, Home]] = []  # with the tensors of which this rank has nothing
        self.derived: dict[str, Home] = {}  # buffers that a model computes, which are passed over
        self.empty: dict[str, DType] = {}  # the types of the logical tensors that have no elements
        self.skipped: set[str] = set()  # logical tensors that `ignore` takes away
        self.twins: dict[str, str] = {}  # extras that are the same memory as another, with that one
        self.mirrors: dict[str, str] = {}  # and those that are another's transpose
        self._offered = model.extras if stored else None
        self.placed = self.layout.placed(model, stored)  # extras that the layout cuts
        self._given = model.having(extras=self.placed, companions={})
        self._written, self._ignored, self._saving = written, matcher(ignore), saving
        self._scales = quantization.block_scales(model.config) if model.has_table else None
        self._checked_config: Any = None
        self._expected: dict[Spelling, list[Tensor]] = {}

    def bind(self, state: State, objection: Callable[[Part], str | None] = lambda part: None) -> Binding:
        """Raises one LayoutError that lists everything wrong, including what `objection` says of a part."""
        found = places(state, self._ignored, self._given.has_table, self._saving)
        if not self._expected:
            self._given = own_model.with_its_head(self._given, state, self.layout.by_name)
        self._check_own_config(state)
        problems: dict[str, list[str]] = {"missing": [], "unexpected": [], "misshapen": [], "unusable": []}
        parts: dict[Hashable, Part] = {}
        self.pairs = self._match(state, found, problems)
        self.layout.check_live(self.model, self.rank, modules(state))
        for tensor, place in self.pairs:
            value = place.tensor
            try:
                framework_of(value)
                if tuple(value.shape) != tensor.shape:
                    problems["misshapen"].append(
                        f"{tensor.name} ({list(value.shape)}, not {list(tensor.shape)})"
                    )
                elif 0 in tensor.shape:
                    self.empty[tensor.pieces[0].name] = dtypes.parse(value.dtype)
                elif part := self.part(tensor, value):
                    if message := objection(part):
                        raise ValueError(message)
                    part = self._merging.part(part, value) if self._merging else part
                    parts.setdefault((aliasing.identity(part), *part.pieces), part)
            except (TypeError, ValueError) as error:
                problems["unusable"].append(f"{tensor.name} ({error})")
        self.parts = list(parts.values())
        if self.model.has_table and quantization.any_quantized(
            {part.name: part.dtype for part in self.parts}
        ):
            quantization.scales_of(self.model.config)  # which refuses a packed format by name
        shared = []
        if self._written:
            shared = [
                f"{b.name} (it shares memory with {a.name}, but the model gives them different values)"
                for a, b in aliasing.overlaps(self.parts)
                if self.mirrors.get(a.name) != b.name and self.mirrors.get(b.name) != a.name
            ]
        problems["unusable"] += shared
        if lines := [f"{kind}: {listing(names, _LISTED)}" for kind, names in problems.items() if names]:
            where = "" if self.layout.by_name else f" as {self.rank} of {self.layout}"
            if any(".lora_" in name for name in found):
                lines.append(
                    "These are a PEFT model's tensors; pass the model itself, which has the adapter's config."
                )
            elif self._lacks_only_a_head(state, problems["missing"]):
                lines.append(
                    "If this is no causal language model, name its class in the config's architectures."
                )
            elif self.model.head and any(self.model.head.name in one for one in shared):
                lines.append("To give the head values of its own, build it with tie_word_embeddings=False.")
            elif problems["unexpected"]:
                lines.append("Pass ignore= to leave out tensors that are not the model's.")
            raise LayoutError("\n  ".join([f"these tensors do not fit the model{where}:", *lines]))
        await_devices(self.parts)
        return self

    def fetch(self) -> None:
        """Gets the factors of an adapter that is to be merged. The ranks that share its DTensors call it together."""
        if self._merging:
            self._merging.fetch()

    def release(self) -> None:
        """Lets go of what `bind` and `fetch` have found."""
        self.parts, self._merging = [], None

    @property
    def places(self) -> list[Home]:
        return [place for _, place in self.pairs]

    @property
    def has_meta(self) -> bool:
        return any(is_meta(dtensor.local(place.tensor)) for place in self.places)

    def _lacks_only_a_head(self, state: State, missing: Collection[str]) -> bool:
        """Only a module's class tells a model that has no head from one that has lost it."""
        if not (self.layout.by_name and self.model.head and len(missing) == 1) or transformers_model(state):
            return False
        return all(name.endswith(self.model.head.name) for name in missing)

    def _check_own_config(self, state: State) -> None:
        """A sharded model's config is passed over, as it may count one rank's heads."""
        own = own_config(state)
        if (
            own is not None
            and own is not self._checked_config
            and self._given.has_table
            and self.layout.by_name
        ):
            with suppress(CheckpointError):  # a config that makes no sense here says nothing
                if (model := Model.from_config(own)).has_table:
                    require_same_meaning(meaning(model), meaning(self._given))
        self._checked_config = own

    def _match(
        self, state: State, found: dict[str, Home], problems: dict[str, list[str]]
    ) -> list[tuple[Tensor, Home]]:
        """Pairs tensors by name, and takes note of the model that they make."""
        if (adapter := Adapter.of(state)) and self._written:
            adapter.require_unmerged()
        self._merging = Merging(adapter, found) if adapter and not self._written else None
        found |= self._merging.replaced if self._merging else {}
        held = {name: tuple(getattr(home.tensor, "shape", ())) for name, home in found.items()}
        model = self.layout.spelled(self._given, held)
        on_disk = self._on_disk(state, model, found)
        if not on_disk.has_table:
            model = on_disk
        if model.spelling not in self._expected:
            self._expected[model.spelling] = self.layout.tensors(model, self.rank)
        tensors, scaled = self._expected[model.spelling], []
        if self._scales:
            fp8 = [
                one
                for one in tensors
                if one.name in found and "float8" in str(getattr(found[one.name].tensor, "dtype", ""))
            ]
            scaled = [self._scales.follow(tensor, model.shapes) for tensor in fp8]
            model = model.accompanied(self._scales, {piece.name for tensor in fp8 for piece in tensor.pieces})
        self.skipped = set()
        # One of a tied pair of names is enough.
        present = {tuple(tensor.pieces) for tensor in tensors if tensor.name in found}
        pairs = []
        for tensor in (*tensors, *scaled):
            if tensor.name in found:
                pairs.append((tensor, found.pop(tensor.name)))
            elif tuple(tensor.pieces) in present:
                continue
            elif self._ignored(tensor.name) and tensor not in scaled:
                self.skipped.update(piece.name for piece in tensor.pieces)
            else:
                problems["missing"].append(tensor.name)
        derived = model.family.derived + self.layout.derived
        self.derived = {name: home for name, home in found.items() if name.endswith(derived)}
        rest = {name: home for name, home in found.items() if name not in self.derived}
        extras, shapes = self._extras(state, model, rest)
        left = [name for name in rest if name not in extras]
        unsaved = getattr(transformers_model(state), "_keys_to_ignore_on_save", None) or ()
        self.derived.update((name, rest[name]) for name in left if name in unsaved)
        problems["unexpected"] += [name for name in left if name not in unsaved]
        self.model = model.having(extras={**self.placed, **shapes}, spelling=on_disk.spelling)
        return [*pairs, *((tensor, rest[name]) for name, tensor in extras.items())]

    def _on_disk(self, state: State, model: Model, found: Mapping[str, Home]) -> Model:
        """A model that is being saved, in the spelling of transformers' files, where that may be another."""
        module = transformers_model(state) if self._saving and self.layout.by_name else None
        if module is None or not (model.has_table and (model.multimodal or model.family.other_endings)):
            return model
        return self.layout.spelled(model, by_name.as_its_library_saves(found, module).shapes)

    def _extras(self, state: State, model: Model, homes: Mapping[str, Home]) -> by_name.Named:
        by_library = self.layout.by_name and (model.multimodal or not model.has_table)
        module = transformers_model(state) if by_library else None
        if self._offered is not None:
            tensors, shapes = by_name.as_offered(homes, module, self._offered)
        else:
            own = {
                n: home
                for n, home in homes.items()
                if (self.layout.by_name or home.is_buffer) and n not in model.shapes
            }
            tensors, shapes = by_name.as_its_library_saves(own, module if self._saving else None)
        self.twins = {}
        changed = self._merging.changes if self._merging else ()
        for names in by_name.ties(
            {name: home for name, home in homes.items() if name not in changed}, module
        ):
            if not (known := [tensors[name] for name in names if name in tensors]):
                continue
            first, *others = known
            self.twins.update((other.pieces[0].name, first.pieces[0].name) for other in others)
            if self._written or self._offered is not None:
                tensors.update((name, first._replace(name=name)) for name in names)
            elif self._saving and module is not None:  # a name is left out only if loading ties it again
                restored = getattr(module, "all_tied_weights_keys", names)
                tensors.update((name, first._replace(name=name)) for name in names if name in restored)
        held = {piece.name for tensor in tensors.values() for piece in tensor.pieces}
        return by_name.Named(tensors, {name: shape for name, shape in shapes.items() if name in held})

    def part(self, tensor: Tensor, value: Any) -> Part | None:
        """What this rank has of a live tensor, if anything."""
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
