"""The ranks' parts of one tensor, as torch pickles them: DTensors, ShardedTensors, or plain replicas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from neuronpar.errors import CheckpointError, plain
from neuronpar.formats import limits, torchzip
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import Global, Record
from neuronpar.plan import Shape, View
from neuronpar.plan.chunked import Chunk, Stored, assembled, is_complete
from neuronpar.plan.placements import Cut, local_boxes
from neuronpar.plan.stores import Unreadable, sliced

_MOST_BLOCKS = 4096


class _Part(NamedTuple):
    """One rank's. A DTensor's `local` tensor has its place only once the mesh's sizes are known."""

    shape: Shape
    chunks: list[Chunk]
    local: View | None = None
    coordinate: Shape = ()
    placements: tuple[
        tuple[int, int] | None, ...
    ] = ()  # for each axis of the mesh, the axis cut and its blocks


def joined(name: str, values: Mapping[str, object]) -> Stored:
    """The tensor that these values, by the files that hold them, make up."""
    parts: dict[str, _Part] = {}
    chunks: list[Chunk] = []
    try:
        for file, value in values.items():
            part = parts[file] = _part(value)
            first = next(iter(parts.values()))
            if (part.shape, part.placements) != (first.shape, first.placements):
                raise Malformed(
                    f"has the shape {list(part.shape)}, and rank 0's {list(first.shape)}, or is placed otherwise. "
                    "Are the files from different runs?"
                )
        # Each release of torch keeps the mesh's sizes elsewhere, but all ranks' coordinates give them too.
        sizes = [
            max(column) + 1 for column in zip(*(part.coordinate for part in parts.values()), strict=True)
        ]
        for file in parts:
            chunks += _chunks(parts[file], sizes)
    except Malformed as error:
        raise CheckpointError(f"{plain(name)} in {file} {error}") from None
    if not chunks or not is_complete(tensor := assembled(first.shape, chunks)):
        raise CheckpointError(
            f"{file} and the other ranks' files hold only part of {plain(name)}, {list(first.shape)}. A rank's file "
            "is missing, or is a copy of another's"
        )
    return tensor


def _part(value: object) -> _Part:
    if isinstance(value, Record) and value.kind == torchzip.WRAPPER and value.args:
        kind, wrapper, state = value.args
        reader = {"DTensor": _dtensor, "ShardedTensor": _sharded}.get(
            kind.name if type(kind) is Global else ""
        )
        try:
            if reader:
                return reader(limits.counts(wrapper[2], "shape"), state)
        except (AttributeError, LookupError, TypeError, ValueError, Malformed):
            raise Malformed(
                f"is a {kind.name} in a form that is not known here. Merge it with the trainer's own tool, such as "
                "`python -m verl.model_merger`"
            ) from None
    view = torchzip.as_view(value)
    if view is None:
        raise Malformed("is not a tensor")
    return _Part(view.shape, [((0,) * len(view.shape), view)])


def _fields(state: Any) -> dict[str, Any]:
    """An object's state has its attributes, or those and its slots."""
    state = state.state if isinstance(state, Record) else state
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state or {})


def _view(value: object) -> View:
    view = torchzip.as_view(value)
    if view is None or isinstance(view.store, Unreadable):
        raise TypeError
    return view


def _dtensor(shape: Shape, state: Any) -> _Part:
    fields = _fields(state)
    spec = _fields(fields["_spec"])
    coordinate = _fields(spec["mesh"])["_coordinate_on_dim"]
    placements = tuple(_placement(one, len(shape)) for one in spec["placements"])
    strided = any(one and one[1] > 1 for one in placements)
    if not strided and any(list(one.args[1]) != sorted(one.args[1]) for one in spec.get("shard_order") or ()):
        raise ValueError  # the mesh's axes cut one of the tensor's in another order than their own
    if len(coordinate := limits.counts(coordinate, "coordinate")) != len(placements):
        raise ValueError
    return _Part(shape, [], _view(fields["_local_tensor"]), coordinate, placements)


def _placement(placement: Record, axes: int) -> tuple[int, int] | None:
    if placement.kind.name == "Replicate":
        return None
    fields = _fields(placement)
    blocks = {"Shard": 1, "_StridedShard": fields.get("split_factor")}[placement.kind.name]
    if type(blocks) is not int or not 0 < blocks <= _MOST_BLOCKS:
        raise ValueError
    return range(axes)[fields["dim"]], blocks


def _sharded(shape: Shape, state: Any) -> _Part:
    chunks = []
    for shard in map(_fields, state[0]):
        offset, view = (
            limits.counts(_fields(shard["metadata"])["shard_offsets"], "offset"),
            _view(shard["tensor"]),
        )
        if any(at + extent > size for at, extent, size in zip(offset, view.shape, shape, strict=True)):
            raise ValueError
        chunks.append((offset, view))
    return _Part(shape, chunks)


def _chunks(part: _Part, sizes: list[int]) -> Iterator[Chunk]:
    yield from part.chunks
    if part.local is None:
        return
    cuts = [
        Cut(placement[0], size, index, placement[1])
        for placement, size, index in zip(part.placements, sizes, part.coordinate, strict=True)
        if placement
    ]
    try:
        boxes = local_boxes(part.shape, cuts, part.local.shape)
    except ValueError as error:
        raise Malformed(f"{error}. A rank's file is missing, or the files are from different runs") from None
    if 0 in part.shape:
        yield (0,) * len(part.shape), part.local
    for at, offset, extent in boxes:
        yield offset, sliced(part.local, [slice(i, i + n) for i, n in zip(at, extent, strict=True)])
