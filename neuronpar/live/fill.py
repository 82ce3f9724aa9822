"""Filling live tensors. Those on other devices go through one small host buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from neuronpar.checkpoint.replicas import require_agreement
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, LayoutError, listing, overflow_warning, plain
from neuronpar.layouts.contents import Contents
from neuronpar.live.tensor import Part, is_wrapper
from neuronpar.ops.tensors import mark_written
from neuronpar.plan import Held, Limits, Memory, Piece, Shape, Source, View, crop, row_major, whole
from neuronpar.plan.boxes import chunks
from neuronpar.plan.source import Outcome

HOST_BUFFER = 16 << 20  # bytes


def convertible(source: DType, target: DType) -> bool:
    """FP8 is left out, as its values mean nothing apart from their scales."""
    return source is target or all(dtype.castable and dtype.size > 1 for dtype in (source, target))


class HostBuffer:
    """Allocated when a device first needs it."""

    def __init__(self) -> None:
        self.memory = Memory("the host buffer", 0, None)
        self._bytes: Any = None

    def shaped(self, like: Any, shape: Shape) -> Any:
        import torch

        if self._bytes is None:
            self._bytes = torch.empty(HOST_BUFFER, dtype=torch.uint8, device="cpu", pin_memory=like.is_cuda)
            self.memory.address = self._bytes.data_ptr()
        return self._bytes.view(like.dtype)[: prod(shape)].view(shape)


class _Window(NamedTuple):
    """Evenly spaced elements of a stored tensor, and the pieces that tile them."""

    runs: tuple[range, ...]
    pieces: Sequence[Piece]

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.runs))


class Filling:
    """A planned copy from `source` into some or all of the pieces of each part."""

    def __init__(
        self,
        source: Source,
        targets: Iterable[tuple[Part, Sequence[Piece]]],
        buffer: HostBuffer,
        limits: Limits,
        check_replicas: bool = False,
    ) -> None:
        self._buffer = buffer
        self._direct: list[Part] = []
        self._staged = []
        held = []
        for part, pieces in targets:
            if part.addressable:
                self._direct.append(part)
                held.append(part.held(pieces))
                continue
            for window in _windows(part, pieces):
                strides = row_major(window.shape, part.dtype.size)
                staging = Held(
                    part.name, View(buffer.memory, 0, part.dtype, window.shape, strides), window.pieces
                )
                self._staged.append((part, window, source.prepare_fill([staging], limits, check_replicas)))
        self._transfer = source.prepare_fill(held, limits, check_replicas)

    def run(self) -> Outcome:
        """Stops at the first replicas that differ."""
        mark_written(*(part.tensor for part in self._direct))
        total = self._transfer.run()
        for part, window, transfer in self._staged:
            if total.differences:
                break
            host = self._buffer.shaped(part.tensor, window.shape)
            total = Outcome(*(a + b for a, b in zip(total, transfer.run(), strict=True)))  # type: ignore[operator]
            if not total.differences:
                _upload(host, part, window)
        return total


def _windows(part: Part, pieces: Sequence[Piece]) -> Iterator[_Window]:
    entire = [_Window(tuple(map(range, part.shape)), pieces)]
    for window in entire if pieces is part.pieces else map(_window_of, pieces):
        for offset, extent in chunks(window.shape, HOST_BUFFER // part.dtype.size):
            index = tuple(run[o : o + n] for run, o, n in zip(window.runs, offset, extent, strict=True))
            yield _Window(index, crop(window.pieces, offset, extent))


def _window_of(piece: Piece) -> _Window:
    index = [range(at, at + 1) for at in piece.at]
    for axis, step, count in zip(piece.axes, piece.steps, piece.extent, strict=True):
        index[axis] = range(piece.at[axis], piece.at[axis] + step * count, step)
    return _Window(tuple(index), [piece._replace(at=(0,) * len(index), steps=(1,) * len(piece.steps))])


def _upload(host: Any, part: Part, window: _Window) -> None:
    """Returns once the buffer may be reused."""
    import torch

    index = tuple(slice(run.start, run.stop, run.step) for run in window.runs)
    with torch.inference_mode(part.tensor.is_inference()):
        tensor = part.tensor.detach()
        tensor[index].copy_(host)
        # A slice of a quantized subclass may be a temporary, which takes the write and is dropped.
        if is_wrapper(tensor):
            kept = torch.empty_like(host).copy_(tensor[index])
            if not torch.equal(*(one.reshape(-1).view(torch.uint8) for one in (kept, host))):
                raise LayoutError(
                    f"{plain(part.name)} is a {type(tensor).__name__}, which does not keep the values that "
                    "are written to it; fill plain tensors, and convert them afterwards"
                )


def fill_from(contents: Contents, parts: Sequence[Part], limits: Limits) -> list[str]:
    """Returns warnings."""
    targets = [(part, part.pieces) for part in parts]
    outcome = Filling(contents.source, targets, HostBuffer(), limits, check_replicas=True).run()
    require_agreement(contents, outcome.differences)
    return overflow_warning(outcome.overflowed)


def fill_whole(reads: Sequence[tuple[str, Any, View]]) -> None:
    """For each (name, tensor, view), reads the view into the tensor of its shape. Names are for messages."""
    views = {f"{name} (part {at})": view for at, (name, _, view) in enumerate(reads)}
    parts = [
        Part(n, tensor, whole(n, view.shape).pieces)
        for n, (_, tensor, view) in zip(views, reads, strict=True)
    ]
    outcome = Filling(Source.of(views), [(part, part.pieces) for part in parts], HostBuffer(), Limits()).run()
    if outcome.overflowed:
        raise CheckpointError(
            f"{listing(outcome.overflowed)} has values beyond the range of the model's type; use bf16 or fp32"
        )
