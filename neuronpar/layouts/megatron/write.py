"""The files of a Megatron checkpoint, in either format."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle, product
from typing import Any

from neuronpar.dtypes import FLOAT32, DType
from neuronpar.formats import distcp, jsonfile, torchzip
from neuronpar.formats.pickles import Global, Record
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Output
from neuronpar.layouts.megatron import bridge, folder, keys, names, prediction, reading, spare, towers
from neuronpar.layouts.megatron.args import flags, mixers
from neuronpar.layouts.megatron.args.from_config import Architecture
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.keys import Key
from neuronpar.layouts.megatron.optimizer import write as optimizer
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model
from neuronpar.plan import Entry, Frame, Slot, Tensor, whole
from neuronpar.plan.compose import put

_BACKENDS = {
    "sharded_backend": "torch_dist", "sharded_backend_version": 1,
    "common_backend": "torch", "common_backend_version": 1,
}  # fmt: skip
_BRIDGE_COMMON = {
    "checkpoint_version": 3.0, "iteration": 0,
    "content_metadata": {"singleton_local_shards": False, "chained_optim_avoid_prefix": True},
}  # fmt: skip
# Threads write different files, so each rank's layers are dealt over this many.
_FILES_PER_RANK = 2


def output(
    layout: MegatronOptions, model: Model, entries_of: EntriesOf, trained: Contents | None = None
) -> Output:
    """With the optimizer of `trained`, it is an iteration that a run goes on from."""
    wanted = layout.format != "torch" if layout.prediction_layers is None else layout.prediction_layers
    steps = prediction.among_extras(model) if wanted else None
    cutter = MegatronCutter(layout, model, steps, writing=True)
    dtype = entries_of(whole(model.embedding.name, model.embedding.shape))[0].dtype
    run = optimizer.resumed(layout, trained) if trained else None
    iteration = run.common["iteration"] if run else 0 if layout.format == "bridge" else None
    top = folder.RELEASE if iteration is None else folder.of_iteration(iteration)
    if layout.format == "bridge":
        result = _for_bridge(cutter, entries_of, dtype, steps.count if steps else 0)
    else:
        result = _for_megatron_lm(cutter, entries_of, dtype, steps.count if steps else 0, trained, run)
    result.files = {f"{top}/{name}": frame for name, frame in result.files.items()}
    result.markers = [f"{top}/{name}" for name in result.markers]
    trackers = {folder.TRACKER: Frame(str(top if iteration is None else iteration).encode())}
    if layout.format == "bridge":
        trackers[folder.STATE_TRACKER] = result.files[f"{top}/{folder.STATE}"]
        result.tokenizer_folder = f"{top}/{folder.TOKENIZER}/"
    result.files |= trackers
    result.markers = [*result.markers, *trackers]
    if steps:
        result.recorded = {**result.recorded, reading.PREDICTION: {"in": top, "fused": steps.fused}}
    if model.family.unused:
        result.recorded = {**result.recorded, reading.SPARE: spare.among_extras(model)}
    return result


def _for_megatron_lm(
    cutter: MegatronCutter,
    entries_of: EntriesOf,
    dtype: DType,
    predicting: int,
    trained: Contents | None,
    run: optimizer.Resumed | None,
) -> Output:
    """The files of an iteration's folder."""
    layout, model = cutter.layout, cutter.model
    architecture = Architecture(model)
    architecture.values |= mixers.of_layout(layout, model, predicting)
    if predicting and not layout.is_hybrid(model) and not prediction.is_like_the_last(model):
        architecture.needs.append("prediction layers that are of another kind than the last layer")
    args = flags.saved_args(layout, model, architecture, dtype)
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
        # Megatron reads only common.pt up to 0.18, and has deprecated it since.
        files = _distributed(cutter, entries_of, common, None, trained)
        files[folder.COMMON] = torchzip.frame(common, "common")
        marker = folder.BACKENDS
    warning = (
        "the weights are exact, but Megatron's flags alone compute a different model than this "
        f"{model.model_type}. Your model provider must supply: {'; '.join(architecture.needs)}"
    )
    return Output(
        files,
        [marker],
        notes=[flags.resuming(args, run.flags), *run.notes] if run else flags.notes(args),
        warnings=[*([warning] if architecture.needs else []), *(run.warnings if run else [])],
    )


def _for_bridge(cutter: MegatronCutter, entries_of: EntriesOf, dtype: DType, predicting: int) -> Output:
    model, tower = cutter.model, towers.among_extras(cutter.model)
    wide = reading.in_float32(model)

    def widened(tensor: Tensor) -> Sequence[Entry]:
        entries = entries_of(tensor)
        return [entries[0]._replace(dtype=FLOAT32)] if tensor.pieces[0].name in wide else entries

    files = _distributed(cutter, widened if wide else entries_of, _BRIDGE_COMMON, tower, None)
    own = bridge.frames(cutter.layout, model, dtype, predicting, _is_stacked(cutter))
    recorded: dict[str, Any] = {reading.TOWER: tower.prefixes} if tower else {}
    return replace(own, files=files | own.files, markers=[folder.BACKENDS], recorded=recorded)


