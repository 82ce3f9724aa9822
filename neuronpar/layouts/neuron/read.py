"""Reading a Neuron checkpoint. Most of its layout is inferred, since several producers record none."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Literal

from neuronpar import storage
from neuronpar.dtypes import BFLOAT16
from neuronpar.errors import CheckpointError, LayoutError, listing
from neuronpar.layouts import diagnosis
from neuronpar.layouts.base import Rank
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.neuron import cut, drift, folder, nxd_lora, padding
from neuronpar.layouts.neuron.options import NeuronOptions
from neuronpar.layouts.neuron.shards import HEADS, Shards
from neuronpar.layouts.room import require_room
from neuronpar.models import Model, Role
from neuronpar.models.config import CONFIG
from neuronpar.plan import Held, Limits, Source, Tensor


def read(neuron: type[NeuronOptions], place: Place, hints: Hints) -> Contents:
    shards = Shards(place)
    stages = [shards.of_stage(stage) for stage in range(shards.pp)]
    if shards.lora and hints.wrapper:
        raise CheckpointError(
            f"each rank in {place.root} has LoRA factors of its own, which can only be folded in. Load it before you "
            "wrap the model with PEFT"
        )
    if shards.lora:
        shards.fold(hints.fold)
    diagnosis.refuse_by_names(shards.of_stage(0))
    config, padded = padding.trimmed(place.root, hints)
    every = (view.shape for file in shards.files for view in shards.views(file).values())
    require_room(config, every, place.root)
    model = Model(config)
    model.require_table(neuron.name, place.root)
    if not model.causal and any(name in views for views in stages for name in HEADS):
        model = Model(config, with_head=True)
    layout = replace(_infer(neuron, shards, model, padded), qkv_order=_qkv_order(shards, hints))
    try:
        replace(layout, pp=1, vpp=1).check(model)
    except LayoutError as error:
        raise CheckpointError(
            f"{shards.folder} has files for tp={layout.tp}, which does not fit the config: {error}. Is a rank's "
            "file missing, or the config another model's?"
        ) from None
    order, warnings = _kv_order(layout, shards, model, hints)
    layout = replace(layout, kv_order="blocked" if order == "blocked" else "tiled")
    cutter = cut.NeuronCutter(layout, model, order)
    layers = _place_layers(shards, model)
    share = hints.share(model) if hints.share else None
    binder = Binder(model, layout, share)
    ends = (0, shards.pp - 1)
    needed = [f for f in shards.files if not share or share.in_stage(layers[f.rank.pp], f.rank.pp in ends)]
    held = {file: cutter.stage(file.rank, layers[file.rank.pp]) for file in needed}
    if share:
        held = {
            file: tensors for file, tensors in held.items() if any(share.meets(t.pieces) for t in tensors)
        }
    shards.opened(list(held), lambda file: (t.name for t in held[file] if not share or share.meets(t.pieces)))
    for file, tensors in held.items():
        views = shards.views(file)
        if file.rank.ep:  # all but the experts may be on the first expert rank alone
            tensors = [
                t for t in tensors if t.name in views or model.params[t.pieces[0].name].expert is not None
            ]
        binder.bind(tensors, views, file.name)
    opened = binder.finish()
    if cutter.qkv_orders_differ and layout.qkv_order == "parts" and "qkv_order" not in hints.recorded:
        warnings.append(
            f"{shards.tag} is read as the output of NxD's converter, in which a rank has all its rows of Q, then "
            "of K, then of V. NxD Training computes with them head by head, so for it these shards are another "
            f"model. If it saved them, put its files '{folder.STARTED}' and '{folder.USER_CONTENT}' back "
            f"beside {folder.MODEL}/"
        )
    notes = list(shards.notes)
    if padded:
        notes.append(
            f"the vocabulary was padded from {model.vocab} to {padded} rows, and the padding is left out. If "
            f"tokens were added in those rows, keep them with --config {storage.join(place.root, CONFIG)}"
        )
    in_bf16 = any(held.view.dtype is BFLOAT16 for held in opened.held)
    drifting = shards.drift(drift.in_checkpoint(place.root, model, layout.tp, layout.pp, in_bf16))
    if shards.lora and len(shards.files) == shards.tp * shards.pp and _copies_agree(cutter, shards):
        drifting = nxd_lora.drift(model, opened.held)

    def read_training(contents: Contents, tensors: bool) -> Trained | None:
        from neuronpar.layouts.neuron import optimizer

        def parameters(rank: Rank) -> list[Tensor]:
            return shards.in_order(rank, cutter.parameters(rank, layers[rank.pp]))

        ranks = {file.rank for file in shards.files}
        wanted = {file.rank for file in held} if tensors else set()
        return optimizer.read(shards.tag, ranks, wanted, parameters, contents)

    opened = replace(opened, drift=drifting, read_training=read_training)
    return opened.said(left_out=shards.left_out, notes=notes, warnings=warnings)


def _qkv_order(shards: Shards, hints: Hints) -> Literal["heads", "parts"]:
    """Under Megatron-style names. `done` proves nothing, since users add it to the converter's output."""
    if not any(name.startswith(cut.MEGATRON_PREFIX) for name in shards.of_stage(0)):
        return "heads"
    marks = (storage.join(shards.tag, name) for name in (folder.STARTED, folder.USER_CONTENT))
    order = hints.recorded.get("qkv_order") or ("heads" if any(map(storage.exists, marks)) else "parts")
    return "heads" if order == "heads" else "parts"


