"""Which of the base's tensors an adapter's stand for. It has the names in memory, which may not be those on disk."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from neuronpar.checkpoint.extras import is_head
from neuronpar.checkpoint.lora.settings import compiled, is_named, names_in
from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts import HuggingFace, Rank
from neuronpar.layouts.names import spellings
from neuronpar.layouts.untabled import fused_experts
from neuronpar.layouts.wrappers import PEFT
from neuronpar.models import Model
from neuronpar.models.renaming import matched, renamer
from neuronpar.plan import Tensor

_WRAPPINGS = re.compile(f"^({re.escape(PEFT)})+")
_PART = re.compile(
    r"(?P<module>.+?)(?P<depth>(\.base_layer)*)\."
    r"(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)(\.(?P<leaf>weight|bias))?"
)
_FACTOR = re.compile(r"(\.lora_(?:embedding_)?)([AB])\b")

Parts = dict[str, str]  # the adapter's tensors for one of the base's, by what each is


def parts_of(adapter: Model) -> dict[str, Parts]:
    """By the name of the base's tensor. A whole one that takes its place is "saved"."""
    targets: dict[str, Parts] = {}
    # PEFT saves a resized module that it also trained a second time, with the untrained original.
    for stored in (
        n for n in adapter.shapes if ".original_module." not in n and ".modules_to_save." not in n
    ):
        name = _WRAPPINGS.sub("", stored).replace(".token_adapter.", ".")
        match = _PART.fullmatch(name)
        if not match:
            target, part = name.replace(".base_layer.", "."), "saved"
        elif match["leaf"] == "bias":
            target, part = f"{match['module']}.bias", "lora_bias"
        else:
            leaf = _parameter(adapter, match["module"], match["depth"].count("."))
            target, part = f"{match['module']}.{leaf}", match["part"]
        # A second tensor for one part is kept under its own name, so that it is refused and not lost.
        parts = targets.setdefault(target, {})
        parts[stored if part in parts else part] = stored
    return targets


def lacking_factors(adapter: Model) -> list[str]:
    """The partners of the factors that are stored alone."""
    partners = (
        _FACTOR.sub(lambda match: match[1] + {"A": "B", "B": "A"}[match[2]], name)
        for name in adapter.shapes
        if not name.endswith(".bias")
    )
    return [name for name in partners if name not in adapter.shapes]


def on_wrapping(adapter: Model, targets: Mapping[str, Parts]) -> list[str]:
    """A note if the model was wrapped twice. The config is then the last call's, and says nothing of the first's."""
    if not any(name.startswith(PEFT * 2) for name in adapter.shapes):
        return []
    cause = f"get_peft_model was called on a model that had an adapter, so the names repeat {PEFT[:-1]}"
    targeted = _targeting(adapter.config)
    adapted = (
        name.removesuffix(".weight")
        for name, parts in targets.items()
        if name.endswith(".weight") and parts.keys() & {"lora_A", "lora_embedding_A"}
    )
    if earlier := [one for one in adapted if not (targeted(one) or targeted(PEFT + one))]:
        raise CheckpointError(
            f"{cause}, and the config lacks the earlier call's lora_alpha for {listing(earlier, 4)}. Add them to "
            "target_modules in adapter_config.json, and to alpha_pattern if their lora_alpha was another"
        )
    return [f"{cause}. It is merged as it was trained, though PEFT would load none of it"]


def _targeting(settings: Mapping[str, Any]) -> Callable[[str], bool]:
    """Whether `target_modules` takes in a module."""
    pattern = compiled(stated) if isinstance(stated := settings.get("target_modules"), str) else None
    names = names_in(settings, "target_modules")
    return lambda module: is_named(module, names) or bool(pattern and pattern.fullmatch(module[-200:]))


