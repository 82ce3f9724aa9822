"""Reading the optimizer of the torch_dist format, whose state is named as the weights are or lies in buckets."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from operator import mul
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, NoState, plain
from neuronpar.formats import distcp
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.megatron import folder, keys
from neuronpar.layouts.megatron.args.saved import Args
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.optimizer import buckets, flat, order, run
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.optimizer import adam, masters
from neuronpar.models.companions import MASTER, STATES
from neuronpar.models.roles import BY_TOKENS
from neuronpar.plan import Held, Limits, Shape, Source, Tensor
from neuronpar.plan.boxes import Box
from neuronpar.plan.chunked import Chunk, unflattened

_CHAIN = r"(?:chained_(?P<chain>\d+)\.)?optimizer\."
_NAMED = re.compile(_CHAIN + r"state\.(?P<state>[^.]+)\.(?P<weight>.+)")
_RANKS = _CHAIN + r"distributed\.dp_group_idx_(?P<rank>\d+)\."
_BUCKET = re.compile(
    _RANKS + r"gbuf_idx_(?P<buffer>\d+)\.dtype_.*\.bucket_idx_(?P<bucket>\d+)\.(?P<state>\w+)"
)
_OBJECT = re.compile(_RANKS + r"(?P<what>optimizer|param_state)/shard_0_1")

Owner = tuple[bool, int]  # of flat buffers: whether they are the experts', and the number of the rank
Buffers = Callable[[Owner], list[Any]]


class Opened(NamedTuple):
    """What reading the weights has found."""

    saved: distcp.Index
    common: Mapping[str, Any]
    args: Args
    weights: Sequence[keys.Expected]
    needed: Sequence[keys.Expected]  # those that may have some of the caller's share
    tests: Mapping[str, Callable[[Box], bool]]  # of whether a box of one of those has any
    whole: Callable[[], Contents]  # reads the weights again, with no regard to a share


def read(opened: Opened, contents: Contents, tensors: bool) -> Trained | None:
    index, common, args = opened.saved, opened.common, opened.args
    named = list(filter(None, map(_NAMED.fullmatch, index.tensors)))
    bucketed = list(filter(None, map(_BUCKET.fullmatch, index.tensors)))
    objects = list(filter(None, map(_OBJECT.fullmatch, index.objects)))
    if not (named or objects):
        return None
    # Stages differ in their groups, and the last has the head's.
    each = sorted((one for one in objects if one["what"] == "optimizer"), key=lambda one: int(one["rank"]))
    ends = [
        *{_chain(one): one for one in reversed(each)}.items(),
        *{_chain(one): one for one in each}.items(),
    ]
    saved = [(chain, _object(index, one)) for chain, one in sorted(ends, key=lambda end: end[0])]
    groups = run.groups_in([*run.chained(common.get("optimizer")), *(own for _, own in saved)])
    states = {match["state"] for match in (*named, *bucketed)}
    adam.require_adam(states - {"param", "fp32_param"}, index.folder)
    form = f"Megatron's {_form(opened, named, bucketed)} optimizer"
    training = run.training(form, contents.model, common, groups, args, index.folder)
    path = storage.join(index.folder, folder.COMMON)
    files = {run.TRAINER: {folder.COMMON: path}} if storage.exists(path) else {}
    training = replace(training, masters=not named or bool(states & {"param", "fp32_param"}), files=files)
    if not tensors:
        return training, []
    if named:
        held = list(_by_name(opened, named))
        return training.of(name for one in held for name in _weights_of(one)), held
    of_experts = {
        chain for chain, own in saved if all(g.get("is_expert_parallel") for g in run.groups_in([own]))
    }
    found: dict[Owner, dict[Any, Any]] = {}
    for match in bucketed or [one for one in objects if one["what"] == "param_state"]:
        found.setdefault((_chain(match) in of_experts, int(match["rank"])), {})[match.string] = match
    return training, _by_rank(opened, contents, found)


def _chain(match: re.Match[str]) -> int:
    return int(match["chain"] or 0)


def _object(index: distcp.Index, match: re.Match[str]) -> Any:
    value = index.object(match.string)
    return value[0] if isinstance(value, list) and value else value


def _weights_of(held: Held) -> Iterator[str]:
    return (piece.name.rpartition(":")[0] for piece in held.pieces)


def _form(opened: Opened, named: Sequence[object], bucketed: Sequence[object]) -> str:
    stated = (
        one.get("param_state_sharding_type") for one in run.chained(opened.common.get("optimizer")) if one
    )
    otherwise = "plain" if named else "dp_reshardable" if bucketed else "dp_zero_gather_scatter"
    return plain(str(next(stated, None) or otherwise))


def _by_name(opened: Opened, matches: Sequence[re.Match[str]]) -> Iterator[Held]:
    index = opened.saved
    states: dict[str, dict[str, str]] = {}
    for match in matches:
        if match["state"] in buckets.KINDS:
            states.setdefault(match["weight"], {}).setdefault(buckets.KINDS[match["state"]], match.string)
    wanted = [(weight, *state) for weight in opened.needed for state in states.get(weight.name, {}).items()]
    shards = {key: _shard(index, weight, key) for weight, _, key in wanted}
    tests = {
        key: partial(_test_cell, test, shard) if (shard := shards[key]) else test
        for weight, _, key in wanted
        if (test := opened.tests.get(weight.name))
    }
    tensors: dict[tuple[str, Shape, Shape], Tensor] = {}
    for (weight, kind, key), chunks in zip(wanted, index.chunks_of(list(shards), tests), strict=True):
        if shard := shards[key]:
            chunks = list(_from_grid(shard, chunks))
        for offsets, view in chunks:
            if (box := (weight.name, offsets, view.shape)) not in tensors:
                tensors[box] = weight.chunk(offsets, view.shape)
            yield Held(key, view, STATES[kind].follow(tensors[box], {}).pieces)


def _shard(index: distcp.Index, weight: keys.Expected, key: str) -> Shape | None:
    """Up to 0.14 a state is a grid of its weight's shards, each flattened and then cut over the replicas.

    Gives the shape of one shard, or None for a state that is shaped like its weight.
    """
    shape, stored = weight.shape, index.tensors[key].shape
    if len(stored) != len(shape) + 1:
        padded = any(param.role in BY_TOKENS for param in weight.key.weight.params)
        if stored[1:] != shape[1:] or (stored != shape and not padded):
            raise NoState(f"{plain(key)} in {index.folder} has the shape {list(stored)}, not {list(shape)}")
        return None
    shard = tuple(size // max(count, 1) for size, count in zip(shape, stored, strict=False))
    if prod(stored) != prod(shape) or prod(shard) != stored[-1] or any(
        prod(sizes[:-1]) != 1 for _, sizes in index.boxes(key)
    ):  # fmt: skip
        raise NoState(
            f"{plain(key)} has the shape {list(stored)}, which is no grid of the weight's {list(shape)}"
        )
    return shard


def _test_cell(test: Callable[[Box], bool], shard: Shape, box: Box) -> bool:
    return test((tuple(map(mul, box[0], shard)), shard))


def _from_grid(shard: Shape, chunks: Sequence[Chunk]) -> Iterator[Chunk]:
    for (*cell, start), view in chunks:
        vector = view._replace(shape=view.shape[-1:], strides=view.strides[-1:])
        for offset, part in unflattened(shard, range(start, start + view.shape[-1]), vector, 0):
            yield tuple(map(sum, zip(map(mul, cell, shard), offset, strict=True))), part


def _by_rank(opened: Opened, contents: Contents, found: Mapping[Owner, Mapping[str, Any]]) -> list[Held]:
    """Where the settings do not say which modules the model was built of, the masters do."""
    stated = contents.layout
    assert isinstance(stated, MegatronOptions)
    buffers = cache(lambda place: _buffers(opened.saved, list(found[place].values())))
    layouts = list(_layouts(opened, stated, found, buffers, bool(contents.model.experts)))
    if contents.share:
        contents = opened.whole() if layouts[1:] else _with_all_types(opened, contents)
    failures = []
    for layout in layouts:
        try:
            held = list(_in_layout(opened, contents, layout, found, buffers))
        except NoState as error:
            failures.append(error)
            continue
        model = contents.model.having(states={MASTER: contents.model.params})
        if not layouts[1:] or not masters.strays(Source(model.shapes, [*contents.held, *held]), Limits()):
            return held
    if len(failures) == len(layouts):
        raise failures[0]
    raise NoState(
        f"{opened.saved.folder} does not say how its model was built, and in no known order do the masters round to "
        f"the weights. {buckets.ADVICE}"
    )


def _with_all_types(opened: Opened, contents: Contents) -> Contents:
    """The weights outside a share take up room in the buffers too, each in that of its type."""
    types = {
        (param.role, param.bias): dtype
        for weight in opened.weights
        if isinstance(dtype := opened.saved.tensors[weight.name].dtype, DType)
        for param in weight.key.weight.params
    }
    params = contents.model.params.items()
    others = {name: types[kind] for name, param in params if (kind := (param.role, param.bias)) in types}
    return replace(contents, types=others | contents.dtypes)


def _layouts(
    opened: Opened, stated: MegatronOptions, owners: Collection[Owner], buffers: Buffers, sparse: bool
) -> Iterator[MegatronOptions]:
    args, layout = opened.args, stated
    dense, experts = (sum(own is side for own, _ in owners) for side in (False, True))
    if "tensor_model_parallel_size" not in args:
        tp = len({offsets for offsets, _ in opened.saved.tensors[opened.weights[0].name].chunks})
        pp = max(dense // tp, 1)
        vpp = len(buffers((False, 0))) if (False, 0) in owners else 1
        layout = replace(stated, tp=tp, pp=pp, vpp=vpp, ep=max(experts // tp // pp, 1))
    for spec in [layout.spec] if "transformer_impl" in args else ("te", "local"):
        for grouped in (
            [args.get("moe_grouped_gemm")] if "moe_grouped_gemm" in args or not sparse else (True, False)
        ):
            yield replace(layout, spec=spec, grouped_gemm=bool(grouped))


def _buffers(index: distcp.Index, matches: Sequence[re.Match[str]]) -> list[Any]:
    """One rank's, in order: each state's buckets, or what was gathered into one object."""
    if matches[0].re is _OBJECT:
        return [_object(index, match) for match in sorted(matches, key=_chain)]
    matches = [match for match in matches if match["state"] in buckets.KINDS]
    matches.sort(key=lambda match: (_chain(match), int(match["buffer"]), int(match["bucket"])))
    buffers: dict[tuple[int, str], dict[str, list[buckets.Vector]]] = {}
    for match, chunks in zip(matches, index.chunks_of([match.string for match in matches]), strict=True):
        chunks.sort(key=lambda chunk: chunk[0])
        if len(index.tensors[match.string].shape) != 1 or not chunks:
            raise CheckpointError(f"{plain(match.string)} in {index.folder} is not a vector")
        buffer = buffers.setdefault((_chain(match), match["buffer"]), {})
        buffer.setdefault(buckets.KINDS[match["state"]], []).append(chunks)
    return list(buffers.values())


def _in_layout(
    opened: Opened,
    contents: Contents,
    layout: MegatronOptions,
    owners: Collection[Owner],
    buffers: Buffers,
) -> Iterator[Held]:
    cutter, stages, etp = (
        MegatronCutter(layout, contents.model),
        layout.stages(contents.model),
        layout.expert_tp,
    )
    apart, share = any(experts for experts, _ in owners), contents.share
    for experts, number in sorted(owners):
        where = f"dp_group_idx_{number} of {'the experts in ' if experts else ''}{opened.saved.folder}"
        if experts:
            rank = Rank(pp=number // etp // layout.ep, ep=number // etp % layout.ep, etp=number % etp)
        else:
            rank = Rank(number % layout.tp, number // layout.tp)
        if rank.pp >= layout.pp:
            raise NoState(f"{where} is of no rank that the saved layout, {layout}, has")
        if not cutter.may_hold(share, rank.pp, stages[rank.pp]):
            continue
        chunks = [order.parameters(cutter, rank, *one) for one in enumerate(stages[rank.pp])]
        side = experts if apart else None
        if share and not any(share.meets(one.pieces) for own in flat.part_of(chunks, side) for one in own):
            continue
        saved = buffers((experts, number))
        if "buckets_coalesced" in saved[0]:
            yield from flat.of_coalesced(contents, chunks, side, saved, opened.args, rank.pp, where)
        else:
            for _, parameters, buffer in flat.paired(contents, flat.part_of(chunks, side), saved, where):
                yield from buckets.held(parameters, buffer, where)
