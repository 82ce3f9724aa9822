"""The files of a Neuron checkpoint."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from neuronpar.formats import jsonfile, torchzip, xser
from neuronpar.layouts.base import Rank
from neuronpar.layouts.disk import EntriesOf, Output
from neuronpar.layouts.neuron import folder, metadata, padding
from neuronpar.layouts.neuron.cut import EXPERTS, NeuronCutter
from neuronpar.layouts.neuron.options import NeuronOptions
from neuronpar.models import Model
from neuronpar.models.config import text_part
from neuronpar.models.settings import older_rope_spelling
from neuronpar.plan import Entry, Frame, Tensor

_OPTIMUM_FAMILIES = ("llama", "qwen3", "granite")


def output(layout: NeuronOptions, model: Model, entries_of: EntriesOf) -> Output:
    layout.check(model)
    cutter = NeuronCutter(layout, model)
    optimum = layout.format == "optimum"
    tag = f"{folder.SHARDS}/" if optimum else ""
    files: dict[str, Frame] = {}
    for rank in layout.ranks(model):
        layers = layout.layers(model, rank.pp)
        tensors = cutter.stage(rank, layers)
        files |= rank_frames(layout, tag, rank, _state_dict(tensors, entries_of, model))
        if optimum and rank == Rank(pp=rank.pp):
            described = metadata.describe(cutter, tensors, layers)
            files[f"{tag}{folder.metadata_name(rank.pp)}.json"] = Frame(jsonfile.dumps(described))
    if optimum:
        files[folder.TRN_CONFIG] = Frame(jsonfile.dumps(_trn_config(layout)))
        files[tag + folder.STARTED] = files[tag + folder.DONE] = Frame(b"1")
        # Upstream's consolidation looks for the metadata, and NxD for `done`.
        markers = [f"{tag}{folder.metadata_name(0)}.json", tag + folder.DONE]
    else:
        markers = [f"{folder.MODEL}/{folder.file_name(Rank(), layout.ep > 1)}"]
    blocked = layout.kv_order == "blocked" and cutter.multiplier > 1
    recorded: dict[str, Any] = {}
    if blocked or (cutter.multiplier > 1 and not optimum):
        recorded["kv_order"] = layout.kv_order
    if cutter.qkv_orders_differ:
        recorded["qkv_order"] = layout.qkv_order
    # The Neuron stack pins transformers 4.
    config = older_rope_spelling(text := text_part(model.config))
    if config and model.multimodal:
        config = {"text_config": {**text, **config}}
    notes = _notes(layout, cutter)
    if (rows := layout.vocab_rows(model)) > model.vocab:
        config |= padding.config_keys(model.having(config={**model.config, **config}), rows)
        notes.append(padding.note(model, rows))
    warnings = _warnings(layout, model, blocked) if optimum else []
    if layout.names == "megatron" and cutter.multiplier > 1:
        warnings.append(
            f"NxD Training's Megatron-style model does not copy KV heads, so it needs a tp that divides "
            f"{model.kv_heads}"
        )
    return Output(files, markers, notes, warnings, config, recorded=recorded)


def rank_frames(layout: NeuronOptions, tag: str, rank: Rank, state: dict[str, Entry]) -> dict[str, Frame]:
    experts = {key for key in state if EXPERTS in key and layout.ep > 1}
    return frames(
        layout, f"{tag}{folder.MODEL}/", folder.file_name(rank, layout.ep > 1), state, experts, rank.ep > 0
    )


def frames(
    layout: NeuronOptions,
    within: str,
    name: str,
    value: object,
    experts: Collection[str] = (),
    only_experts: bool = False,
) -> dict[str, Frame]:
    """The files that stand for the rank file `name`."""
    if layout.xser:
        found = xser.frames(value, name, experts, only_experts)
    else:
        found = {name: torchzip.frame(value, name.removesuffix(".pt"))}
    return {within + path: frame for path, frame in found.items()}


def _state_dict(tensors: list[Tensor], entries_of: EntriesOf, model: Model) -> dict[str, Entry]:
    state = {entry.name: entry for tensor in tensors for entry in entries_of(tensor)}
    # A tied head on the embedding's own rank is one more name for the same bytes.
    names = [tensor.name for tensor in tensors if tensor.pieces[0].name == model.embedding.name]
    if len(names) == 2:
        state[names[1]] = state[names[0]]
    return state


def _notes(layout: NeuronOptions, cutter: NeuronCutter) -> list[str]:
    idle = {
        "fuse_qkv": layout.fuse_qkv and not cutter.fused_qkv and layout.names == "hf",
        "kv_size_multiplier": layout.kv_size_multiplier not in (None, cutter.multiplier),
    }
    why = f"as in optimum-neuron, since tp={layout.tp} divides the {cutter.model.kv_heads} KV heads"
    return [f"{option} changes nothing here, {why}" for option in idle if idle[option]]


def _warnings(layout: NeuronOptions, model: Model, blocked: bool) -> list[str]:
    warnings = []
    if model.model_type not in _OPTIMUM_FAMILIES:
        warnings.append(
            f"optimum-neuron 0.4.5 has no training class for {model.model_type}. These shards are named "
            "and cut as for its Llama and NxD's layers, and need a model class that does the same"
        )
    elif any(param.bias for param in model.params.values()):
        warnings.append("the shards hold this model's biases, but optimum-neuron 0.4.5's classes have none")
    if blocked:
        warnings.append(
            "optimum-neuron assumes the tiled KV order. Train these shards with NxD on trn2, and merge them "
            "with neuronpar, not with optimum-cli"
        )
    return warnings


def _trn_config(layout: NeuronOptions) -> dict[str, Any]:
    return {
        "tensor_parallel_size": layout.tp,
        "sequence_parallel_enabled": False,
        "kv_size_multiplier": layout.kv_size_multiplier,
        "pipeline_parallel_size": layout.pp,
        "virtual_pipeline_parallel_size": layout.vpp,
        "pipeline_parallel_num_microbatches": 1,
        "pipeline_parallel_use_zero1_optimizer": False,
        "gradient_checkpointing": False,
        "checkpoint_dir": None,
        "num_local_ranks_per_step": 8,
        "use_xser": layout.xser,
        "async_save": False,
        "fuse_qkv": layout.fuse_qkv,
        "recompute_causal_mask": True,
        "transpose_nki_inputs": True,
    }
