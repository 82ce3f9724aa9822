"""The forms that are cut by rank and hold no names: from each rank's parameters and buffers to their state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from neuronpar.errors import NoState
from neuronpar.formats import torchzip
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.megatron.args.saved import Args
from neuronpar.layouts.megatron.optimizer import buckets, order, run
from neuronpar.layouts.optimizer import adam, numbering
from neuronpar.models.companions import MASTER
from neuronpar.plan import Held, Tensor

Chunks = Sequence[Sequence[Tensor]]  # the parameters of each of a rank's virtual chunks


def part_of(chunks: Chunks, experts: bool | None) -> list[list[Tensor]]:
    """Only the routed experts, all but them, or with None everything."""
    return [[one for one in chunk if experts in (None, order.is_expert(one.name))] for chunk in chunks]


def paired(
    contents: Contents, chunks: Chunks, buffers: Sequence[Any], where: str
) -> Iterator[tuple[int, list[Tensor], Any]]:
    """Each buffer with the number of its chunk and its parameters."""
    expected = [(i, own) for i, chunk in enumerate(chunks) for own in buckets.by_type(contents, chunk)]
    if len(expected) != len(buffers):
        raise NoState(
            f"{where} has {len(buffers)} buffers where {len(expected)} are expected. {buckets.ADVICE}"
        )
    return ((index, own, buffer) for (index, own), buffer in zip(expected, buffers, strict=True))


def of_coalesced(
    contents: Contents,
    chunks: Chunks,
    experts: bool | None,
    saved: Sequence[Any],
    args: Args,
    stage: int,
    where: str,
) -> Iterator[Held]:
    """`saved` has what each optimizer over these parameters gathered from its data-parallel ranks."""
    try:
        buffers = [own for one in saved for key in one if type(key) is int for own in one[key].values()]
        kept = [
            {key: torchzip.as_view(own[key]) for key in own if key != "numel_unpadded"} for own in buffers
        ]
    except (AttributeError, TypeError):
        raise NoState(
            f"{where} is not as the distributed optimizer of Megatron-Core 0.6 and later saves it"
        ) from None
    size = buckets.size_of(args, sum(prod(one.shape) for chunk in chunks for one in chunk))
    tied = contents.model.tied_head and contents.layout.options()["pp"] > 1
    for chunk, parameters, own in paired(contents, part_of(chunks, experts), kept, where):
        adam.require_adam(own.keys() - {"param"}, where)
        views = {buckets.KINDS[key]: view for key, view in own.items() if view and key in buckets.KINDS}
        buffer = buckets.coalesced(views, parameters, None if stage or chunk else size, tied, where)
        yield from buckets.held(parameters, buffer, where)


def of_numbered(
    contents: Contents,
    chunks: Chunks,
    experts: bool | None,
    optimizer: Mapping[str, Any],
    args: Args,
    where: str,
) -> Iterator[Held]:
    """The optimizer that is not distributed. Within a group it has the 16-bit parameters' masters, in their order."""
    saved, params = adam.parse(run.inner(optimizer), where), contents.model.params
    groups: list[list[Tensor]] = [[] for _ in saved.groups]
    for tensor in (tensor for chunk in part_of(chunks, experts) for tensor in chunk):
        groups[run.group_of(params[tensor.pieces[0].name], saved.groups, args)].append(tensor)
    grouped = numbering.settle(saved, [groups], where)
    yield from adam.moments(grouped, where)
    masters = optimizer.get("fp32_from_fp16_params")
    for tensors, own in zip(groups, masters if isinstance(masters, list) else (), strict=False):
        halves = [one for one in tensors if contents.dtypes[one.pieces[0].name].size == 2]
        if not isinstance(own, list) or len(own) != len(halves):
            raise numbering.unsettled(where, "a group has not one master for each of its 16-bit weights")
        for tensor, master in zip(halves, own, strict=True):
            yield from adam.held(MASTER, tensor, torchzip.as_view(master), where)
