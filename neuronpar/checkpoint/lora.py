"""Folding a LoRA adapter into its base. Adapted weights are computed a tile at a time as they are read."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy

from neuronpar import dtypes, ops, storage
from neuronpar.checkpoint.adapter import AdapterWeights
from neuronpar.checkpoint.boxes import read_box
from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.weights import Weights
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts.huggingface.peft import PREFIX
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.models import fp8
from neuronpar.plan import Entry, Held, Limits, Piece, Source, Tensor, View, row_major, whole

_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?"
)
_UNMERGEABLE = (
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
# PEFT changes the base when it loads an adapter that was initialized in one of these ways.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class _Change:
    """What an adapter does to one Hugging Face tensor."""

    parts: dict[str, str]  # the adapter's tensor for each of "lora_A", "lora_B", ..., and "saved"
    module: str


def merged(base: Weights, adapter: AdapterWeights, dtype: object) -> Weights:
    """`base` with the adapter folded in; `dtype` is what the result will be cast to, if anything."""
    _require_mergeable(adapter)
    if base.scaled and dtype is None:
        raise CheckpointError(
            "an adapter cannot be folded into FP8 weights; dequantize them with --dtype bf16"
        )
    changes = _changes(adapter)
    base, adapter = base.settled(Limits()), adapter.settled(Limits())
    targets = _targets(base, changes)
    if base.model.tied and any(
        tensor.pieces[0].name == base.model.embedding.name for tensor in targets.values()
    ):
        note = "the adapter changes the embedding or the head alone, so they are no longer tied"
        base = replace(base.untied(), warnings=[*base.warnings, note])
        targets = _targets(base, changes)
    casting = Casting(base, dtype)
    source = casting.source()
    factor = lru_cache(maxsize=16)(
        lambda name: _rows(adapter, adapter.source, name, range(adapter.shapes[name][0]))
    )
    computed = {}
    for name, tensor in targets.items():
        _check_shapes(changes[name], tensor, adapter)
        for piece in tensor.pieces:
            rows = _computation(piece, changes[name], base, source, adapter, factor)
            store = _Computed(piece, casting.dtypes[piece.name], rows)
            view = View(store, 0, store.dtype, piece.extent, row_major(piece.extent, store.dtype.size))
            computed[piece.name] = Held(piece.name, view, whole(piece.name, piece.extent).pieces)
    replaced = {*computed, *(name + fp8.SUFFIX for name in computed)}
    kept = (one._replace(pieces=[p for p in one.pieces if p.name not in replaced]) for one in base.held)
    return replace(
        base,
        held=[*(one for one in kept if one.pieces), *computed.values()],
        files=[*base.files, *adapter.files],
        side_folders=[adapter.root, *base.side_folders] if _has_tokenizer(adapter) else base.side_folders,
        notes=[*base.notes, f"folded the adapter in {adapter.root} into {len(targets)} tensors"],
        warnings=[*base.warnings, *adapter.warnings],
    )


def _has_tokenizer(adapter: AdapterWeights) -> bool:
    return storage.exists(storage.join(adapter.root, "tokenizer_config.json"))


def _require_mergeable(adapter: AdapterWeights) -> None:
    settings = adapter.settings
    unmergeable = [key for key in _UNMERGEABLE if settings.get(key)]
    if str(settings.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        unmergeable.append(f"init_lora_weights={settings['init_lora_weights']}")
    if settings.get("use_dora") and any("lora_embedding_A" in name for name in adapter.shapes):
        unmergeable.append("DoRA on an embedding")
    if unmergeable:
        raise CheckpointError(
            f"the adapter in {adapter.root} uses {listing(unmergeable)}, which only PEFT can merge"
        )


def _changes(adapter: AdapterWeights) -> dict[str, _Change]:
    """By the name of the base's tensor."""
    changes: dict[str, _Change] = {}
    for stored in adapter.shapes:
        name = stored.removeprefix(PREFIX).replace(".base_layer.", ".")
        match = _PART.fullmatch(name)
        target, part = (f"{match['module']}.weight", match["part"]) if match else (name, "saved")
        changes.setdefault(target, _Change({}, target.rpartition(".")[0])).parts[part] = stored
    return changes


