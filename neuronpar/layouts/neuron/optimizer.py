"""A Neuron run's optimizer: torch's own state on each rank, or with ZeRO-1 a block of rows on each replica."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, NoState, listing, plain
from neuronpar.formats import torchzip, xser
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.disk import Output
from neuronpar.layouts.neuron import folder, write
from neuronpar.layouts.neuron.cut import NeuronCutter
from neuronpar.layouts.neuron.folder import RankFile
from neuronpar.layouts.neuron.options import NeuronOptions
from neuronpar.layouts.optimizer import adam, numbering, trainer, trainer_files
from neuronpar.layouts.training import Group, Training, names_in
from neuronpar.models.companions import MASTER, MOMENTS
from neuronpar.plan import Entry, Frame, Held, Shape, Tensor
from neuronpar.plan.chunked import Chunk, assembled
from neuronpar.plan.compose import concat, part
from neuronpar.plan.stores import sliced

TRAINER = "optimum-neuron"
_BASE, _SHAPES, _MASTERS = "base_state", "shape_info", "sharded_master_weights"


class _Saved(NamedTuple):
    """One file's. Under ZeRO the masters are among each parameter's state."""

    path: str
    adam: adam.Saved
    shapes: Mapping[Any, Any] | None  # of the parameters, under ZeRO


def read(
    tag: str,
    ranks: Collection[Rank],
    wanted: Collection[Rank],
    parameters: Callable[[Rank], Sequence[Tensor]],
    contents: Contents,
) -> Trained | None:
    """Finds the bytes of the `wanted` ranks' state. A rank's `parameters` are in its model's order."""
    if not (files := _files(tag, contents.root, ranks)):
        return None
    replicas, share = max(file.replica for file in files) + 1, contents.share
    files = [f for f in files if f.rank in wanted or (f.rank == Rank(pp=f.rank.pp) and not f.replica)]
    saved: dict[Rank, list[_Saved]] = {}
    for file, one in zip(files, storage.map_io(_read_file, files, files[-1].path), strict=True):
        saved.setdefault(file.rank, []).append(one)
    for stage in sorted({rank.pp for rank in saved}):
        adam.require_one_step(
            {one.path: one.adam.state for rank in saved if rank.pp == stage for one in saved[rank]}
        )
    grouped = {rank: _grouped(own[0], parameters(rank)) for rank, own in saved.items()}
    first = saved[Rank()][0]
    masters = any(MASTER in state for state in first.adam.state.values())
    stages = [group for rank, own in grouped.items() if rank == Rank(pp=rank.pp) for group in own]
    form = "AdamW on each rank" if first.shapes is None else f"ZeRO-1 with dp={replicas}"
    run = adam.training(form, stages, first.path, masters=masters)
    run = replace(run, doubts=_stages_behind(run, grouped, tag))
    run = replace(run, groups=_merged(run.groups), replicas=None if first.shapes is None else replicas)
    _require_every_block(first, grouped[Rank()], replicas)

    def held(rank: Rank) -> list[Held]:
        keys = (key for group in saved[rank][0].adam.groups for key in group["params"])
        return [
            one
            for key, (tensor, state) in zip(keys, chain(*(own for _, own in grouped[rank])), strict=True)
            if not share or share.meets(tensor.pieces)
            for kind in (*MOMENTS, MASTER)
            if kind in state
            for one in _held(kind, key, tensor, saved[rank])
        ]

    each = storage.map_io(held, [rank for rank in saved if rank in wanted], first.path)
    run = trainer_files.with_files(run, contents.root, TRAINER)
    return replace(run, warnings=_on_schedule(run)), list(chain(*each))


def _files(tag: str, root: str, ranks: Collection[Rank]) -> list[RankFile]:
    where, lone = storage.join(tag, folder.OPTIM), storage.join(root, "optimizer.pt")
    if not storage.is_dir(where):
        return (
            [RankFile(Rank(), 0, "optimizer.pt", lone)] if len(ranks) == 1 and storage.is_file(lone) else []
        )
    if any(name.endswith(".distcp") for name in storage.listdir(where)):
        raise NoState(f"{where} was saved with NxD's use_zero1_dcp, which is not supported")
    files = folder.rank_files(where)
    if any(rank.ep for rank in ranks):
        raise NoState(f"{where} is from a run with expert parallelism, whose optimizer is not supported")
    replicas = range(max(file.replica for file in files) + 1)
    present = {(file.rank, file.replica) for file in files}
    expected = {(rank, replica) for rank in ranks for replica in replicas}
    for problem, odd in (("lacks", expected - present), ("also has", present - expected)):
        if odd:
            names = sorted(folder.file_name(rank, False, replica) for rank, replica in odd)
            raise CheckpointError(
                f"{where} {problem} {listing(names)}; it must have the files of one run's ranks"
            )
    return files


