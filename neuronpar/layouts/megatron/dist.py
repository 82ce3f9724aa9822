"""Reading the torch_dist format: global tensors, each stored as chunks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from math import prod
from operator import add
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError, plain
from neuronpar.formats import distcp, torchzip
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import OPTIMIZER, Hints, Place
from neuronpar.layouts.megatron import folder, keys, names, reading, towers, vocabulary
from neuronpar.layouts.megatron.args.from_config import NEEDS
from neuronpar.layouts.megatron.args.saved import Args, args_of, count
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.keys import Expected, Key
from neuronpar.layouts.megatron.optimizer import dist as optimizer
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.share import Share
from neuronpar.models import Model, Role
from neuronpar.plan import Shape, Tensor
from neuronpar.plan.boxes import Box

_OPTIMIZER = re.compile(r"(optimizer|chained_\d+)\.")
_HALVES = ("_w", "_v")  # the endings of gate and up under `singleton_local_shards`


def read(megatron: type[MegatronOptions], place: Place, hints: Hints) -> Contents:
    index = distcp.read(place.weights)
    present = dict.fromkeys(
        name for name in index.tensors if not _OPTIMIZER.match(name) and "._extra_state" not in name
    )
    reading.refuse_adapter(place.weights, present)
    # A wrapper, such as NeMo's `module.`, may have put a prefix on GPTModel's names.
    prefixes = [name.removesuffix(names.EMBEDDING) for name in present if name.endswith(names.EMBEDDING)]
    if not prefixes:
        raise reading.no_embedding(place.weights, present)
    prefix = min(prefixes, key=len)
    common = _common(index)
    args = args_of(common)
    reading.require_room(hints, args, (index.tensors[name].shape for name in present), place.root)
    model, args, warnings = reading.find_run(
        place, hints, args, prefix + names.HEAD in present, megatron(format="bridge")
    )
    _, shape, boxes = index.tensors[prefix + names.EMBEDDING]
    rows, tp = (*shape, 0)[0], count(args, "tensor_model_parallel_size") or len(boxes) or 1
    model, resized = vocabulary.fitted(model, rows, tp, args, place, hints)
    layout = _layout(megatron, args, model, max(rows, model.vocab), present)
    layout = replace(layout, split_layers=reading.is_split(model, present) or None)
    shapes = {name: index.tensors[name].shape for name in present}
    tower = towers.stored(model, shapes, hints.recorded.get(reading.TOWER))
    model, steps = reading.with_annexes(model, present, hints, tower)
    share = reading.share_of(model, hints)
    binder, cutter = Binder(model, layout, share), MegatronCutter(layout, model, steps)
    expected = list(_expected(cutter, tower, prefix, present))
    found = [stored for stored in expected if stored.name in present]
    needed = [stored for stored in found if not share or _may_have_some(stored, share)]
    for stored in needed:
        _require_whole(index, stored, model)
    wanted = {one.name: partial(_has_some, one, share) for one in needed if share and _is_tabled(one, model)}
    for stored, chunks in zip(needed, index.chunks_of([one.name for one in needed], wanted), strict=True):
        for offsets, view in chunks:
            binder.bind([stored.chunk(offsets, view.shape)], {stored.name: view})
    for name, key, _, shape in expected:
        if name not in present:
            pieces = key.weight.place(key.weight.share(1, 0), *key.at((0,) * len(key.lead)))
            binder.bind([Tensor(name, shape, pieces)], {})
    for name in sorted(present.keys() - {stored.name for stored in found}):
        binder.unclaimed[name] = [view for _, view in index.chunks(name)]
    if any(map(_OPTIMIZER.match, (*index.tensors, *index.objects))):
        binder.left_out["optimizer.*"] = OPTIMIZER
    if any(name.startswith("rng_state") for name in index.objects):
        binder.left_out["rng_state"] = reading.RANDOM_STATE
    if any("._extra_state" in name for name in (*index.objects, *index.tensors)):
        binder.left_out["*._extra_state"] = reading.EXTRA_STATE
    whole = partial(read, megatron, place, hints._replace(share=None))
    opened = optimizer.Opened(index, common, args, found, needed, wanted, whole)
    read_training = partial(optimizer.read, opened)
    contents = reading.finish(binder, warnings + resized, steps, place, hints)
    return replace(contents if args_of(common) else reading.narrowed(contents), read_training=read_training)


def _is_tabled(stored: Expected, model: Model) -> bool:
    """Whether it holds the table's tensors, and not those of a tower or a prediction layer."""
    key = stored.key
    pieces = key.weight.place(key.weight.share(1, 0), *key.at((0,) * len(key.lead)))
    return any(piece.name in model.params for piece in pieces)


def _may_have_some(stored: Expected, share: Share) -> bool:
    if not _is_tabled(stored, share.model):
        return share.extras
    return stored.key.layer is None or stored.key.layer in share.layers