def _parameter(adapter: Model, module: str, depth: int) -> str:
    """PEFT wraps a module once for each parameter that it adapts, so the first one's wrapper is the deepest."""
    stated = (name.rpartition(".") for name in names_in(adapter.config, "target_parameters"))
    leaves = {leaf for owner, _, leaf in stated if is_named(module, [owner or "experts"])}
    outermost_first = sorted(leaves, key=lambda leaf: not leaf.startswith(("down", "w2")))
    return outermost_first[depth] if depth < len(leaves) else "weight"


def base_tensors(base: Model, names: Collection[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The base's tensor for each name that has one, and all of them, in the spelling that has the most."""
    best: tuple[dict[str, Tensor], dict[str, Tensor]] = ({}, {})
    # One of the two may be a model with a head, and have the other's names under a prefix.
    prefixes = [
        "",
        *(_commonest_prefix(side) for side in (names, base.extras) if side and not base.has_table),
    ]
    renamed = renamer(base.config)
    for tensors in _forms(base):
        moved = {} if base.has_table else {old: new for old in tensors if (new := renamed(old)) != old}
        for prefix in prefixes:
            one = _found(names, tensors, moved, prefix)
            if len(one[0]) == len(names):
                return one
            best = max(best, one, key=lambda one: len(one[0]))
    return best


def _found(
    names: Collection[str], tensors: dict[str, Tensor], moved: Mapping[str, str], prefix: str
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """An adapter from transformers 4 has the names on disk, and a later one those that they are `moved` to."""
    stored = matched(names, tensors, prefix)
    taken = set(stored.values())
    left = {new: old for old, new in moved.items() if old not in taken}
    others = matched([name for name in names if name not in stored], left, prefix)
    stored |= {name: left[new] for name, new in others.items()}
    every = tensors if taken & moved.keys() else {moved.get(old, old): one for old, one in tensors.items()}
    return {name: tensors[stored[name]] for name in names if name in stored}, every


def _forms(base: Model) -> Iterator[dict[str, Tensor]]:
    if not base.has_table:
        tensors = {one.name: one for one in HuggingFace().tensors(base, Rank())}
        yield tensors | fused_experts(tensors)
        return
    # Where the names do not tell the two forms apart, an adapter is taken to be one of transformers 5.
    forms = (True,) if base.family.turned else (False, True) if base.family.fused_experts else (False,)
    for spelling in dict.fromkeys((base.spelling._replace(fused_experts=False), *spellings(base))):
        for fused in forms:
            model = base.having(spelling=spelling._replace(fused_experts=fused))
            yield {one.name: one for one in HuggingFace().tensors(model, Rank())}


def _commonest_prefix(names: Collection[str]) -> str:
    return Counter(name.partition(".")[0] for name in names).most_common(1)[0][0] + "."


def shortfall(adapter: Model, base: Model, names: Collection[str]) -> list[str]:
    """A warning if the adapter's config targets more than the tensors of these names."""
    found, every = base_tensors(base, names)
    settings, changed = adapter.config, {tensor.pieces[0].name for tensor in found.values()}
    targeted, saved = _targeting(settings), names_in(settings, "modules_to_save")
    layers = settings.get("layers_to_transform")
    layers = [layers] if type(layers) is int else layers
    lacking = []
    for name, tensor in every.items():
        module = name.removesuffix(".weight")
        if tensor.pieces[0].name in changed or module == name or ".experts." in name or is_head(name):
            continue
        layer = next((int(part) for part in module.split(".") if part.isdecimal()), None)
        narrowed = settings.get("exclude_modules") or (
            isinstance(layers, list) and layers and layer not in layers
        )
        if is_named(module, saved) or (targeted(module) and len(tensor.shape) > 1 and not narrowed):
            lacking.append(module)
    lacking += [
        n for n in names_in(settings, "target_parameters") if not any(is_named(one, [n]) for one in found)
    ]
    warning = (
        f"the adapter's config calls for {listing(lacking, 4)}, but its file has nothing for them, so they stay as in "
        "the base. Was it saved from only one rank or stage?"
    )
    return [warning] if lacking else []
