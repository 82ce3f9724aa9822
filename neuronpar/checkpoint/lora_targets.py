"""Which of the base's tensors an adapter changes. It has their names in memory, which may not be those on disk."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts import HuggingFace, Rank
from neuronpar.layouts.huggingface.names import spellings
from neuronpar.models import Model
from neuronpar.models.renaming import matched
from neuronpar.plan import Shape, Tensor

_PREFIX = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?"
)


class Change(NamedTuple):
    """What an adapter does to one Hugging Face tensor, by the names of the adapter's own."""

    tensor: Tensor
    module: str
    down: str | None
    up: str | None
    magnitude: str | None
    saved: str | None  # which takes the tensor's place
    by_input: bool  # whether the logical tensor's rows are inputs, as an embedding's are


def changes(base: Model, adapter: Model) -> list[Change]:
    parts: dict[str, dict[str, str]] = {}
    for stored in adapter.shapes:
        name = stored.removeprefix(_PREFIX).replace(".base_layer.", ".")
        match = _PART.fullmatch(name)
        target, part = (f"{match['module']}.weight", match["part"]) if match else (name, "saved")
        parts.setdefault(target, {})[part] = stored
    tensors = _tensors(base, parts)
    return [_change(name, own, tensors[name], base, adapter) for name, own in parts.items()]


def tie_warning(base: Model, found: Sequence[Change]) -> list[str]:
    """With no table, it is not known which tensor is the head, so a tie cannot be undone."""
    embeddings = [one.tensor.name for one in found if one.down and "lora_embedding" in one.down]
    if base.has_table or not embeddings or base.config.get("tie_word_embeddings") is False:
        return []
    return [
        f"the adapter changes {listing(embeddings)}. A head that is tied to it changes too, as in PEFT's merge"
    ]


def _tensors(base: Model, names: Collection[str]) -> dict[str, Tensor]:
    """The base's tensors, under whichever spelling of their names the adapter was trained with."""
    unknown = list(names)
    # One of the two may be a model with a head, and have the other's names under a prefix.
    prefixes = [
        "",
        *(_commonest_prefix(side) for side in (names, base.extras) if side and not base.has_table),
    ]
    for spelling in (base.spelling, *spellings(base)) if base.has_table else (base.spelling,):
        tensors = {one.name: one for one in HuggingFace().tensors(base.having(spelling=spelling), Rank())}
        for prefix in prefixes:
            found = matched(names, tensors, prefix)
            if len(found) == len(names):
                return {name: tensors[stored] for name, stored in found.items()}
            unknown = min(unknown, [name for name in names if name not in found], key=len)
    advice = ". If transformers renames them when it loads the base, save that with save_original_format=False first"
    raise CheckpointError(
        f"the adapter changes {listing(unknown)}, which the base does not have{'' if base.has_table else advice}"
    )


def _commonest_prefix(names: Collection[str]) -> str:
    return Counter(name.partition(".")[0] for name in names).most_common(1)[0][0] + "."


def _change(name: str, parts: Mapping[str, str], tensor: Tensor, base: Model, adapter: Model) -> Change:
    shapes = {part: adapter.shapes[stored] for part, stored in parts.items()}
    piece, embedding = tensor.pieces[0], "lora_embedding_A" in parts
    down, up = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A", "lora_B")
    expected: dict[str, Shape] = {"saved": tensor.shape} if "saved" in parts else {}
    by_input = embedding
    if shapes.keys() != expected.keys() and len(tensor.shape) == len(piece.axes) > 1:
        outputs, inputs, *kernel = (tensor.shape[axis] for axis in piece.axes)
        if not embedding and piece.name in base.extras and not kernel:
            # GPT-2's kind of layer stores [in, out]. Only the adapter's config says so of a square one.
            flipped = bool(adapter.config.get("fan_in_fan_out"))
            by_input = flipped if outputs == inputs else shapes.get(up, ())[:1] == (inputs,)
        if by_input:
            outputs, inputs = inputs, outputs
        rank, ones = (*shapes.get(down, ()), 0)[0], (1,) * len(kernel)
        expected |= {down: (rank, inputs, *kernel), up: (outputs, rank, *ones)}
        if adapter.config.get("use_dora") and not embedding:
            expected["lora_magnitude_vector"] = (1, outputs, *ones) if kernel else (outputs,)
    if shapes != expected or len(tensor.shape) != len(piece.axes) or not all(map(prod, shapes.values())):
        raise CheckpointError(
            f"the adapter does not fit {plain(tensor.name)}, of shape {list(tensor.shape)}: it has {shapes} for it, "
            f"where {expected} could be merged. Is it the adapter of another model, or were tokens added?"
        )
    module, get = name.rpartition(".")[0], parts.get
    return Change(tensor, module, get(down), get(up), get("lora_magnitude_vector"), get("saved"), by_input)
