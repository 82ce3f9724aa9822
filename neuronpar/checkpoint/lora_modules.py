"""The whole modules that an adapter brings: a resized vocabulary, a head of its own, or a task's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from neuronpar.checkpoint import extras
from neuronpar.checkpoint.lora_names import Parts, base_tensors
from neuronpar.checkpoint.lora_settings import is_named, names_in
from neuronpar.checkpoint.tie import untied
from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts.contents import Contents, renamed, without
from neuronpar.models import Role
from neuronpar.models.config import amended, labels, text_part, with_vocab_size
from neuronpar.plan import Held, Limits, Source, Tensor

_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def fitted(base: Contents, adapter: Contents, targets: dict[str, Parts]) -> tuple[Contents, dict[str, Parts]]:
    """The base with the shapes and tensors of the model that was trained, and what is left to change in it."""
    found, _ = base_tensors(base.model, targets)
    base, targets = _with_heads(base, adapter, targets, found)
    base, targets = _tied_as_trained(base, adapter, targets, found)
    return _resized(base, adapter, targets), targets


def _with_heads(
    base: Contents, adapter: Contents, targets: dict[str, Parts], found: Mapping[str, Tensor]
) -> tuple[Contents, dict[str, Parts]]:
    """Takes over the heads that the base lacks, or has for another number of labels."""
    modules = [*names_in(adapter.config, "modules_to_save"), "lm_head"]
    whole = {name: parts["saved"] for name, parts in targets.items() if parts.keys() == {"saved"}}
    outside = [name for name in whole if name not in found]
    # With no table, a tied tensor's other names are known only by their values.
    twins = [
        n
        for n in outside
        if any(_equal(adapter, whole[n], whole[other]) for other in whole if other in found)
    ]
    heads = {
        name: stored
        for name, stored in whole.items()
        if extras.is_head(name)
        or (name in outside and name not in twins and is_named(name.split(".")[0], modules))
    }
    targets = {name: parts for name, parts in targets.items() if name not in heads and name not in twins}
    if not heads:
        return base, targets
    model, config = base.model, base.model.config
    held = [one for name, stored in heads.items() for one in renamed(_held(adapter, stored), name)]
    model = model.having(
        extras={**model.extras, **{name: adapter.model.shapes[s] for name, s in heads.items()}}
    )
    base = replace(base, model=model, held=[*without(base.held, heads), *held])
    notes = [f"the adapter brings {listing(heads)}"]
    if "lm_head.weight" in heads and not config.get("is_encoder_decoder"):
        config = amended(config, tie_word_embeddings=False)
    last = [name for name in heads if extras.is_head(name) and name.endswith(".weight")][-1:]
    if last and (task := _TASKS.get(str(adapter.config.get("task_type")))):
        stated = str((config.get("architectures") or [model.family.architecture])[0])
        config = {**config, "architectures": [re.sub(r"For[A-Z].*|(LMHead)?Model$", "", stated) + task]}
        if len(config.get("id2label") or "01") != model.extras[last[0]][0]:
            config |= labels(model.extras[last[0]][0])
        notes.append(f"the result is a {config['architectures'][0]}")
        if model.has_table and (head := model.find(Role.HEAD)):
            base = base.said(left_out={head.name: "the adapter's task has a head of its own"})
            base = replace(base, held=without(base.held, [head.name]))
        model = model.having(causal=False)
    return replace(base, model=model.rebuilt(config)).said(notes=notes), targets


def _tied_as_trained(
    base: Contents, adapter: Contents, targets: dict[str, Parts], found: Mapping[str, Tensor]
) -> tuple[Contents, dict[str, Parts]]:
    """Unties a head and an embedding that the adapter gives different values."""
    model = base.model
    if not model.has_table:
        changed = [name for name, parts in targets.items() if "lora_embedding_A" in parts]
        warning = f"the adapter changes {listing(changed)}. A head that is tied to it changes too, as in PEFT's merge"
        tied = changed and model.config.get("tie_word_embeddings") is not False
        return base.said(warnings=[warning] if tied else []), targets
    ends = [name for name in targets if name in found and found[name].pieces[0].name == model.embedding.name]
    if not model.tied_head or not ends:
        return base, targets
    _, *head = sorted(ends, key=lambda name: name.endswith(model.row(Role.HEAD).name))
    parts = [targets[name] for name in ends]
    kinds = {kind for one in parts for kind in one} - {"trainable_tokens_delta"}
    saved = [one["saved"] for one in parts if "saved" in one]
    same = not kinds or (kinds == {"saved"} and len(saved) == 2 and _equal(adapter, *saved))
    if same or (adapter.config.get("ensure_weight_tying") and not head):
        return base, {name: one for name, one in targets.items() if name not in head}
    warning = "the adapter gives the embedding and the head different values, so they are no longer tied"
    return untied(base).said(warnings=[] if adapter.config.get("ensure_weight_tying") else [warning]), targets


def _resized(base: Contents, adapter: Contents, targets: Mapping[str, Parts]) -> Contents:
    """With as many rows for tokens as the adapter's own embedding and head have."""
    model, (found, _) = base.model, base_tensors(base.model, targets)
    size = model.vocab if model.has_table else text_part(model.config).get("vocab_size")
    saved = {
        tensor.pieces[0].name: shape
        for name, tensor in found.items()
        if (shape := adapter.model.shapes.get(targets[name].get("saved", "")))
        and tensor.shape[:1] == (size,) != shape[:1]
        and tensor.shape[1:] == shape[1:]
    }
    if not saved:
        return base
    rows = min(saved.values())[0]
    resized = model.rebuilt(with_vocab_size(model.config, rows))
    resized = resized.having(extras={name: saved.get(name, shape) for name, shape in model.extras.items()})
    stale = [
        name for name, shape in model.shapes.items() if name not in saved and resized.shapes[name] > shape
    ]
    if stale or (
        stale := [n for n, shape in model.extras.items() if shape[:1] == (size,) and n not in saved]
    ):
        raise CheckpointError(
            f"the adapter has {rows} rows in {listing(saved)}, and the base has {size}, but it did not save "
            f"{listing(stale)}, whose new rows are therefore unknown. Save it with save_embedding_layers=True"
        )
    held = without(base.held, saved)
    for name, tensor in found.items():
        if (logical := tensor.pieces[0].name) in saved:
            held += renamed(_held(adapter, targets[name]["saved"]), logical)
    types = {**base.types, **{name: base.dtypes[name] for name in saved}}
    note = f"the adapter's vocabulary has {rows} rows and the base's {size}, so vocab_size is set to {rows}"
    return replace(base, model=resized, held=held, types=types).said(notes=[note])


def _held(contents: Contents, name: str) -> list[Held]:
    return without(contents.held, contents.model.shapes.keys() - {name})


def _equal(contents: Contents, one: str, other: str) -> bool:
    shapes = {one: contents.model.shapes[one]}
    if shapes[one] != contents.model.shapes[other]:
        return False
    return not Source(shapes, renamed(_held(contents, other), one)).compare(
        contents.source.select([one]), Limits()
    )
