"""The sharded_state files: each worker's state dict, in as many safetensors files as it took."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.dtypes import FLOAT32
from neuronpar.errors import CheckpointError, Incomplete, LayoutError, listing, plain
from neuronpar.formats import safetensors
from neuronpar.layouts.binder import Binder, layer_of
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Output, Place
from neuronpar.layouts.vllm.cut import GATE_UP, SCALES, Cutter
from neuronpar.layouts.vllm.options import VLLMOptions
from neuronpar.models import Model, Role
from neuronpar.plan import View, small

PATTERNS = ("model-rank-*-part-*.safetensors", "model-pp-*-tp-*-part-*.safetensors")
_NAME = re.compile(r"model-(?:rank|pp-(\d{1,4})-tp)-(\d{1,4})-part-\d+\.safetensors")
_ONE = safetensors.Constant(FLOAT32, (), struct.pack("<f", 1))
# An engine saves no metadata, so this tells that no kernel has had the tensors.
_AS_LOADED = {"tensors": "as loaded"}

_Workers = Mapping[tuple[int, int], Mapping[str, View]]  # by PP and TP rank


def _stem(pp: int, tp: int, staged: bool) -> str:
    return f"model-pp-{pp}-tp-{tp}-part-" if staged else f"model-rank-{tp}-part-"


def output(layout: VLLMOptions, model: Model, entries_of: EntriesOf) -> Output:
    if layout.width > layout.tp:
        raise LayoutError(
            f"vLLM's sharded_state files are named without the data-parallel rank, so they cannot hold {layout}; "
            f"ep can be 1 or {layout.tp}, with no etp"
        )
    cutter, files = Cutter(layout, model), {}
    for rank in layout.ranks(model):
        # The loader knows each tensor only by the name that sorts first.
        kept = (min(names, key=lambda tensor: tensor.name) for names in cutter.held(rank))
        entries = [entry for tensor in kept for entry in entries_of(tensor)]
        name = _stem(rank.pp, rank.tp, layout.pp > 1) + "0.safetensors"
        files[name] = safetensors.frame(entries, _AS_LOADED, dict.fromkeys(cutter.scales(rank), _ONE))
    return Output(files, markers=[])


def locate(path: str) -> list[Place]:
    if not storage.is_dir(path):
        folder = storage.parent(path)
        return [Place(folder, folder)] if _NAME.fullmatch(storage.basename(path)) else []
    return [Place(path, path)] if any(map(_NAME.fullmatch, storage.listdir(path))) else []


def read(make: Callable[..., VLLMOptions], root: str, config: Mapping[str, Any]) -> Contents:
    model = Model(config)
    model.require_table("vllm", root)
    workers, as_loaded = _workers(root)
    layout = _layout(make, model, workers, root)
    cutter, binder, scales = Cutter(layout, model), Binder(model, layout), []
    for rank in layout.ranks(model):
        views = dict(workers[rank.pp, rank.tp])
        for name in [name for name in views if name.endswith(layout.derived)]:
            view = views.pop(name)
            binder.left_out[name] = "the engine's own state, not the model's"
            scales += [(name, view)] if name.endswith(SCALES) else []
        tensors = [
            tensor
            for names in cutter.held(rank)
            for tensor in [one for one in names if one.name in views] or names[:1]
        ]
        binder.bind(tensors, views, _stem(rank.pp, rank.tp, layout.pp > 1) + "*.safetensors")
    return binder.finish().said(warnings=[*_tuned(scales), *(() if as_loaded else _doubts(layout, model))])


def _tuned(scales: list[tuple[str, View]]) -> Iterable[str]:
    values = small.read([view for _, view in scales]) if scales else []
    if tuned := {name: None for (name, _), own in zip(scales, values, strict=True) if set(own) != {1}}:
        yield f"{listing(tuned, 2)} are not 1, and are left out; a quantized KV cache would need them"


def _doubts(layout: VLLMOptions, model: Model) -> Iterable[str]:
    """What an engine's files do not show."""
    if layout.tp > 1 and any(row.roles == (Role.GATE, Role.UP) for row in model.family.rows):
        yield (
            f"how vLLM cuts the gate_up_proj of {model.model_type} depends on its version and model_impl, which it "
            "does not record. Unless those were 0.35 and the default, check the result with verify or by generating"
        )
    if model.experts:
        yield (
            "vLLM saves experts as its kernels hold them, and does not record how. They are read as those of "
            "moe_backend='triton', in linear placement. From FlashInfer's kernels, the default on recent NVIDIA "
            "GPUs, or AITER's, the result is wrong; check it with verify or by generating"
        )