def _infer(neuron: type[NeuronOptions], shards: Shards, model: Model, padded: int | None) -> NeuronOptions:
    """The layout that the names and shapes of the first rank's tensors show."""
    first = shards.of_stage(0)

    def rows(*endings: str) -> int:
        return next(
            (first[name].shape[0] for name in first if name.endswith(endings) and first[name].shape), 0
        )

    if other := {stage.heads for stage in shards.stages} - {None, (model.heads, model.kv_heads)}:
        raise CheckpointError(
            f"the metadata in {shards.tag} gives {other.pop()} as the numbers of query and KV heads, but the config "
            f"has {model.settings.explain('num_attention_heads', 'num_key_value_heads')}"
        )
    _require_every_tp_rank(shards, model)
    fused = rows(".weight_qkv")
    key_rows = rows(".weight_k") or rows(".key_value.weight") // 2
    if fused:
        key_rows = (fused - model.heads * model.head_dim // shards.tp) // 2
    multiplier = max(1, key_rows * shards.tp // (model.kv_heads * model.head_dim))
    vocabulary = rows("embed_tokens.weight", "word_embeddings.weight")
    megatron = any(name.startswith(cut.MEGATRON_PREFIX) for name in first)
    described = shards.stages or storage.basename(shards.tag) == folder.OLD_SHARDS
    layers = shards.layers(0)
    layout = neuron(
        tp=shards.tp,
        pp=shards.pp,
        vpp=1 + sum(b != a + 1 for a, b in pairwise(layers)) if shards.pp > 1 else 1,
        ep=shards.ep,
        fuse_qkv=bool(fused or rows(".qkv_proj.weight")),
        kv_size_multiplier=multiplier if multiplier > 1 else None,
        xser=any(name.endswith(".tensors") for name in storage.listdir(shards.folder)),
        format="optimum" if described and not megatron else "nxd",
        names="megatron" if megatron else "hf",
        qkv_linear=key_rows > 0 and model.kv_heads % shards.tp == 0,
        fuse_gate_up=not rows(".gate_proj.weight"),
        padded_vocab_size=padded,
    )
    whole = vocabulary == layout.vocab_rows(model)
    if shards.tp > 1 and whole == layout.cuts_vocabulary(model):
        return replace(layout, parallelize_embeddings=not whole)
    return layout


def _require_every_tp_rank(shards: Shards, model: Model) -> None:
    """With no metadata, a missing last rank shows only in the shapes."""
    first = shards.of_stage(0)
    shape = next(
        (first[name].shape for name in first if name.endswith((".o_proj.weight", ".dense.weight"))), ()
    )
    width = model.heads * model.head_dim
    known = any(stage.tp for stage in shards.stages)
    if not known and len(shape) == 2 and shape[0] == model.settings.size("hidden_size") and shape[1]:
        tp, rest = divmod(width, shape[1])
        if not rest and tp > shards.tp:
            try:
                folder.require_grid(shards.folder, shards.files, tp, shards.pp, shards.ep)
            except CheckpointError as error:
                sizes = model.settings.explain("num_attention_heads", "head_dim")
                raise CheckpointError(
                    f"going by the config ({sizes}), {error}, or give the right config"
                ) from None


def _place_layers(shards: Shards, model: Model) -> list[list[int]]:
    layers = [[i for i in shards.layers(stage) if i < model.layers] for stage in range(shards.pp)]
    placed = [i for stage in layers for i in stage]
    if len(placed) != len(set(placed)):
        raise CheckpointError(
            f"several pipeline stages in {shards.folder} list the same layers, and there is no "
            f"{folder.metadata_name(0)}.json to say which are real; copy the metadata files too"
        )
    if absent := sorted(set(range(model.layers)) - set(placed)):
        raise CheckpointError(
            f"the config has {model.settings.explain('num_hidden_layers')}, but the {shards.pp} pipeline stages "
            f"in {shards.folder} hold {len(placed)} layers and lack {listing(f'model.layers.{i}' for i in absent)}. "
            f"Are the files of pp_rank_{shards.pp:02} missing, or is the config another model's?"
        )
    return layers


def _kv_order(layout: NeuronOptions, shards: Shards, model: Model, hints: Hints) -> tuple[str, list[str]]:
    """The order of the copies of KV heads: as recorded, as told, or else as the copies themselves show."""
    told, known = hints.told.get("kv_order"), hints.recorded.get("kv_order")
    if layout.multiplier(model) == 1 or model.kv_heads == 1:
        return told or known or "tiled", []
    # Only NxD's converter mispairs. A wrong "blocked" shows when the copies are compared, so it may be tried.
    if known not in ("tiled", "blocked"):
        known = "tiled" if layout.format == "optimum" and told != "blocked" else None
    if known:
        ignored = (
            f"the KV heads in {shards.folder} are known to be {known}, so the order {told} is ignored for it"
        )
        return known, [] if told in (None, known) else [ignored]
    if told:
        return told, []
    fitting = [
        order
        for order in ("tiled", "blocked")
        if _copies_agree(cut.NeuronCutter(layout, model, order), shards)
    ]
    if len(fitting) != 1:
        raise CheckpointError(
            f"{shards.folder} does not record the order of its copied KV heads, and the copies agree in "
            f"{'both orders' if fitting else 'neither order'}. Give it with --source-kv-order: "
            "tiled (trn1) or blocked (trn2)"
        )
    warning = (
        "the KV heads are in the tiled order, as on trn1. If NxD's converter wrote these shards with "
        f"--hw_backend trn2, their query heads are not: read them with --source-kv-order {cut.MISPAIRED}"
    )
    from_converter = not storage.exists(storage.join(shards.tag, folder.DONE))
    return fitting[0], [warning] if fitting == ["tiled"] and from_converter else []


def _copies_agree(cutter: cut.NeuronCutter, shards: Shards) -> bool:
    """Whether the first layer's copies of each KV head are equal if they lie as `cutter` has them."""
    layer = min(shards.layers(0), default=0)
    params = [cutter.model.find(role, layer) for role in (Role.K, Role.V)]
    shapes = {param.name: param.shape for param in params if param}
    held = [
        Held(tensor.name, views[tensor.name], [piece for piece in tensor.pieces if piece.name in shapes])
        for file in shards.files
        if file.rank == Rank(file.rank.tp) and shapes and (views := shards.unfolded(file))
        for tensor in cutter.layer(file.rank, layer)
        if tensor.name in views and views[tensor.name].shape == tensor.shape
    ]
    return not Source(shapes, held).check_replicas(Limits())
