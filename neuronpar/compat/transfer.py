"""Moves values between stored views and torch tensors through the C core. Other devices go via the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from neuronpar import dtypes, ops, storage
from neuronpar.errors import CheckpointError, listing
from neuronpar.ops.tensors import describe, empty, mark_written
from neuronpar.plan import Frame, Held, Limits, Memory, Shape, Source, View, whole


def crop(view: View, index: Sequence[int | slice]) -> View:
    """`view[index]`, as for an array."""
    offset, shape, strides = view.offset, [], []
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        taken = range(size)[index[axis] if axis < len(index) else slice(None)]
        if isinstance(taken, range):
            shape.append(len(taken))
            strides.append(stride * taken.step)
        offset += stride * (taken.start if isinstance(taken, range) else taken)
    return view._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))


def _whole(name: str, view: View) -> Held:
    return Held(name, view, whole(name, view.shape).pieces)


def _in_memory(name: str, tensor: Tensor) -> View:
    address, dtype, shape, strides, _ = describe(tensor)
    return View(Memory(name, address, tensor), 0, dtype, shape, strides)


def held(name: str, offset: Shape, tensor: Tensor) -> Held:
    """A CPU tensor that is the box of `name` from `offset` on."""
    entire = _whole(name, _in_memory(name, tensor))
    return entire._replace(pieces=[entire.pieces[0]._replace(offset=offset)])


def assign(target: Tensor, source: Tensor) -> None:
    if target.is_cpu and source.is_cpu:
        ops.copy(target, source)
    else:
        target.copy_(source)


def fill(reads: Sequence[tuple[str, Tensor, View]]) -> None:
    """For each (name, tensor, view), reads the view into the tensor of its shape. Names are for messages."""
    direct = [read for read in reads if read[1].is_cpu]
    sources, targets = [], []
    for at, (name, tensor, view) in enumerate(direct):
        sources.append(_whole(f"{name} (part {at})", view))
        targets.append(_whole(sources[-1].name, _in_memory(name, tensor)))
    mark_written(*(tensor for _, tensor, _ in direct))
    outcome = Source({source.name: source.view.shape for source in sources}, sources).fill(targets, Limits())
    if outcome.overflowed:
        raise CheckpointError(
            f"{listing(outcome.overflowed)} has values beyond the range of the model's type; use bf16 or fp32"
        )
    for name, tensor, view in reads:
        if not tensor.is_cpu:
            tensor.copy_(load(name, view, tensor.dtype))


def load(name: str, view: View, dtype: Any = None) -> Tensor:
    """A new CPU tensor with the values of `view`."""
    tensor = empty(view.shape, dtypes.parse(dtype or view.dtype), "torch")
    fill([(name, tensor, view)])
    return tensor


def equal(ours: View, theirs: View) -> bool:
    """Whether two views hold the same values. Neither is loaded whole."""
    first, second = (Source({"": view.shape}, [_whole("", view)]) for view in (ours, theirs))
    return ours.shape == theirs.shape and not first.compare(second, Limits())


def write(path: str, frame: Frame, shapes: Mapping[str, Shape], pieces: Sequence[Held]) -> None:
    """Writes a file from the `pieces` of its tensors, in place of any of that name."""
    storage.remove(path)
    source = Source({slot.entry.name: shapes[slot.entry.name] for slot in frame.slots}, pieces)
    source.write([(storage.sink(path, frame.size), frame)], Limits(), flush=True)