def _read_file(file: RankFile) -> _Saved:
    value = xser.read(file.path)
    if not isinstance(value, dict) or _BASE not in value:
        return _Saved(file.path, adam.parse(value, file.path), None)
    saved, shapes, masters = adam.parse(value, file.path, _BASE), value.get(_SHAPES), value.get(_MASTERS)
    for key, master in masters.items() if isinstance(masters, dict) else ():
        if saved.state.get(key):
            saved.state[key][MASTER] = master
    if not isinstance(shapes, dict):
        raise NoState(f"{file.path} has no {_SHAPES}, so nothing shows whether its blocks make whole tensors")
    return _Saved(file.path, saved, shapes)


def _grouped(saved: _Saved, parameters: Sequence[Tensor]) -> adam.Grouped:
    def shape_of(own: adam.Saved, key: object) -> Shape | None:
        if saved.shapes is None:
            return numbering.moment_shape(own, key)
        shape = saved.shapes.get(key)
        return tuple(shape) if isinstance(shape, (list, tuple)) else None

    known = {tensor.name: tensor for tensor in parameters}
    listed = [group.get("param_names") for group in saved.adam.groups]
    if all(
        isinstance(own, list) and all(type(name) is str and name in known for name in own) for own in listed
    ):
        named = [[known[name] for name in own or ()] for own in listed]
        return numbering.settle(saved.adam, [named], saved.path, shape_of)
    return numbering.in_orders(saved.adam, [parameters], saved.path, shape_of)


def _stages_behind(run: Training, grouped: Mapping[Rank, adam.Grouped], tag: str) -> list[str]:
    """Layers that were unfrozen late look the same, so this is no reason to refuse."""
    latest = {
        rank.pp: max((run.step_of(one.tensor) for _, own in groups for one in own if one.state), default=0)
        for rank, groups in grouped.items()
        if rank == Rank(pp=rank.pp)
    }
    return [
        f"the optimizer in {tag} is at step {run.step}, but all of its pipeline stage {stage} is at step {step}. "
        f"Unless those layers began training later, the files of pp_rank_{stage:02} are from an earlier save"
        for stage, step in latest.items()
        if 0 < step < run.step
    ]


def _merged(groups: Sequence[Group]) -> list[Group]:
    """Each stage has groups of its own."""
    alike: dict[str, Group] = {}
    for settings, names in groups:
        earlier = alike.get(repr(settings), Group(settings, []))
        alike[repr(settings)] = Group(settings, list(dict.fromkeys([*earlier.names, *names])))
    return list(alike.values())


def _require_every_block(saved: _Saved, grouped: adam.Grouped, replicas: int) -> None:
    stepped = (one for _, own in grouped for one in own if one.state and saved.shapes is not None)
    if largest := max(stepped, key=lambda one: one.tensor.shape, default=None):
        view, rows = torchzip.as_view(largest.state[MOMENTS[0]]), largest.tensor.shape[0]
        if view and view.shape and view.shape[0] * replicas < rows:
            raise NoState(
                f"{storage.parent(saved.path)} has only {view.shape[0] * replicas} of the {rows} rows of the state of "
                f"{plain(largest.tensor.name)}. Unless the files of some dp_rank were not copied, the rest is lost: "
                "under ZeRO-1 with several replicas, optimum-neuron's trainer saves one replica's share. Passing the "
                "bare NeuronZero1Optimizer to save_pretrained saves all of it"
            )


