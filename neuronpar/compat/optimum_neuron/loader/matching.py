"""Which stored tensor goes into which of the model's, and what is left over on either side."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from neuronpar.compat.optimum_neuron.loader.cut import StageMap
from neuronpar.compat.optimum_neuron.loader.stored import Pretrained
from neuronpar.errors import CheckpointError, plain
from neuronpar.live.fill import convertible


class Match(NamedTuple):
    found: dict[str, str]  # the stored name of each whole tensor that is there with the right shape
    missing: list[str]  # of this stage
    unexpected: list[str]
    # Of every stage, by the model's name: the stored name and shape, and the model's shape.
    mismatched: dict[str, tuple[str, torch.Size, torch.Size]]


def match(model: Any, cut: StageMap, stored: Pretrained) -> Match:
    shapes = stored.source.shapes
    offered = _as_in_model(model, cut, shapes)
    found, mismatched, absent = {}, {}, set()
    for name, shape in cut.shapes.items():
        spellings = [offered.pop(one) for one in (name, *cut.tied.get(name, ())) if one in offered]
        if not spellings:
            absent.add(name)
        elif shapes[spellings[0]] == shape:
            found[name] = spellings[0]
        else:
            mismatched[name] = spellings[0], torch.Size(shapes[spellings[0]]), torch.Size(shape)
    _require_castable(cut, stored, found)
    # Older checkpoints hold buffers that are now computed, and a table of frequencies in every layer.
    buffers = {name for name, _ in model.named_buffers()}
    rest = [key for name, key in offered.items() if name not in buffers and "rotary_emb.inv_freq" not in name]
    missing = _without(absent & cut.needed, model._keys_to_ignore_on_load_missing)
    return Match(found, missing, _without(rest, model._keys_to_ignore_on_load_unexpected), mismatched)


def _as_in_model(model: Any, cut: StageMap, keys: Iterable[str]) -> dict[str, str]:
    """The stored names, by the model's. Only a model with a head has its body under a prefix."""
    offered = {model._fix_state_dict_key_on_load(key)[0]: key for key in keys}
    prefix = f"{model.base_model_prefix}."
    has, wants = (any(name.startswith(prefix) for name in names) for names in (offered, cut.shapes))
    if has and not wants:
        return {name.removeprefix(prefix): key for name, key in offered.items()}
    if wants and not has:
        return {name if name in cut.shapes else prefix + name: key for name, key in offered.items()}
    return offered


def _require_castable(cut: StageMap, stored: Pretrained, found: dict[str, str]) -> None:
    pairs = ((found[p.name], part.dtype) for part in cut.parts for p in part.pieces if p.name in found)
    for key, dtype in pairs:
        if not convertible(stored.dtypes[key], dtype):
            raise CheckpointError(f"{plain(key)} is {stored.dtypes[key]}, and the model has it as {dtype}")


def _without(names: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    return sorted(name for name in names if not any(re.search(pattern, name) for pattern in patterns or ()))
