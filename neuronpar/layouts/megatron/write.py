"""The files of a Megatron checkpoint, in either format."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, product
from typing import Any

from neuronpar.formats import distcp, jsonfile, torchzip
from neuronpar.formats.pickles import Global, Record
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Output
from neuronpar.layouts.megatron import folder, keys, names
from neuronpar.layouts.megatron.args import flags
from neuronpar.layouts.megatron.args.from_config import Architecture
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.keys import Key
from neuronpar.layouts.megatron.optimizer import write as optimizer
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model
from neuronpar.plan import Entry, Frame, Slot, Tensor, whole

_BACKENDS = {
    "sharded_backend": "torch_dist", "sharded_backend_version": 1,
    "common_backend": "torch", "common_backend_version": 1,
}  # fmt: skip
# Threads write different files, so each rank's layers are dealt over this many.
_FILES_PER_RANK = 2


def output(
    layout: MegatronOptions, model: Model, entries_of: EntriesOf, trained: Contents | None = None
) -> Output:
    """With the optimizer of `trained`, it is an iteration that a run goes on from."""
    cutter, architecture = MegatronCutter(layout, model), Architecture(model)
    dtype = entries_of(whole(model.embedding.name, model.embedding.shape))[0].dtype
    args = flags.saved_args(layout, model, architecture, dtype)
    run = trained and optimizer.resumed(layout, trained)
    common: dict[str, Any] = {
        "args": Record(Global("argparse", "Namespace"), (), args | run.args if run else args),
        "checkpoint_version": 3.0,
        "iteration": 0,
        "num_floating_point_operations_so_far": 0,
        **(run.common if run else {}),
    }
    if layout.format == "torch":
        files = _rank_files(cutter, entries_of, common)
        marker = next(iter(files))  # Megatron looks for the first rank's
    else:
        objects: dict[str, list[object]] = {key: [None] for key in _object_keys(cutter)}
        # Megatron reads only common.pt up to 0.18, and has deprecated it since. With a file of its own for the
        # newer form, the files of tensors do not depend on the args, and a resume can keep them.
        apart = {f"__0_{2 * _FILES_PER_RANK + 1}.distcp": (folder.COMMON_STATE, [common])}
        chunks, aliases = _chunks(cutter, entries_of), {}
        if trained:
            chunks, aliases = chunks | optimizer.chunks(trained, chunks), optimizer.aliases(chunks)
        files = distcp.frames(chunks, objects, apart, aliases=aliases)
        files[folder.COMMON] = torchzip.frame(common, "common")
        files[folder.BACKENDS] = Frame(jsonfile.dumps(_BACKENDS))
        marker = folder.BACKENDS
    tracked = str(common["iteration"]) if run else folder.RELEASE
    top = folder.of_iteration(common["iteration"]) if run else folder.RELEASE
    files = {f"{top}/{name}": frame for name, frame in files.items()}
    files[folder.TRACKER] = Frame(tracked.encode())
    warning = (
        "the weights are exact, but Megatron's flags alone compute a different model than this "
        f"{model.model_type}. Your model provider must supply: {'; '.join(architecture.needs)}"
    )
    return Output(
        files,
        [f"{top}/{marker}", folder.TRACKER],
        notes=[flags.resuming(args, run.flags), *run.notes] if run else flags.notes(args),
        warnings=[*([warning] if architecture.needs else []), *(run.warnings if run else [])],
    )


def _rank_files(cutter: MegatronCutter, entries_of: EntriesOf, common: Mapping[str, Any]) -> dict[str, Frame]:
    """The files of one stage differ in nothing but their tensors' bytes, so they share one frame."""
    layout, model = cutter.layout, cutter.model
    stages, files = layout.stages(model), {}
    frames: dict[tuple[object, ...], Frame] = {}
    for rank in layout.ranks(model):
        chunks = [
            [entries_of(tensor)[0] for tensor in cutter.chunk(rank, chunk, layers)]
            for chunk, layers in enumerate(stages[rank.pp])
        ]
        entries = list(chain(*chunks))
        kind = (rank.pp, *[entry.dtype.name for entry in entries])
        if kind not in frames:
            saved = {**common, **_state_dicts(cutter, rank.pp, chunks)}
            frames[kind] = torchzip.frame(saved, folder.RANK_FILE.removesuffix(".pt"))
        data, slots = frames[kind]
        files[f"{folder.rank_folder(rank, layout.pp, layout.ep)}/{folder.RANK_FILE}"] = Frame(
            data,
            [Slot(entry, slot.position, slot.crc_at) for entry, slot in zip(entries, slots, strict=True)],
        )
    return files


