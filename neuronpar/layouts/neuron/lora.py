"""An adapter's Neuron shards. They come with no model config, so their metadata alone gives the cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError, LayoutError, listing
from neuronpar.formats import jsonfile
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, Output, Place
from neuronpar.layouts.neuron import folder, metadata, specs, write
from neuronpar.layouts.neuron.cut import NeuronCutter
from neuronpar.layouts.neuron.options import NeuronOptions
from neuronpar.layouts.neuron.shards import Shards
from neuronpar.layouts.wrappers import PEFT
from neuronpar.models import Model
from neuronpar.plan import Frame, Held, Shape, Tensor


def read(neuron: type[NeuronOptions], place: Place, hints: Hints) -> Contents:
    _require_lora(hints.config)
    shards = Shards(place)
    if not shards.stages:
        raise CheckpointError(
            f"{shards.tag} lacks {folder.metadata_name(0)}.json, which says how an adapter is cut"
        )
    shapes: dict[str, Shape] = {}
    held = []
    copied_heads: set[str] = set()  # whose gradients are summed, even where there is one head
    shards.opened(shards.files, shards.views)
    for file in shards.files:
        for name, view in shards.views(file).items():
            for pieces in specs.readings(
                name, view.shape, shards.stages[file.rank.pp], shards.tp, file.rank.tp, shapes
            ):
                held.append(Held(f"{name} in {file.name}", view, pieces))
                if name.endswith(("_k", "_v", "_qkv")):
                    copied_heads.update(piece.name for piece in pieces)
    xser = any(name.endswith(".tensors") for name in storage.listdir(place.weights))
    layout = neuron(tp=shards.tp, pp=shards.pp, xser=xser)
    # PEFT makes the uncut tensors without the mark that has their gradients summed.
    uncut = {p.name for one in held for p in one.pieces if p.extent == shapes[p.name]} - copied_heads
    model = Model(hints.config, table=False).having(extras=shapes, library="peft")
    return Contents(
        model=model, layout=layout, held=held, left_out=shards.left_out, drift=shards.drift(uncut)
    )


def _require_lora(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise CheckpointError(f"the adapter has peft_type {config.get('peft_type')!r}; Neuron has only LORA")


def output(layout: NeuronOptions, adapter: Model, entries_of: EntriesOf) -> Output:
    _require_lora(adapter.config)
    if adapter.base is None:
        # Its base_model_name_or_path is not followed: nothing in a checkpoint may lead outside it.
        raise CheckpointError(
            "sharding an adapter needs the config of its base model, which the adapter calls "
            f"{adapter.config.get('base_model_name_or_path')!r}; give it with --config"
        )
    base, shapes, as_one = Model.from_config(adapter.base), adapter.shapes, []
    layout.check(base)
    if layout.format != "optimum" or layout.kv_order != "tiled" or layout.ep > 1:
        raise LayoutError(
            "only optimum-neuron loads adapter shards: they need format optimum and the tiled KV order"
        )
    cutter = NeuronCutter(layout, base)
    tag = f"{folder.DEFAULT_ADAPTER}/{folder.ADAPTER_SHARDS}/"
    files: dict[str, Frame] = {}
    placed: dict[str, Shape] = {}
    for stage in range(layout.pp):
        layers = layout.layers(base, stage)
        tensors = cutter.stage(Rank(pp=stage), layers)
        described, stored = _adapted(metadata.describe(cutter, tensors, layers), tensors, shapes)
        files[f"{tag}{folder.metadata_name(stage)}.json"] = Frame(jsonfile.dumps(described))
        for rank in range(layout.tp):
            state = {}
            for name, shape in stored.items():
                readings = specs.readings(name, shape, metadata.parse(described), layout.tp, rank, placed)
                if rank == 0 and len(readings) > 1:
                    as_one.append([pieces[0].name for pieces in readings])
                if all(piece.name in shapes for piece in readings[0]):  # or else it is refused below
                    state[name] = entries_of(Tensor(name, shape, readings[0]))[0]
            files |= write.rank_frames(layout, tag, Rank(rank, stage), state)
    if wrong := [name for name in {**shapes, **placed} if placed.get(name) != shapes.get(name)]:
        raise LayoutError(
            f"these tensors of the adapter do not fit the layers of its base model on Neuron: {listing(wrong)}. An "
            "adapter must adapt all parts of a fused layer or none, at one rank, and is sharded only if it is plain "
            "LoRA and leaves a tied head alone. Keep it in PEFT's form, or fold it into the base with --merge-adapter"
        )
    files[tag + folder.STARTED] = files[tag + folder.DONE] = Frame(b"1")
    return Output(files, [tag + folder.DONE], config_folder=folder.DEFAULT_ADAPTER + "/", as_one=as_one)


def _adapted(
    base: Mapping[str, Any], tensors: Sequence[Tensor], shapes: Mapping[str, Shape]
) -> tuple[dict[str, Any], dict[str, Shape]]:
    """A stage's metadata once the adapter is attached, and the shapes of one rank's adapter tensors."""
    parameters: dict[str, Any] = {}
    stored: dict[str, Shape] = {}
    adapted = set()
    for tensor in tensors:
        cut = base["parameters"].get(tensor.name)
        module, _, leaf = (PEFT + tensor.name).rpartition(".")
        inputs = (
            shapes.get(f"{PEFT}{piece.name.removesuffix('.weight')}.lora_A.weight") for piece in tensor.pieces
        )
        rank = next((shape[0] for shape in inputs if shape), None)
        if cut is not None and f"{module}.lora_embedding_A" in shapes:
            parameters[name := f"{module}.base_layer.{leaf}"] = cut
            stored |= {name: tensor.shape} if name in shapes else {}
            for name in (f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"):  # whole on every rank
                parameters[f"{name}.default"] = {"tensor_model_parallel": False}
                stored |= {name: shapes[name]} if name in shapes else {}
            continue
        if cut is None or rank is None or len(tensor.shape) != 2:
            if cut is not None:
                parameters[PEFT + tensor.name] = cut
                stored |= {PEFT + tensor.name: tensor.shape} if PEFT + tensor.name in shapes else {}
            continue
        adapted.add(module)
        whole_copy = {"tensor_model_parallel": False}
        factor = {**cut, "partition_stride": 1} if cut["tensor_model_parallel"] else cut
        by_input = cut.get("partition_dim") == 1
        parameters[f"{module}.base_layer.{leaf}"] = cut
        parameters[f"{module}.lora_A.default.weight"] = factor if by_input else whole_copy
        parameters[f"{module}.lora_B.default.{leaf}"] = whole_copy if by_input else factor
        stored[f"{module}.lora_A.weight"] = (rank, tensor.shape[1])
        stored[f"{module}.lora_B.{leaf}"] = (tensor.shape[0], rank)
    modules = []
    for entry in base[metadata.SPECS]:
        name = PEFT + entry["module_fully_qualified_name"]
        kind = "lora" if {f"{name}.qkv_proj", f"{name}.gate_up_proj"} & adapted else None
        marked = [[spec, {**fields, "peft_type": kind}] for spec, fields in entry["specs"]]
        modules.append({"module_fully_qualified_name": name, "specs": marked})
    return {"parameters": parameters, metadata.SPECS: modules}, stored