def _workers(root: str) -> tuple[_Workers, bool]:
    """Every worker's tensors, and whether all are known to be as loaded."""
    matches = [match for name in sorted(storage.listdir(root)) if (match := _NAME.fullmatch(name))]
    staged = matches[0][1] is not None
    if staged != (matches[-1][1] is not None):
        raise CheckpointError(
            f"{root} has both {matches[0][0]} and {matches[-1][0]}, which are of two saves; remove the stale files"
        )
    paths = [storage.join(root, match[0]) for match in matches]
    parts = storage.map_io(safetensors.read_with_metadata, paths, paths[-1])
    workers: dict[tuple[int, int], dict[str, View]] = defaultdict(dict)
    as_loaded = True
    for match, (views, metadata) in zip(matches, parts, strict=True):
        own = workers[int(match[1] or 0), int(match[2])]
        if twice := sorted(own.keys() & views.keys()):
            raise CheckpointError(
                f"{plain(twice[0])} is in both {plain(own[twice[0]].store.name)} and {match[0]}; remove the stale file"
            )
        own.update(views)
        as_loaded &= _AS_LOADED.items() <= metadata.items()
    return dict(workers), as_loaded


def _layout(make: Callable[..., VLLMOptions], model: Model, workers: _Workers, root: str) -> VLLMOptions:
    """The names give the ranks. The shapes tell of last ranks that are absent, and how the experts lie."""
    Cutter(make(), model)
    pp, tp = (max(axis) + 1 for axis in zip(*workers, strict=True))
    every = {name: view.shape for views in workers.values() for name, view in views.items()}
    out = model.find(Role.OUT, 0)
    shape = next((shape for name, shape in every.items() if name.endswith("o_proj.weight")), ())
    if out and len(shape) == 2 and shape[1] and out.shape[1] % shape[1] == 0:
        tp = max(tp, out.shape[1] // shape[1])
    stems = (_stem(p, t, pp > 1) for p in range(pp) for t in range(tp) if (p, t) not in workers)
    if absent := next(stems, None):
        raise Incomplete(
            f"{root} lacks {absent}*.safetensors, of a model that is cut for tp={tp} and pp={pp}"
        )
    stacks = {shape[:2] for name, shape in every.items() if name.endswith(GATE_UP) and len(shape) == 3}
    layout = make(tp=tp, pp=pp, ep=1 if all(count == model.experts for count, _ in stacks) else tp)
    counts = [len({layer_of(name) for name in workers[stage, 0]} - {None}) for stage in range(pp)]
    if all(counts) and sum(counts) == model.layers and counts != list(map(len, layout.stages(model))):
        layout = replace(layout, layer_partition=",".join(map(str, counts)))
    layout.check(model)
    _require_all_experts(layout, model, workers, root)
    return layout


def _require_all_experts(layout: VLLMOptions, model: Model, workers: _Workers, root: str) -> None:
    for name in (name for stage in range(layout.pp) for name in workers[stage, 0] if name.endswith(GATE_UP)):
        shapes = [views[name].shape for views in workers.values() if name in views]
        if len(shapes) < layout.tp or any(len(shape) != 3 for shape in shapes):
            return  # which the Binder reports
        needed = 2 * model.experts * model.settings.size("moe_intermediate_size")
        if (rows := sum(shape[0] * shape[1] for shape in shapes)) < needed:
            raise Incomplete(
                f"the files in {root} have {rows} of the {needed} rows of {plain(name)}. If the config is theirs, the "
                "engine had data-parallel ranks, which save over one another's files"
            )
