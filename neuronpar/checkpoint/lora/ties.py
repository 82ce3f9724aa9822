"""An adapter wraps one module of those that share a weight, and the others keep the old values."""

from __future__ import annotations

import re
from dataclasses import replace

from neuronpar.checkpoint import extras
from neuronpar.checkpoint.lora.names import Parts, base_tensors
from neuronpar.checkpoint.lora.settings import is_trained_whole
from neuronpar.checkpoint.tie import untied
from neuronpar.checkpoint.whole import equal, with_copies
from neuronpar.errors import CheckpointError, plain
from neuronpar.layouts.contents import Contents
from neuronpar.models import Role
from neuronpar.models.config import amended
from neuronpar.models.vocabulary import (
    bias_of,
    embedding_of,
    head_of,
    is_token_head,
    may_be_tied,
    other_names,
)

Targets = dict[str, Parts]

_UNTIED = "the adapter gives the embedding and the head different values, so they are no longer tied"
_HEADLESS = re.compile(
    r"(?<!LMHead)(?<!MT)(?<!Heads)Model$|(Classification|QuestionAnswering|MultipleChoice|WithProjection)$"
)


def tied_as_trained(
    base: Contents, adapter: Contents, targets: Targets, architecture: str
) -> tuple[Contents, Targets]:
    """Unties what the adapter gives different values, and leaves one target for what it gives the same."""
    if not base.model.has_table:
        return _by_name(base, adapter, targets, architecture)
    model, (found, _) = base.model, base_tensors(base.model, targets)
    ends = [name for name in targets if name in found and found[name].pieces[0].name == model.embedding.name]
    if not model.tied_head or not ends:
        return base, targets
    heads = [name for name in ends if name.endswith(model.row(Role.HEAD).name)]
    if _stay_tied(adapter, targets, ends, heads):
        first = min(ends, key=lambda name: name in heads)
        return base, {name: parts for name, parts in targets.items() if name == first or name not in ends}
    base = untied(base).said(warnings=[] if adapter.config.get("ensure_weight_tying") else [_UNTIED])
    found, every = base_tensors(base.model, targets)
    taken = {one.pieces[0].name for one in found.values()}
    pair = {model.embedding.name, model.row(Role.HEAD).name} - taken
    others = [name for name, one in every.items() if one.pieces[0].name in pair]
    return base, targets | _shared(adapter, targets, ends, others)


def _stay_tied(adapter: Contents, targets: Targets, ends: list[str], heads: list[str]) -> bool:
    """PEFT shares trainable tokens among tied modules, and the rest only if it is asked to."""
    if adapter.config.get("ensure_weight_tying") and not heads:
        return True
    if any(part.startswith("lora_") for name in ends for part in targets[name]):
        return False
    saved = [targets[name]["saved"] for name in ends if "saved" in targets[name]]
    if any(is_trained_whole(name, adapter.config) for name in ends):
        # Only copies of both that came out alike can stand for all.
        whole = all(targets[name].keys() == {"saved"} for name in ends)
        if not whole or len(heads) in (0, len(ends)):
            return False
    return all(equal(adapter, saved[0], other) for other in saved[1:])


def _shared(adapter: Contents, targets: Targets, ends: list[str], others: list[str]) -> Targets:
    """For the modules that the adapter does not name: the weight that they shared in training, if it was saved."""
    frozen = [n for n in ends if "saved" in targets[n] and not is_trained_whole(n, adapter.config)]
    return {name: {"saved": targets[frozen[0]]["saved"]} for name in others} if frozen else {}


def _by_name(
    base: Contents, adapter: Contents, targets: Targets, architecture: str
) -> tuple[Contents, Targets]:
    """With no table, a tie shows in a head that is not stored, or that is stored with the embedding's values."""
    model, embedding = base.model, embedding_of(base.model)
    if not embedding:
        return base, targets
    found = {name: one.pieces[0].name for name, one in base_tensors(model, targets)[0].items()}
    named = [
        name
        for name in targets
        if name.endswith(("lm_head.weight", ".decoder.weight")) and is_token_head(name)
    ]
    unknown_code = model.config.get("auto_map") or not model.config
    head = None if unknown_code else head_of(model.config, architecture, embedding)
    head = head or next((found.get(name, name) for name in named), None)
    group = _group(base, embedding, head)
    if not group[1:]:
        changed = [name for name in targets if found.get(name) == embedding]
        headless = _HEADLESS.search(architecture) or adapter.config.get("task_type") == "FEATURE_EXTRACTION"
        unknown = not head and not headless and may_be_tied(model, embedding)
        if changed and unknown and not _stay_tied(adapter, targets, changed, []):
            return _with_unknown_head(base, embedding, architecture), targets
        return base, targets

    whole = with_copies(base, base, {name: embedding for name in group if name not in model.extras})
    bias = {n: own for n, own in bias_of(model, head).items() if n not in model.extras or equal(base, own, n)}
    whole = with_copies(whole, base, bias)
    found = {name: one.pieces[0].name for name, one in base_tensors(whole.model, targets)[0].items()}
    ends = [name for name in targets if found.get(name) in group]
    heads = [name for name in ends if found[name] == head]
    if not ends:
        return base, targets
    if _stay_tied(adapter, targets, ends, heads):
        first = min(ends, key=lambda name: (name in heads, found[name] != embedding))
        kept = {bias.get(found.get(name, ""), name): one for name, one in targets.items() if name not in ends}
        kept[first if found[first] == embedding else embedding] = targets[first]
        copies = [name for name in (*group[1:], *bias) if name in model.extras]
        return extras.dropped(base, copies, "a tied tensor's second name"), kept

    others = [name for name in group if name not in {found[end] for end in ends}]
    targets = targets | _shared(adapter, targets, ends, others)
    targets |= {bias[found[name]]: one for name, one in targets.items() if found.get(name) in bias}
    if group[2:] or "shared." in embedding:
        # In T5 the setting also scales the logits.
        warning = f"{_UNTIED}. transformers 5 loads them so, but transformers 4 would tie them again"
        return whole.said(warnings=[warning]), targets
    config = amended(model.config, tie_word_embeddings=False)
    whole = replace(whole, model=whole.model.having(config=config if model.config else {}))
    return whole.said(warnings=[] if adapter.config.get("ensure_weight_tying") else [_UNTIED]), targets


def _group(base: Contents, embedding: str, head: str | None) -> list[str]:
    """The embedding, and the other names that it has in memory."""
    model = base.model
    # With no config, nothing would tie again what is stored twice.
    return [embedding] + [
        name
        for name in other_names(model, embedding, head)
        if name not in model.extras or (model.config and equal(base, embedding, name))
    ]


def _with_unknown_head(base: Contents, embedding: str, architecture: str) -> Contents:
    if not base.model.config:
        warning = f"the adapter changes {plain(embedding)}. A head that is tied to it changes too, unlike in training"
        return base.said(warnings=[warning])
    raise CheckpointError(
        f"the adapter changes {plain(embedding)} but not the head that is tied to it, and the name of that head in "
        f"{plain(architecture or 'this model')} is not known. Save the base with the head as a tensor of its own and "
        "with tie_word_embeddings false, and merge into that"
    )