def _distributed(
    cutter: MegatronCutter,
    entries_of: EntriesOf,
    common: Mapping[str, Any],
    tower: towers.Tower | None,
    trained: Contents | None,
) -> dict[str, Frame]:
    wrapper = towers.LANGUAGE if tower else ""
    every = [*keys.every(cutter, _is_stacked(cutter), wrapper=wrapper), *keys.of_tower(tower)]
    objects = dict.fromkeys(_object_keys(every), [None])  # noqa: RUF024  nothing changes the list
    # Only a GPTModel does not ask for this one, and a family's own class may not be one.
    if cutter.layout.is_hybrid(cutter.model) or cutter.model.family.needs:
        objects[f"{wrapper}output_layer._extra_state/shard_0_1"] = [None]
    # With a file of its own for the common state, those of tensors do not depend on it, and a resume can keep them.
    apart = {f"__0_{2 * _FILES_PER_RANK + 1}.distcp": (folder.COMMON_STATE, [common])}
    chunks, aliases = _chunks(cutter, entries_of, tower), {}
    if trained:
        chunks, aliases = chunks | optimizer.chunks(trained, chunks), optimizer.aliases(chunks)
    files = distcp.frames(chunks, objects, apart, aliases=aliases)
    return files | {folder.BACKENDS: Frame(jsonfile.dumps(_BACKENDS))}


def _is_stacked(cutter: MegatronCutter) -> bool:
    """Megatron-Bridge lists each layer's kind where the family can have dense ones first, and so numbers them."""
    dense_first = cutter.model.family.defaults.keys() & {"first_k_dense_replace", "moe_layer_start_index"}
    listed = cutter.layout.format == "bridge" and bool(dense_first)
    return keys.can_stack(cutter) and not listed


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


def _chunks(
    cutter: MegatronCutter, entries_of: EntriesOf, tower: towers.Tower | None
) -> dict[str, list[distcp.Chunk]]:
    """Each element once, cut as the ranks hold it and in a file of the first rank that does.

    Files that take parts of the same rows list the same names in the same order, which lets the engine read
    those rows once. So what TP cuts, what ETP cuts and what nothing cuts go to different files.
    """
    layout, model = cutter.layout, cutter.model
    tp, etp, stacked = layout.tp, layout.expert_tp, _is_stacked(cutter)
    wrapper = towers.LANGUAGE if tower else ""
    per_stage = len(layout.ranks(model)) // layout.pp
    experts = [cutter.experts(Rank(ep=ep)) for ep in range(layout.ep)]
    files: dict[tuple[int, int], list[distcp.Chunk]] = {}

    def add(key: Key, file: tuple[int, int], parts: int, places: Iterable[tuple[int, ...]]) -> None:
        """Appends the matrices at `places` to the files of `parts` consecutive ranks."""
        weight, lead = key.weight, (0,) * len(key.lead)
        stored = key.stored(key.name, weight.endings)
        cuts = [
            (
                files.setdefault((file[0] + part, file[1]), []),
                name,
                shape,
                at and put(at, 0, at[0] - start),
                cut,
            )
            for part in range(parts)
            for (name, _, start, shape), (at, extent) in zip(cycle(stored), weight.boxes(parts, part))
            for cut in [weight.cut((at, extent), lead)]
        ]
        for index in places:
            layer, expert = key.at(index)
            for chunks, name, shape, offsets, cut in cuts:
                (entry,) = entries_of(Tensor(name, cut.shape, weight.place(cut, layer, expert)))
                chunks.append(distcp.Chunk(name, shape, index + offsets, entry))

    def add_key(key: Key, stage: int, turn: int, layer: int | None = None) -> None:
        if key.weight.routed:
            for ep, own in enumerate(experts):
                places = [key.index_of(layer, expert) for expert in own]
                add(key, (stage * per_stage + ep * etp, _FILES_PER_RANK + turn), etp, places)
        elif key.weight.axis is None:
            add(key, (stage * per_stage, 2 * _FILES_PER_RANK), 1, [key.index_of(layer, None)])
        else:
            add(key, (stage * per_stage, turn), tp, [key.index_of(layer, None)])

    for key in keys.of_tower(tower):
        for number in range(key.lead[0]) if key.lead else [None]:
            add_key(key, 0, 0, number)
    for weight in cutter.first:
        add_key(Key(wrapper, weight), 0, 0)
    for stage, chunks in enumerate(layout.stages(model)):
        layers = list(chain(*chunks))
        for position, layer in enumerate(layers):
            for key in keys.of_layer(cutter, layer, stacked, wrapper=wrapper):
                add_key(key, stage, position * _FILES_PER_RANK // len(layers), layer)
    for key in (
        *(Key(wrapper, weight) for weight in cutter.last),
        *keys.of_prediction(cutter, wrapper=wrapper),
    ):
        add_key(key, layout.pp - 1, _FILES_PER_RANK - 1)
    return {f"__{rank}_{number}.distcp": files[rank, number] for rank, number in sorted(files)}


def _object_keys(every: Iterable[Key]) -> Iterator[str]:
    """Every `_extra_state` that any spec or version asks for. Megatron ignores those that it does not."""
    states = {name: key.lead for key in every for name in names.extra_states(key.name, te=True)}
    for name, lead in states.items():
        shape = ".".join(map(str, lead or (1,)))
        for index in product(*(map(str, range(size)) for size in lead or (1,))):
            yield f"{name}/shard_{'.'.join(index)}_{shape}"
