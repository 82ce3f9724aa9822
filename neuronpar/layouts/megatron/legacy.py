"""Reading the legacy torch format: a folder for each rank, holding that rank's state dict."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from neuronpar import storage
from neuronpar.arithmetic import deal_layers
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, LayoutError, listing, plain
from neuronpar.formats import torchzip
from neuronpar.formats.state_dicts import state_dict, views_of
from neuronpar.layouts.base import Rank
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import OPTIMIZER, Hints, Place
from neuronpar.layouts.megatron import fit, folder, names, reading, vocabulary
from neuronpar.layouts.megatron.args.saved import Args, args_of, count
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.optimizer import legacy as optimizer
from neuronpar.layouts.megatron.optimizer import order
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model, Role
from neuronpar.plan import Shape, Tensor, View

_LAYER = re.compile(re.escape(names.LAYERS) + r"(\d{1,9})\.")
_EXPERT_DOWN = re.compile(r"\.mlp\.experts\.(local_experts\.\d+\.linear_fc2\.weight|linear_fc2\.weight\d+)$")
_MOST_RANKS = 1 << 16


class RankState(NamedTuple):
    folder: str
    numbers: Shape  # those in the folder's name
    args: Args
    iteration: object
    chunks: list[dict[str, View]]
    left_out: dict[str, str]


class _RankFiles:
    """The ranks' files in an iteration's folder, each read when it is first asked for."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.folders = sorted(filter(folder.RANK_FOLDER.fullmatch, storage.listdir(path)), key=_numbers)
        self.read: dict[str, RankState] = {}

    def open(self, wanted: Iterable[str]) -> list[RankState]:
        """All that have been read, with these."""
        new = [name for name in wanted if name not in self.read]
        sample = storage.join(self.path, self.folders[-1], folder.RANK_FILE)
        self.read.update(zip(new, storage.map_io(partial(_read_file, self.path), new, sample), strict=True))
        _require_one_save(self.path, files := [self.read[name] for name in self.folders if name in self.read])
        return files


def read(megatron: type[MegatronOptions], place: Place, hints: Hints) -> Contents:
    path, saved = place.weights, _RankFiles(place.weights)
    files = saved.open(_of_each_stage(saved.folders) if hints.share else saved.folders)
    stored = {name for file in files for chunk in file.chunks for name in chunk}
    model, layout, args, warnings = _run(megatron, place, hints, saved.folders, files)
    by_rank = _ranks(path, saved.folders, layout, model)
    firsts = [saved.read[by_rank[Rank(pp=pp)]] for pp in range(layout.pp)]
    stages = _stages(path, firsts, layout, model)
    layout = _with_end_stages(layout, model, stages)
    model, steps = reading.with_annexes(model, stored, hints, None)
    share = reading.share_of(model, hints)
    binder, cutter = Binder(model, layout, share), MegatronCutter(layout, model, steps)
    _follow_down_projections(cutter, files)

    def tensors_of(rank: Rank) -> Iterator[list[Tensor]]:
        """Of each chunk. Until a rank's file is read, it is taken to have the names of its stage's first."""
        file = saved.read.get(by_rank[rank], firsts[rank.pp])
        for chunk, (layers, views) in enumerate(zip(stages[rank.pp], file.chunks, strict=True)):
            yield list(cutter.chunk(rank, chunk, layers, views))

    needed = [rank for rank in by_rank if cutter.may_hold(share, rank.pp, stages[rank.pp])]
    if share:
        needed = [rank for rank in needed if any(share.meets(t.pieces) for t in chain(*tensors_of(rank)))]
    saved.open(by_rank[rank] for rank in needed)
    # Also of what is outside the share, since they decide the optimizer's buffers.
    types: dict[str, DType] = {}
    for rank, name in sorted(by_rank.items(), key=lambda item: item[0].pp):
        if file := saved.read.get(name):
            for chunk, (tensors, views) in enumerate(zip(tensors_of(rank), file.chunks, strict=True)):
                binder.bind(tensors, views, f"{name} (model{chunk})" if layout.vpp > 1 else name)
                if share:
                    types.update((t.pieces[0].name, views[t.name].dtype) for t in tensors if t.name in views)
            binder.left_out.update(file.left_out)

    def chunks_of(rank: Rank) -> list[list[Tensor]]:
        return [order.parameters(cutter, rank, *one) for one in enumerate(stages[rank.pp])]

    paths = {rank: storage.join(path, name) for rank, name in by_rank.items()}
    read_training = partial(optimizer.read, paths, needed, chunks_of, types, args)
    return replace(reading.finish(binder, warnings, steps, place, hints), read_training=read_training)