def _has_some(stored: Expected, share: Share, box: Box) -> bool:
    (offsets, sizes), axes = box, len(stored.key.lead)
    if axes and prod(sizes[:axes]) == 1 and stored.key.at(offsets[:axes]) not in share.places:
        return False
    return share.meets(stored.chunk(offsets, sizes).pieces)


def damaged(path: str) -> list[str]:
    """Megatron saves its common state in a file or in an object. neuronpar writes both, for every release."""
    index, common = distcp.read(path), storage.join(path, folder.COMMON)
    needs_file = folder.COMMON_STATE not in index.objects or NEEDS in args_of(_common(index))
    return [*index.short_files(), *([common] if needs_file and not storage.exists(common) else [])]


def _common(index: distcp.Index) -> dict[str, Any]:
    path = storage.join(index.folder, folder.COMMON)
    if storage.exists(path):
        saved = torchzip.read(path)
    else:
        saved = index.object(folder.COMMON_STATE) if folder.COMMON_STATE in index.objects else None
        saved = saved[0] if isinstance(saved, list) and saved else saved
    return saved if isinstance(saved, dict) else {}


def _layout(
    megatron: type[MegatronOptions], args: Args, model: Model, rows: int, present: dict[str, None]
) -> MegatronOptions:
    """The layout that saved the checkpoint, as far as it says. Reading depends on the vocabulary's alone."""
    tp, etp = count(args, "tensor_model_parallel_size") or 1, count(args, "expert_tensor_parallel_size")
    local = args.get("transformer_impl") == "local"
    if model.experts and Role.MLP_NORM in model.roles:
        local = not any(name.endswith("pre_mlp_layernorm.weight") for name in present)
    return megatron(
        tp=tp,
        pp=count(args, "pipeline_model_parallel_size") or 1,
        vpp=count(args, "virtual_pipeline_model_parallel_size") or 1,
        ep=count(args, "expert_model_parallel_size") or 1,
        etp=etp if model.experts and etp != tp else None,
        first_stage_layers=count(args, "decoder_first_pipeline_num_layers"),
        last_stage_layers=count(args, "decoder_last_pipeline_num_layers"),
        padded_vocab_size=rows,
        spec="local" if local else "te",
        grouped_gemm=False if model.experts and not local and args.get("moe_grouped_gemm") is False else None,
    )


def _expected(
    cutter: MegatronCutter, tower: towers.Tower | None, wrapper: str, present: dict[str, None]
) -> Iterator[Expected]:
    """Every tensor that the model needs, in the form and under all the spellings that the checkpoint uses."""
    numbered = re.compile(re.escape(wrapper + names.LAYERS) + r"\d")
    stacked = keys.can_stack(cutter) and not any(map(numbered.match, present))
    singletons = not stacked and any(".experts.experts.0." in name for name in present)
    head = [Key(wrapper, cutter.tied_head)] if cutter.tied_head else []
    for key in (*keys.every(cutter, stacked, singletons, wrapper, present), *head, *keys.of_tower(tower)):
        weight = key.weight
        if len(weight.sections) == 2 and key.name + _HALVES[0] in present:
            yield from key.stored(key.name, _HALVES)
            continue
        ending = weight.endings[0] if weight.endings else ""
        spellings = [name for name in weight.spellings if key.prefix + name + ending in present]
        for name in spellings or [weight.key]:
            yield from key.stored(key.prefix + name, weight.endings)


def _require_whole(index: distcp.Index, stored: Expected, model: Model) -> None:
    _, shape, boxes = index.tensors[stored.name]
    where = f"{plain(stored.name)} in {index.folder}"
    if shape != stored.shape:
        key = stored.key
        counts = ["num_hidden_layers"] if key.layer is None and key.lead else []
        counts += ["num_experts"] if key.weight.routed else []
        settings = model.settings.explain(
            *counts, *(size for p in key.weight.params for size in p.form.sizes)
        )
        raise CheckpointError(
            f"{where} has the shape {list(shape)}, but the config ({settings if key.weight.params else 'as a whole'}) "
            f"gives {list(stored.shape)}. Check that the config belongs to these weights"
        )
    if not _tile(shape, *boxes):
        raise CheckpointError(
            f"the {len(boxes)} chunks of {where} do not cover its shape, {list(shape)}, exactly once. The "
            f"{distcp.METADATA} file is damaged, or some ranks did not take part in the save"
        )


@lru_cache(maxsize=32)  # layers are cut alike
def _tile(shape: Shape, *boxes: Box) -> bool:
    """If all but the tensor's own corners cancel in pairs, every element is covered an odd number of times.

    With the right volume, that number is one.
    """
    corners = set(product(*((0, extent) for extent in shape)))
    volume = 0
    for offsets, sizes in boxes:
        if not len(offsets) == len(sizes) == len(shape):
            return False
        if all(sizes):
            volume += prod(sizes)
            corners.symmetric_difference_update(product(*zip(offsets, map(add, offsets, sizes), strict=True)))
    return not corners and volume == prod(shape)
