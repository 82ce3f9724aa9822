"""Filling a rank's tensors from an opened checkpoint, once they are known to fit it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy

from neuronpar import dtypes
from neuronpar.checkpoint import crc, less_one
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.extras import is_prediction_layer
from neuronpar.checkpoint.optimizer import promoted, prove
from neuronpar.checkpoint.replicas import settled
from neuronpar.errors import LayoutError, listing, plain
from neuronpar.layouts import Rank, as_layout
from neuronpar.layouts.contents import Contents, renamed
from neuronpar.live.adapter import Adapter
from neuronpar.live.bind import Binding
from neuronpar.live.bind_adapter import to_checkpoint
from neuronpar.live.fill import convertible, fill_from
from neuronpar.live.meta_device import materialize, stale_buffers
from neuronpar.live.optimizer import Loading, bound, follow
from neuronpar.live.state_dict import State, matcher
from neuronpar.live.tensor import Part
from neuronpar.live.under_adapter import UnderAdapter
from neuronpar.models import quantization
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Limits, Source, whole


class Target(NamedTuple):
    state: State
    layout: Any
    rank: Rank | None
    config: ConfigLike | None
    ignore: Collection[str]
    device: Any
    limits: Limits
    check_crc: bool
    optimizer: Any
    extra: MutableMapping[str, Any] | None

    def binding(self, contents: Contents) -> Binding:
        return to_checkpoint(
            contents, self.state, self.layout, self.rank, self.config, written=True, ignore=self.ignore
        )


def load(opened: Contents, target: Target) -> list[str]:
    """The optimizer gets a state only from contents that were opened with one. Returns warnings."""
    state, limits, optimizer, extra = target.state, target.limits, target.optimizer, target.extra
    contents = settled(opened, limits)

    def objection(part: Part) -> str | None:
        for name in {piece.name for piece in part.pieces}:
            stored = contents.dtypes.get(name)
            if stored is None:
                return f"the checkpoint has no such {'tensor' if name in binding.model.params else 'scales'}"
            if not convertible(dtypes.FLOAT32 if _dequantized(contents, name, part) else stored, part.dtype):
                return f"it is {part.dtype}, and the checkpoint's {stored} cannot be cast to that"
        return None

    contents = less_one.for_layout(contents, as_layout(target.layout or "hf"))
    binding = target.binding(contents)
    binding.bind(state, objection)
    adapter = None if contents.model.is_adapter or contents.adapter else Adapter.of(state)
    under = adapter and UnderAdapter(adapter, binding.pairs)
    _require_tied(contents, binding.twins, limits)
    _require_mirrored(contents, binding.mirrors, limits)
    warnings = [
        *contents.warnings,
        *stale_buffers(state),
        *_unused(contents.weights, binding, target.ignore),
    ]
    before, loading = [place.tensor for place in binding.places], None
    if contents.training:
        bound(optimizer, binding, bool(target.ignore))
        prove(contents, limits, {piece.name for tensor, _ in binding.pairs for piece in tensor.pieces})
    if binding.has_meta:
        warnings += materialize(state, binding, target.device)
        binding.bind(state)
    if optimizer is not None:
        follow(optimizer, before, binding)
    if contents.training:
        loading = Loading(bound(optimizer, binding, bool(target.ignore)), binding, contents, extra or {})
        if any(value.element_size() > 2 for group in optimizer.param_groups for value in group["params"]):
            contents = promoted(contents)
    wide = [part for part in binding.parts if any(_dequantized(contents, p.name, part) for p in part.pieces)]
    read = [contents]
    if wide:
        read.append(cast(contents, dtypes.FLOAT32))
        warnings += fill_from(read[-1], wide, limits)
    done = set(wide)
    warnings += fill_from(
        contents,
        [part for part in binding.parts if part not in done] + (loading.parts if loading else []),
        limits,
    )
    pieces = [piece for part in binding.parts for piece in part.pieces]
    crc.check_loaded(opened, read, pieces, limits, target.check_crc, binding.skipped)
    if under:
        warnings += under.finish(target.device)
    if loading:
        warnings += loading.finish({} if extra is None else extra)
    return warnings


def _require_tied(contents: Contents, twins: Mapping[str, str], limits: Limits) -> None:
    """Where the live model has one tensor under two names, the checkpoint's two must be equal."""
    source = contents.source  # which also refuses a checkpoint with gaps
    for twin, name in twins.items():
        held = renamed((one for one in source.held if one.pieces[0].name == twin), name)
        shapes = {name: source.shapes[twin]}
        if shapes[name] != source.shapes[name] or Source(shapes, held).compare(source.select([name]), limits):
            raise LayoutError(
                f"the model ties {plain(twin)} to {plain(name)}, but the two differ in {contents.root}. Untie "
                "them in the model, or leave one out with drop="
                if not contents.model.is_adapter
                else f"the model has one tensor for {plain(twin)} and {plain(name)}, but the two differ in "
                f"{contents.root}. Merge that adapter into its base with convert's --merge-adapter"
            )


def _require_mirrored(contents: Contents, mirrors: Mapping[str, str], limits: Limits) -> None:
    """Likewise for an adapter's factor that is the transpose of another."""
    for pair in mirrors.items():
        tensors = [whole(name, contents.source.shapes[name]) for name in pair]
        parts = [Part(one.name, numpy.empty(one.shape, numpy.float32), one.pieces) for one in tensors]
        fill_from(contents, parts, limits)
        if not numpy.array_equal(parts[0].tensor, parts[1].tensor.T, equal_nan=True):
            raise LayoutError(
                f"the model ties {plain(pair[0])} to {plain(pair[1])}, but the two differ in {contents.root}. "
                "Wrap it without ensure_weight_tying"
            )


def _unused(contents: Contents, binding: Binding, ignore: Collection[str]) -> list[str]:
    """A rank of a sharded layout is known to need only some tensors. Otherwise the rest may be a mistake."""
    used = {*binding.model.shapes, *binding.twins, *map(quantization.scale_name, contents.scaled)}
    ignored = matcher(ignore)
    if contents.model.has_table:  # transformers builds no such layers
        used.update(name for name in contents.model.extras if is_prediction_layer(name, contents.model))
    unused = [name for name in contents.model.shapes if name not in used and not ignored(name)]
    if not binding.layout.by_name or not unused:
        return []
    return [f"the model has no place for these tensors of {contents.root}: {listing(unused)}"]


def _dequantized(contents: Contents, name: str, part: Part) -> bool:
    return name in contents.scaled and part.dtype.size > 1