def _targets(base: Weights, changes: Mapping[str, _Change]) -> dict[str, Tensor]:
    """The base's tensors, under whichever spelling of their names the adapter was trained with."""
    unknown: list[str] = []
    for spelling in (base.spelling, *Spelling.variants(base.model)):
        tensors = {tensor.name: tensor for tensor in spelling.tensors(base.model, tied_head=True)}
        absent = [name for name in changes if name not in tensors]
        if not absent:
            return {name: tensors[name] for name in changes}
        unknown = min(unknown, absent, key=len) if unknown else absent
    raise CheckpointError(
        f"the adapter changes {listing(unknown)}, which the base's language model does not have"
    )


def _check_shapes(change: _Change, tensor: Tensor, adapter: AdapterWeights) -> None:
    shapes = {part: adapter.shapes[name] for part, name in change.parts.items()}
    expected = {"saved": tensor.shape} if "saved" in shapes else {}
    if len(tensor.shape) == 2 and shapes.keys() != expected.keys():
        rows, columns = (tensor.shape[axis] for axis in tensor.pieces[0].axes)
        rank = (*shapes.get("lora_A", shapes.get("lora_embedding_A", ())), 0)[0]
        if "lora_embedding_A" in shapes:
            expected |= {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
        else:
            expected |= {"lora_A": (rank, columns), "lora_B": (rows, rank)}
            expected |= {"lora_magnitude_vector": (rows,)} if adapter.settings.get("use_dora") else {}
    if shapes != expected or len(tensor.shape) > 2 or not all(map(prod, shapes.values())):
        raise CheckpointError(
            f"the adapter does not fit {plain(tensor.name)}, of shape {list(tensor.shape)}: it has {shapes} for it, "
            f"where {expected} could be merged. Is it the adapter of another model, or were tokens added?"
        )


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        alpha = next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        alpha = settings.get("lora_alpha", 8) if alpha is None else alpha
        return float(alpha / (rank**0.5 if settings.get("use_rslora") else rank))
    except (AttributeError, TypeError, re.error) as error:
        raise CheckpointError(f"the adapter's lora_alpha or alpha_pattern is malformed: {error}") from error


def _computation(
    piece: Piece,
    change: _Change,
    base: Weights,
    source: Source,
    adapter: AdapterWeights,
    factor: Callable[[str], Any],
) -> Callable[[range], Any]:
    """A function from a run of the logical tensor's rows to their merged values, in float32."""
    parts = change.parts
    embedding = "lora_embedding_A" in parts
    down, up = (parts.get(f"lora_{'embedding_' * embedding}{letter}") for letter in "AB")
    scale = _scale(adapter.settings, change.module, adapter.shapes[down][0]) if down else 0.0
    first = piece.at[piece.axes[0]]  # where the piece starts among the rows of a fused layer
    saved = parts.get("saved")

    def compute(rows: range) -> Any:
        own = slice(first + rows.start, first + rows.stop)
        if saved and piece.axes[0]:  # stored transposed
            values = factor(saved).T[own].copy()
        elif saved:
            values = _rows(adapter, adapter.source, saved, range(own.start, own.stop))
        else:
            values = _rows(base, source, piece.name, rows)
        if down and up:
            left, right = (factor(down).T, factor(up).T) if embedding else (factor(up), factor(down))
            values += (left[own] @ right) * numpy.float32(scale)
        if magnitude := parts.get("lora_magnitude_vector"):
            values *= (factor(magnitude)[own] / numpy.linalg.norm(values, axis=1))[:, None]
        return values

    return compute


def _rows(weights: Weights | AdapterWeights, source: Source, name: str, rows: range) -> Any:
    shape = weights.shapes[name]
    entry = Entry(name, dtypes.FLOAT32, shape, whole(name, shape).pieces)
    offset = (rows.start, *[0] * (len(shape) - 1))
    return read_box(weights, source, entry, offset, (len(rows), *shape[1:]), "numpy", Limits(threads=1))


class _Computed:
    """A store whose bytes are a logical tensor's merged rows."""

    def __init__(self, piece: Piece, dtype: DType, compute: Callable[[range], Any]) -> None:
        self.name = piece.name
        self.dtype = dtype
        self.size = prod(piece.extent) * dtype.size
        self._row = self.size // piece.extent[0]
        self._compute = compute

    def read_into(self, offset: int, buffer: memoryview) -> None:
        first, skip = divmod(offset, self._row)
        values = self._compute(range(first, -(-(offset + len(buffer)) // self._row)))
        rounded = numpy.empty(values.shape, self.dtype.numpy())
        ops.copy(rounded, values)
        buffer[:] = rounded.reshape(-1).view(numpy.uint8)[skip : skip + len(buffer)].data