def _run(
    megatron: type[MegatronOptions],
    place: Place,
    hints: Hints,
    folders: Sequence[str],
    files: list[RankState],
) -> tuple[Model, MegatronOptions, Args, list[str]]:
    """The model, layout and args that the `files` show, and warnings."""
    path, stored = place.weights, [name for file in files for chunk in file.chunks for name in chunk]
    reading.refuse_adapter(path, stored)
    alike = files * -(-len(folders) // len(files))  # those that were read stand for the others
    shapes = (view.shape for file in alike for views in file.chunks for view in views.values())
    reading.require_room(hints, files[0].args, shapes, place.root)
    has_head = any(names.HEAD in file.chunks[-1] for file in files)
    model, args, warnings = reading.find_run(place, hints, files[0].args, has_head)
    layout = _infer(megatron, path, folders, files, model)
    layout = replace(layout, split_layers=reading.is_split(model, set(stored)) or None)
    rows = _shape(files, names.EMBEDDING)[0] * layout.tp
    model, resized = vocabulary.fitted(model, rows, layout.tp, args, place, hints)
    if rows >= model.vocab:
        layout = replace(layout, padded_vocab_size=rows)
    return model, layout, args, warnings + resized


def _numbers(name: str) -> Shape:
    return tuple(map(int, name.split("_")[2:]))


def _of_each_stage(folders: Iterable[str]) -> list[str]:
    """The first folder for each second number, which is the stage's if there are any."""
    firsts: dict[Shape, str] = {}
    for name in folders:
        firsts.setdefault(_numbers(name)[1:2], name)
    return list(firsts.values())


def _read_file(root: str, name: str) -> RankState:
    path = storage.join(root, name, folder.RANK_FILE)
    saved = state_dict(torchzip.read(path), path)
    keys = ["model"] if "model" in saved else [f"model{i}" for i in range(len(saved)) if f"model{i}" in saved]
    if not keys:
        raise CheckpointError(f"{path} has no 'model' entry, only {listing(saved)}")
    states = [state_dict(saved[key], path) for key in keys]
    if "language_model" in states[0]:
        raise CheckpointError(
            f"{path} holds a model from before Megatron-Core (--use-legacy-models). Bring it to Megatron-Core "
            "with Megatron-LM's tools/checkpoint/convert.py first"
        )
    chunks = [views_of({k: v for k, v in state.items() if "._extra_state" not in k}) for state in states]
    for tensor in (tensor for views in chunks for tensor in views):
        if tensor.endswith("mlp.experts.weight1"):
            raise CheckpointError(
                f"{path} has {plain(tensor)}, from the old grouped GEMM (--moe-use-legacy-grouped-gemm), which "
                "is not supported. Load it with Megatron and save it again with --ckpt-format torch_dist"
            )
    left_out = {}
    if saved.get("optimizer") or storage.exists(storage.join(root, name, folder.DISTRIBUTED)):
        left_out["optimizer"] = OPTIMIZER
    if saved.get("rng_state"):
        left_out["rng_state"] = reading.RANDOM_STATE
    if any("._extra_state" in key for key in states[0]):
        left_out["*._extra_state"] = reading.EXTRA_STATE
    iteration = saved.get("iteration")
    return RankState(
        name, _numbers(name), args_of(saved), iteration if type(iteration) is int else None, chunks, left_out
    )


def _require_one_save(path: str, files: Sequence[RankState]) -> None:
    first = files[0]
    for file in files:
        for what, ours, theirs in (
            ("iteration", first.iteration, file.iteration),
            ("number of virtual chunks", len(first.chunks), len(file.chunks)),
            ("count of numbers in the folder's name", len(first.numbers), len(file.numbers)),
        ):
            if ours != theirs:
                raise CheckpointError(
                    f"the ranks in {path} are not from one save: the {what} is {ours} in {first.folder} and "
                    f"{theirs} in {file.folder}"
                )


def _shape(files: Iterable[RankState], ending: str) -> Shape:
    """Of the first matrix whose name has this ending, or zeros."""
    views = (
        view for file in files for chunk in file.chunks for n, view in chunk.items() if n.endswith(ending)
    )
    return next((view.shape for view in views if len(view.shape) == 2), (0, 0))


def _parts(whole: int, part: int) -> int:
    """Into how many parts of this size something was cut, or 0 if it was not."""
    return whole // part if part and whole % part == 0 else 0


def _infer(
    megatron: type[MegatronOptions],
    path: str,
    folders: Sequence[str],
    files: Sequence[RankState],
    model: Model,
) -> MegatronOptions:
    """The layout that `args` state or, failing those, that the names and shapes show."""
    args, settings = files[0].args, model.settings
    stored = [name for chunk in files[0].chunks for name in chunk]
    tp, *others = (max(column) + 1 for column in zip(*map(_numbers, folders), strict=False))
    pp, ep = (*others, 1, 1)[:2]
    if len(others) == 1 and _second_number_is_ep(files):
        pp, ep = 1, pp
    width = model.heads * settings.size("v_head_dim")
    tp = count(args, "tensor_model_parallel_size") or max(
        tp, _parts(width, _shape(files, "linear_proj.weight")[1])
    )
    layout = megatron(
        tp=tp,
        pp=count(args, "pipeline_model_parallel_size") or pp,
        vpp=len(files[0].chunks),
        ep=count(args, "expert_model_parallel_size") or ep,
        format="torch",
        padded_vocab_size=max(_shape(files, names.EMBEDDING)[0], -(-model.vocab // tp)) * tp,
        spec="te" if _is_te(files) else "local",
    )
    if layout.tp * layout.pp * layout.ep > _MOST_RANKS:
        raise CheckpointError(f"{path} claims the layout {layout}, of more than {_MOST_RANKS:,} ranks")
    if files[0].numbers == (0,) * len(files[0].numbers) and names.EMBEDDING not in stored:
        raise reading.no_embedding(storage.join(path, files[0].folder), stored)
    if model.experts:
        layout = _with_experts(layout, files, model)
    try:
        fit.check_cuts(layout, model)
    except LayoutError as error:
        raise CheckpointError(
            f"the rank folders in {path} do not fit the config: {error}. Is the config another model's?"
        ) from None
    return layout


def _second_number_is_ep(files: Sequence[RankState]) -> bool:
    """A name of two numbers means PP or EP. Every EP rank holds both ends of the model, and no stage does."""
    if stated := count(files[0].args, "pipeline_model_parallel_size"):
        return stated == 1
    return all(
        names.EMBEDDING in file.chunks[0]
        and any(name.startswith("decoder.final_") for name in file.chunks[-1])
        for file in files
    )


def _is_te(files: Iterable[RankState]) -> bool:
    return any(
        name.endswith(".layer_norm_weight") for file in files for chunk in file.chunks for name in chunk
    )


def _with_experts(layout: MegatronOptions, files: Sequence[RankState], model: Model) -> MegatronOptions:
    """Adds what one layer's down projections show: how experts are named and cut, and how many a rank has."""
    for views in (views for file in files for views in file.chunks):
        if found := [(match, views[name]) for name in views if (match := _EXPERT_DOWN.search(name))]:
            (match, view), *_ = found
            layer = match.string[: match.start()]
            local = sum(other.string[: other.start()] == layer for other, _ in found)
            grouped = "local_experts" not in match[1]
            etp = _parts(model.settings.size("moe_intermediate_size"), view.shape[-1] if view.shape else 0)
            # With no args, only the experts' count shows that the last EP rank's folders are missing.
            unstated = layout.ep > 1 and not count(files[0].args, "expert_model_parallel_size")
            return replace(
                layout,
                ep=max(layout.ep, _parts(model.experts, local)) if unstated else layout.ep,
                etp=etp if etp and etp != layout.tp and layout.tp % etp == 0 else None,
                grouped_gemm=None if grouped == layout.grouped else grouped,
            )
    return layout


def _ranks(path: str, folders: Sequence[str], layout: MegatronOptions, model: Model) -> dict[Rank, str]:
    """Requires the folders that Megatron writes. Others within the layout are replicas, and are compared."""
    tp, pp, ep = layout.tp, layout.pp, layout.ep
    grid = (Rank(t, p, e) for p in range(pp) for e in range(ep) for t in range(tp))
    possible = {folder.rank_folder(rank, pp, ep): rank for rank in grid}
    sizes = f"tp={tp}, pp={pp}" + (f", ep={ep}, etp={layout.expert_tp}" if model.experts else "")
    if surplus := [name for name in folders if name not in possible]:
        raise CheckpointError(
            f"{path} is a checkpoint of {sizes}, yet it has {listing(surplus)}, perhaps from another run; "
            "remove what does not belong"
        )
    by_rank = {possible[name]: name for name in folders}
    if missing := [folder.rank_folder(rank, pp, ep) for rank in layout.ranks(model) if rank not in by_rank]:
        raise CheckpointError(
            f"{path} is a checkpoint of {sizes}, but lacks {listing(missing)}. Copy the folders of every rank into it"
        )
    return by_rank


def _stages(
    path: str, files: Sequence[RankState], layout: MegatronOptions, model: Model
) -> list[list[range]]:
    """The global numbers of each chunk's layers, however the pipeline was cut."""
    counts = [
        [len({match[1] for match in map(_LAYER.match, chunk) if match}) for chunk in file.chunks]
        for file in files
    ]
    if (total := sum(map(sum, counts))) != layout.layer_count(model):
        raise CheckpointError(
            f"the config has {model.settings.explain('num_hidden_layers')}, but "
            f"{listing(file.folder for file in files)} in {path} hold {total} layers. Is a pipeline stage "
            "missing, or the config another model's?"
        )
    return deal_layers(counts)


def _with_end_stages(layout: MegatronOptions, model: Model, stages: list[list[range]]) -> MegatronOptions:
    """Gives the end stages their own counts, if that is what describes `stages`."""
    first, last = (sum(map(len, stage)) for stage in (stages[0], stages[-1]))
    for ends in ((None, None), (first, last)):
        candidate = replace(layout, first_stage_layers=ends[0], last_stage_layers=ends[1])
        try:
            if candidate.stages(model) == stages:
                return candidate
        except LayoutError:
            continue
    return layout


def _follow_down_projections(cutter: MegatronCutter, files: Sequence[RankState]) -> None:
    """Megatron 0.12 and 0.13, and the local spec, cut latent attention's down projections by rows."""
    for weight in {
        weight for block in (*cutter.blocks, *dict(cutter.predicting).values()) for weight in block.weights
    }:
        latent = any(param.role in (Role.Q_DOWN, Role.KV_DOWN) for param in weight.params)
        if latent and _shape(files, weight.name)[0] * cutter.layout.tp == weight.shape[0]:
            weight.axis = 0