def _state_dicts(cutter: MegatronCutter, stage: int, chunks: Sequence[Sequence[Entry]]) -> dict[str, object]:
    layout = cutter.layout
    states: list[dict[str, Entry | None]] = [OrderedDict() for _ in chunks]
    for state, entries in zip(states, chunks, strict=True):
        for entry in entries:
            state[entry.name] = entry
            state.update(dict.fromkeys(names.extra_states(entry.name, layout.spec == "te")))
    if stage == layout.pp - 1 and cutter.model.head:
        states[-1]["output_layer._extra_state"] = None
    return {f"model{chunk}" if layout.vpp > 1 else "model": state for chunk, state in enumerate(states)}


def _chunks(cutter: MegatronCutter, entries_of: EntriesOf) -> dict[str, list[distcp.Chunk]]:
    """Each element once, cut as the ranks hold it and in a file of the first rank that does.

    Files that take parts of the same rows list the same names in the same order, which lets the engine read
    those rows once. So what TP cuts, what ETP cuts and what nothing cuts go to different files.
    """
    layout, model = cutter.layout, cutter.model
    tp, etp, stacked = layout.tp, layout.expert_tp, keys.can_stack(model)
    per_stage = len(layout.ranks(model)) // layout.pp
    files: dict[tuple[int, int], list[distcp.Chunk]] = {}

    def add(key: Key, file: tuple[int, int], parts: int, places: Iterable[tuple[int, ...]]) -> None:
        """Appends the matrices at `places` to the files of `parts` consecutive ranks."""
        weight, name, shape, lead = key.weight, key.name, key.lead + key.weight.shape, (0,) * len(key.lead)
        cuts = [
            (files.setdefault((file[0] + part, file[1]), []), box[0], weight.cut(box, lead))
            for part in range(parts)
            for box in weight.boxes(parts, part)
        ]
        for index in places:
            layer, expert = key.at(index)
            for chunks, offsets, cut in cuts:
                (entry,) = entries_of(Tensor(name, cut.shape, weight.place(cut, layer, expert)))
                chunks.append(distcp.Chunk(name, shape, index + offsets, entry))

    def add_shared(key: Key, stage: int, turn: int, index: tuple[int, ...] = ()) -> None:
        if key.weight.axis is None:
            add(key, (stage * per_stage, 2 * _FILES_PER_RANK), 1, [index])
        else:
            add(key, (stage * per_stage, turn), tp, [index])

    for weight in cutter.first:
        add_shared(Key("", weight), 0, 0)
    for stage, chunks in enumerate(layout.stages(model)):
        layers = list(chain(*chunks))
        for position, layer in enumerate(layers):
            turn = position * _FILES_PER_RANK // len(layers)
            for key in keys.of_layer(cutter, layer, stacked):
                if not key.weight.routed:
                    add_shared(key, stage, turn, key.index_of(layer, None))
                    continue
                for ep in range(layout.ep):
                    places = [key.index_of(layer, expert) for expert in cutter.experts(layer, Rank(ep=ep))]
                    add(key, (stage * per_stage + ep * etp, _FILES_PER_RANK + turn), etp, places)
    for weight in cutter.last:
        add_shared(Key("", weight), layout.pp - 1, _FILES_PER_RANK - 1)
    return {f"__{rank}_{number}.distcp": files[rank, number] for rank, number in sorted(files)}


def _object_keys(cutter: MegatronCutter) -> Iterator[str]:
    """Every `_extra_state` that any spec or version asks for. Megatron ignores those that it does not."""
    every = keys.every(cutter, keys.can_stack(cutter.model))
    states = {name: key.lead for key in every for name in names.extra_states(key.name, te=True)}
    for name, lead in states.items():
        shape = ".".join(map(str, lead or (1,)))
        for index in product(*(map(str, range(size)) for size in lead or (1,))):
            yield f"{name}/shard_{'.'.join(index)}_{shape}"
