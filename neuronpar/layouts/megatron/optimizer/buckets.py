"""The distributed optimizer's flat buffers, which hold a rank's parameters in reverse."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from neuronpar.errors import NoState
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.args.saved import Args, count
from neuronpar.layouts.optimizer import adam
from neuronpar.models.companions import MASTER, MOMENTS
from neuronpar.plan import Held, Tensor, View
from neuronpar.plan.chunked import Chunk, stretch_of
from neuronpar.plan.stores import sliced

KINDS = {**{kind: kind for kind in MOMENTS}, "param": MASTER, "fp32_param": MASTER}
_ALIGNMENT = 64
_LEAST_BUCKET = 40_000_000
ADVICE = (
    "Weights that were frozen, multi-token prediction layers, FP8 parameters and a pipeline of its own layout are not "
    "followed in this form. Have Megatron save it once with --dist-ckpt-optim-fully-reshardable"
)

Vector = Sequence[Chunk]  # in order, with no gaps
Buffer = Mapping[str, Sequence[Vector]]  # each state's buckets


def by_type(contents: Contents, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """The parameters of each of a chunk's buffers."""
    buffers: dict[object, list[Tensor]] = {}
    for tensor in parameters:
        buffers.setdefault(contents.dtypes[tensor.pieces[0].name], []).append(tensor)
    return list(buffers.values())


def held(parameters: Sequence[Tensor], buffer: Buffer, where: str) -> Iterator[Held]:
    for kind, buckets in buffer.items():
        lengths = [bucket[-1][0][0] + bucket[-1][1].shape[0] for bucket in buckets]
        for tensor, bucket, start in _places(parameters, lengths, where):
            yield from adam.held(kind, tensor, stretch_of(buckets[bucket], start, tensor.shape), where)


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _places(
    parameters: Sequence[Tensor], lengths: Sequence[int], where: str
) -> list[tuple[Tensor, int, int]]:
    """Each parameter's bucket, and its start there."""
    places, bucket, start = [], 0, 0
    for tensor in reversed(parameters):
        end = start + prod(tensor.shape)
        if bucket == len(lengths) or end > lengths[bucket]:
            break
        places.append((tensor, bucket, start))
        bucket, start = (bucket + 1, 0) if _aligned(end) >= lengths[bucket] else (bucket, _aligned(end))
    if len(places) < len(parameters) or bucket < len(lengths):
        raise misfit(where, parameters, sum(lengths))
    return places


def misfit(where: str, parameters: Sequence[Tensor], length: int) -> NoState:
    return NoState(
        f"{where} has a buffer of {length:,} elements, in which the rank's {len(parameters)} parameters of "
        f"{sum(prod(one.shape) for one in parameters):,} elements do not lie as Megatron lays them out. {ADVICE}"
    )


def coalesced(
    saved: Mapping[str, View], parameters: Sequence[Tensor], size: int | None, tied: bool, where: str
) -> Buffer:
    """The buckets of a buffer that was saved as one vector. With `tied`, the embedding has one to itself."""
    lengths, end = [], 0
    for tensor in reversed(parameters):
        alone = tied and tensor.name in (names.EMBEDDING, names.HEAD)
        if alone and end:
            lengths.append(_aligned(end))
            end = 0
        end = _aligned(end) + prod(tensor.shape)
        if alone or (size and end >= size):
            lengths.append(end)
            end = 0
    lengths += [end] if end else []
    buffer: dict[str, list[Vector]] = {}
    for kind, view in saved.items():
        if view.shape != (sum(lengths),):
            raise misfit(where, parameters, prod(view.shape))
        buffer[kind], start = [], 0
        for length in lengths:
            buffer[kind].append([((0,), sliced(view, [slice(start, start := start + length)]))])
    return buffer


def size_of(args: Args, elements: int) -> int | None:
    """The size at which the first chunk of the first stage closes a bucket. The rank has that many `elements`."""
    if not args.get("overlap_grad_reduce"):
        return None
    if buckets := count(args, "ddp_num_buckets"):
        return elements // buckets
    replicas = (count(args, "data_parallel_size") or 1) * (count(args, "context_parallel_size") or 1)
    return count(args, "ddp_bucket_size") or max(_LEAST_BUCKET, 1_000_000 * replicas)
