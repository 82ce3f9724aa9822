"""Working out which model a set of named tensors is, for every layout that uses transformers' names."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts import diagnosis, names, quantized, wrappers
from neuronpar.layouts.base import Layout
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.room import require_room
from neuronpar.layouts.selection import Selection
from neuronpar.models import Model, Role, quantization
from neuronpar.models.config import is_borrowed, labels
from neuronpar.plan import Shape
from neuronpar.plan.chunked import Stored

_QUANTIZERS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_TASKS = {"score.weight": "ForSequenceClassification", "qa_outputs.weight": "ForQuestionAnswering"}


class Identified(NamedTuple):
    """A model, and its stored tensors under the names that its spelling gives them."""

    model: Model
    tensors: Mapping[str, Stored]
    notes: list[str]
    warnings: list[str]
    left_out: Mapping[str, str] = {}


def identified(
    tensors: Mapping[str, Stored],
    place: Place,
    hints: Hints,
    *,
    promised: Collection[str] = (),
    lora: Mapping[str, Any] | None = None,
    nested: bool = False,
    selection: Selection | None = None,
) -> Identified:
    """`promised` are names that should be there too. `lora` is the config of factors among the weights.

    `nested` says that they are those of a trainer's own module, which has the model as an attribute.
    `selection` has chosen them from more.
    """
    unread, expanded = (
        (selection.unread, selection.share.model) if selection and selection.share else ((), None)
    )
    views: Mapping[str, Stored]
    views, notes = (wrappers.as_peft_saves if place.adapter else wrappers.unwrapped)(tensors)
    warnings: list[str] = []
    diagnosis.refuse_unsharded_save(views)
    left_out: Mapping[str, str] = {}
    was_quantized = bool(quantization.stated(hints.config))
    if hints.dequantize and not place.adapter:
        views, config, left_out = quantized.dequantized(views, hints.config, hints.whole_scales)
        hints = hints._replace(config=config)
    if not place.adapter and hints.config and wrappers.holds_lora(views):
        views = hints.fold(*wrappers.base_and_adapter(views), lora)
    table = not place.adapter and not _is_packed(place, hints, views)
    if table and is_borrowed(hints.config):
        table = _fits(hints.config, views, place.root)
        kind, (named,) = plain(repr(hints.config["model_type"])), hints.config["architectures"]
        notes.append(
            f"the model_type {kind} has no table, so it is read as {named}, which the config names"
            if table
            else f"the model_type {kind} has other tensors than {named}, which the config names, so they go by name"
        )
    elif not place.adapter:
        require_room(
            hints.config, chain((view.shape for view in views.values()), (() for _ in unread)), place.root
        )
    model = (
        expanded
        if expanded and table and expanded.config == hints.config
        else Model(hints.config, table=table)
    )
    prefix = "" if unread else _wrapper_around(model, views)
    if nested and not model.has_table and "model_type" in hints.config:
        prefix = _only_child(views, warnings)
    if prefix:
        views, more = wrappers.unwrapped(views, prefix)
        notes += more
    model = names.spelled(model, dict.fromkeys((*promised, *unread), ()) | _shapes(views))
    if place.adapter:
        model = model.having(library="peft")
    if model.has_table:
        model = model if names.head_name(model) in unread else _with_its_head(model, views, warnings)
    if _has_own_code(model) and _changes_layers(model, [*views, *unread]):
        notes.append(
            f"the model's own code gives it other tensors than {model.model_type} has, so they go by name"
        )
        model = Model(hints.config, table=False)
    elif was_quantized and _has_experts_apart(model, views):
        warnings.append(
            f"the quantizer has taken the experts apart, so the tensors go by name; {model.model_type} has them stacked"
        )
        model = Model(hints.config, table=False)
    return Identified(model, views, notes, warnings, left_out)


def bound(known: Identified, layout: Layout, selection: Selection | None = None) -> Contents:
    model, views, notes, warnings, left_out = known
    if selection:
        selection.confirm(model)
    tensors = names.stored(model, True, selection.spare if selection else ())
    if model.tied_head and tensors[-1].name in views:
        # safetensors' own saver keeps one name of a shared tensor, and it may be the head's.
        views = {tensors[0].name: views[tensors[-1].name], **views}
    binder = Binder(model, layout, selection.share if selection else None)
    binder.bind(tensors, views)
    return binder.finish().said(left_out=left_out, notes=notes, warnings=warnings)


def _shapes(views: Mapping[str, Stored]) -> dict[str, Shape]:
    return {name: view.shape for name, view in views.items()}


def _is_packed(place: Place, hints: Hints, views: Mapping[str, Stored]) -> bool:
    """Whether the weights are quantized in a way that is described, but that no table can cut."""
    types = {name: view.dtype for name, view in views.items()}
    can_cut = not hints.whole_scales and quantization.can_cut(hints.config, types)
    if can_cut or not quantization.any_quantized(types):
        return False
    described = (storage.exists(storage.join(place.root, name)) for name in _QUANTIZERS_FILES)
    return bool(quantization.stated(hints.config)) or any(described)


def _fits(config: Mapping[str, Any], views: Mapping[str, Stored], root: str) -> bool:
    try:
        require_room(config, (view.shape for view in views.values()), root)
        model = names.spelled(Model(config), _shapes(views))
    except CheckpointError:
        return False
    return model.has_table and all(views[one.name].shape == one.shape for one in names.tensors(model))


def _wrapper_around(model: Model, views: Mapping[str, Stored]) -> str:
    """The attribute under which a trainer's own module keeps the model, as in Lightning's `model.model.norm`."""
    if not model.has_table or any(names.has_embedding(model, one, views) for one in names.spellings(model)):
        return ""
    ending = model.embedding.name
    prefixes = [name.removesuffix(ending) for name in views if name.endswith("." + ending)]
    return prefixes[0] if len(prefixes) == 1 and not model.multimodal else ""


def _only_child(names: Collection[str], warnings: list[str]) -> str:
    children = sorted({"".join(name.partition(".")[:2]) for name in names})
    if children[1:]:
        warnings.append(
            f"the trainer's module has tensors under {listing(children)}, and their names are kept, so transformers "
            "may not find them. To get the config's model alone, call its save_pretrained"
        )
    return "" if children[1:] else children[0]


def _with_its_head(model: Model, views: Mapping[str, Stored], warnings: list[str]) -> Model:
    """A config often keeps the `architectures` of the model that training began with."""
    if names.head_name(model) in views:
        return model if model.causal else model.rebuilt(model.config, with_head=True)
    task = next((task for name, task in _TASKS.items() if name in views), None)
    if not model.causal or model.multimodal or model.tied or not (task or not model.spelling.body):
        return model
    true = re.sub(r"ForCausalLM|LMHeadModel", task or "Model", model.family.architecture)
    config = {**model.config, "architectures": [true]}
    if "score.weight" in views and len(config.get("id2label") or "01") != (
        count := views["score.weight"].shape[0]
    ):
        config |= labels(count)
    warnings.append(
        f"the tensors are those of {true}, with no {names.head_name(model)}, so it is read as that"
    )
    return Model(config).having(spelling=model.spelling)


def _has_own_code(model: Model) -> bool:
    classes = model.config.get("auto_map")
    return (
        model.has_table and isinstance(classes, dict) and any(key.startswith("AutoModel") for key in classes)
    )


def _has_experts_apart(model: Model, views: Mapping[str, Stored]) -> bool:
    """Whether they are stored one by one in a family that has only stacks of them."""
    stacked = model.experts and "{expert}" not in model.row(Role.EXPERT_DOWN).name
    return bool(stacked) and any(".experts.0." in name for name in views)


def _changes_layers(model: Model, stored: Collection[str]) -> bool:
    """Whether a layer has a tensor that the table does not, scales and buffers aside."""
    known = names.known(model)
    others = [
        n
        for n in stored
        if n not in known and not n.endswith(model.family.derived) and not quantization.is_scale(n)
    ]
    inside = re.compile(re.escape(model.spelling.body) + r"(layers|h)\.(\d{1,9})\.")
    return any((match := inside.match(name)) and int(match[2]) < model.layers for name in others)
