"""A sync's target that is no model, but a function that takes whole Hugging Face tensors one after another."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from neuronpar import dtypes
from neuronpar.errors import SyncError
from neuronpar.layouts import HuggingFace
from neuronpar.live.pull import Offer
from neuronpar.live.tensor import Part
from neuronpar.models import Model
from neuronpar.ops.tensors import empty
from neuronpar.plan import Shape

Consumer = Callable[[Iterable[tuple[str, Any]]], object]


class Stream:
    """Its parts have memory only while their batch is on its way. Each is a new tensor, for the function to keep."""

    def __init__(self, consume: Consumer, model: Model) -> None:
        self._consume, self._model = consume, model
        self.parts: list[Part] = []
        self.batches: list[range] = []

    def lay_out(self, shapes: Mapping[str, Shape], offers: Iterable[Offer], bucket: int) -> None:
        """For the senders' logical tensors, in their types. A batch has one part, or at most `bucket` bytes."""
        types = {piece.name: offer.dtype for offer in offers for piece in offer.pieces}
        extras = {
            name: shape for name, shape in shapes.items() if name in types and name not in self._model.params
        }
        self.parts, self.batches, filled = [], [], bucket
        for name, shape, pieces in HuggingFace().stored(self._model.having(extras=extras)):
            dtype = dtypes.parse(types.get(pieces[0].name, "float32"))  # planning refuses one that nobody has
            if dtype is dtypes.FLOAT64 and self._model.has_table:  # a stand-in's
                dtype = dtypes.parse(types.get(self._model.embedding.name, "float64"))
            self.parts.append(Part(name, empty(shape, dtype, "torch"), pieces))
            self.parts[-1].attach(None)
            size, index = prod(shape) * dtype.size, len(self.parts) - 1
            if filled + size > bucket:
                self.batches.append(range(index, index))
                filled = 0
            self.batches[-1], filled = range(self.batches[-1].start, index + 1), filled + size

    def allocate(self, batch: int) -> None:
        for part in self._of(batch):
            if part.tensor is None:
                part.attach(Part(part.name, empty(part.shape, part.dtype, "torch"), part.pieces))

    def deliver(self, arrivals: Iterator[int]) -> None:
        """`arrivals` gives each batch once it is complete. It is run to its end, whatever the function takes."""

        def tensors() -> Iterator[tuple[str, Any]]:
            for batch in arrivals:
                for part in self._of(batch):
                    tensor = part.tensor
                    part.attach(None)
                    yield part.name, tensor

        def lent() -> Iterator[tuple[str, Any]]:
            # Not `yield from`, with which dropping this iterator would close the other.
            while not returned and (tensor := next(offered, None)):
                yield tensor
                del tensor
            if returned:
                raise SyncError("the weights can be taken only until the sync's function returns")

        offered, returned = tensors(), False
        try:
            result = self._consume(lent())
        finally:
            returned = True
        if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(
                "the function must take the weights before it returns, and not be async or a generator"
            )
        for _ in offered:
            pass

    def _of(self, batch: int) -> Sequence[Part]:
        return self.parts[self.batches[batch].start : self.batches[batch].stop]
