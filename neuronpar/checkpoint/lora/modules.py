"""Giving a base the tensors and shapes of the model that an adapter was trained on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from neuronpar.checkpoint.lora.heads import is_task_layer, trained_class, with_heads
from neuronpar.checkpoint.lora.names import Parts, base_tensors
from neuronpar.checkpoint.lora.settings import BY_PEFT
from neuronpar.checkpoint.lora.ties import tied_as_trained
from neuronpar.checkpoint.whole import held_as
from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts.contents import Contents, without
from neuronpar.models.config import text_part, with_vocab_size
from neuronpar.models.vocabulary import by_token, is_embedding, is_token_head


def fitted(base: Contents, adapter: Contents, targets: dict[str, Parts]) -> tuple[Contents, dict[str, Parts]]:
    """The base as the model that was trained, and what is left to change in it, all of which it has."""
    architecture = trained_class(base.model, adapter.config)
    base, targets = with_heads(base, adapter, targets, architecture)
    base, targets = tied_as_trained(base, adapter, targets, architecture)
    found, _ = base_tensors(base.model, targets)
    if unknown := [name for name in targets if name not in found]:
        message = f"the adapter changes {listing(unknown)}, which the base does not have"
        if any(is_task_layer(name) for name in unknown):
            message += (
                ". If that is a task's head, adapter_config.json must say whose: by task_type, or by a class of "
                "transformers in auto_mapping"
            )
        elif not base.model.has_table:
            message += (
                ". If transformers renames them on loading, save the base with save_original_format=False"
            )
        raise CheckpointError(message)
    return _resized(base, adapter, targets), targets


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
    grown = [name for name, shape in model.shapes.items() if resized.shapes[name] > shape]
    if stale := [name for name in (*grown, *by_token(model)) if name not in saved]:
        savable = all(
            name.endswith(".weight") and (is_embedding(name) or is_token_head(name)) for name in stale
        )
        raise CheckpointError(
            f"the adapter has {rows} rows in {listing(saved)}, and the base has {size}, but it did not save "
            f"{listing(stale)}, whose new rows are therefore unknown. "
            + ("Save it with save_embedding_layers=True" if savable else BY_PEFT)
        )
    held = without(base.held, saved)
    for name, tensor in found.items():
        if (logical := tensor.pieces[0].name) in saved:
            held += held_as(adapter, targets[name]["saved"], logical)
    types = {**base.types, **{name: base.dtypes[name] for name in saved}}
    note = f"the adapter's vocabulary has {rows} rows and the base's {size}, so vocab_size is set to {rows}"
    return replace(base, model=resized, held=held, types=types).said(notes=[note])