def _held(kind: str, key: object, tensor: Tensor, replicas: Sequence[_Saved]) -> Iterator[Held]:
    views = [torchzip.as_view(one.adam.state.get(key, {}).get(kind)) for one in replicas]
    if replicas[0].shapes is None:
        for saved, view in zip(replicas, views, strict=True):
            yield from adam.held(kind, tensor, view, saved.path)
        return
    rows, *rest = tensor.shape
    block = -(-rows // len(views))
    chunks: list[Chunk] = []
    for index, (saved, view) in enumerate(zip(replicas, views, strict=True)):
        if view is None or view.shape != (block, *rest):
            raise CheckpointError(
                f"{saved.path} should have a block of {[block, *rest]} of the {kind} of {plain(tensor.name)}, as one "
                f"of {len(views)} replicas. Are some files missing, or from another run?"
            )
        chunks.append(
            ((index * block, *(0 for _ in rest)), sliced(view, [slice(max(rows - index * block, 0))]))
        )
    yield from adam.held(kind, tensor, assembled(tensor.shape, chunks), replicas[0].path)


def _on_schedule(run: Training) -> list[str]:
    path = run.files.get(TRAINER, {}).get(trainer_files.SCHEDULER)
    scheduler = torchzip.read(path) if isinstance(path, str) else None
    rates, used = (
        scheduler.get("_last_lr") if isinstance(scheduler, dict) else None,
        run.groups[0].settings["lr"],
    )
    if not isinstance(rates, list) or rates[:1] == [used]:
        return []
    due = listing(f"{rate:.12g}" if isinstance(rate, float) else rate for rate in rates[:1])
    return [
        f"the run's learning rate is {used}, though its schedule has come to {due}: under ZeRO-1, "
        "optimum-neuron's scheduler does not reach the optimizer. A trainer that follows the schedule will drop to that"
    ]


def untrained(layout: NeuronOptions, contents: Contents) -> list[str]:
    """The weights that have no moments, and are not fused with one that has."""
    model = contents.model
    if not (frozen := [name for name in model.params if name not in model.states[MOMENTS[0]]]):
        return []
    layout.check(model)
    cutter = NeuronCutter(layout, model)
    tensors = (t for pp in range(layout.pp) for t in cutter.parameters(Rank(pp=pp), layout.layers(model, pp)))
    trained = set(names_in(tensor for tensor in tensors if contents.has_state(MOMENTS[0], tensor)))
    return [name for name in frozen if name not in trained]


def added(output: Output, layout: NeuronOptions, contents: Contents) -> Output:
    model, run = contents.model, contents.training
    assert run
    replicas = (layout.dp or run.replicas or 1) if layout.zero1 else 1
    cutter = NeuronCutter(layout, model)
    files: dict[str, Frame] = {}
    changed: dict[str, None] = {}
    fused: dict[str, None] = {}
    tag = f"{folder.SHARDS}/" if layout.format == "optimum" else ""
    # It spares a norm by its class, which it does not know for qwen3, or else by its name.
    spared = numbering.LAYER_NORMS if model.model_type == "qwen3" else numbering.TRAINER
    for rank in layout.ranks(model):
        tensors = cutter.parameters(rank, layout.layers(model, rank.pp))
        entries = [contents.entries(tensor)[0] for tensor in tensors if run.trains(tensor)]
        groups = adam.regrouped(run, numbering.split(entries, spared), TRAINER).groups
        changed |= dict.fromkeys(name for _, own in groups for name in run.settings_for(own)[1])
        stepped = names_in(entry for entry in entries if contents.has_state(MOMENTS[0], entry))
        fused |= dict.fromkeys(name for name in stepped if name not in model.states[MOMENTS[0]])
        for replica in range(replicas):
            saved = (
                _zero(contents, groups, replicas, replica)
                if layout.zero1
                else adam.state_dict(contents, groups)
            )
            files |= write.frames(
                layout, f"{tag}{folder.OPTIM}/", folder.file_name(rank, False, replica), saved
            )
    if tag:
        files |= trainer.files(run, [settings for settings, _ in groups], TRAINER)
    into = (
        f"a NeuronZero1Optimizer over dp={replicas} (--dp)"
        if layout.zero1
        else "a dict for a plain optimizer"
    )
    note = (
        f"resume in your own script with neuronx_distributed.load_checkpoint({'FOLDER' if tag else 'PARENT'}, "
        f"tag={folder.SHARDS if tag else 'FOLDER'!r}, model=model, optimizer=optimizer), where optimizer is {into}, "
        "with a group for the weights that decay and one for the rest"
    )
    warnings = [*output.warnings, *adam.changed_group(run, list(changed), TRAINER)]
    if fused:
        warnings.append(
            f"these have no state but are fused with weights that do, so they get zeros and will be trained: "
            f"{listing(fused, 4)}"
        )
    return replace(
        output,
        files={**files, **output.files},
        notes=[*output.notes, note, *trainer.notes(run, TRAINER)],
        warnings=warnings,
    )


def _zero(
    contents: Contents, groups: Sequence[tuple[dict[str, Any], Sequence[Entry]]], replicas: int, replica: int
) -> dict[str, object]:
    """Without masters, NxD would take the weights from before the load for them."""
    whole = [entry for _, entries in groups for entry in entries]
    blocks = [_block(contents, entry, replicas, replica) for entry in whole]
    assert contents.training
    state = {
        index: {
            "step": torchzip.Scalar(contents.training.step_of(entry)),
            **{kind: adam.in_float32(contents, kind, blocks[index]) for kind in MOMENTS},
        }
        for index, entry in enumerate(whole)
        if contents.has_state(MOMENTS[0], entry)  # of the whole tensor, since a block may be all frozen rows
    }
    return {
        "state": {},
        "param_groups": adam.numbered(groups),
        _BASE: state,
        _SHAPES: dict(enumerate(list(entry.shape) for entry in whole)),
        _MASTERS: dict(enumerate(adam.in_float32(contents, MASTER, entry) for entry in blocks)),
    }


def _block(contents: Contents, entry: Entry, replicas: int, replica: int) -> Entry:
    """Rows of zeros fill up the last blocks."""
    tensor, (rows, *rest) = Tensor(entry.name, entry.shape, entry.pieces), entry.shape
    size, origin = -(-rows // replicas), (0,) * len(rest)
    real = range(rows)[replica * size : (replica + 1) * size]
    parts = [part(tensor, (real.start, *origin), (len(real), *rest))] if real else []
    if len(real) < size:
        row = part(tensor, (0, *origin), (1, *rest))
        parts += [row._replace(pieces=list(map(contents.zeros, row.pieces)))] * (size - len(real))
    _, shape, pieces = concat(entry.name, parts)
    return entry._replace(shape=shape, pieces=pieces)
