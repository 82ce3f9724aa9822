"""The arithmetic of merging, for files and live models alike: any box of one tensor, in float32, rounded once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy

from neuronpar import _core, ops
from neuronpar.checkpoint.lora.targets import Change
from neuronpar.plan.boxes import Box, slices
from neuronpar.plan.compose import put

_NORMS_AT_A_TIME = 64


class Update:
    """`factor` gives one of the adapter's tensors in float32, and `start` a box of the tensor that they change."""

    def __init__(self, change: Change, factor: Callable[[str], Any], start: Callable[[Box], Any]) -> None:
        self._change, self._factor, self._start = change, factor, start
        self._outputs = int(change.by_input)  # their axis
        self._norms: dict[tuple[int, int], Any] = {}

    def write(self, box: Box, out: Any) -> None:
        change = self._change
        if change.parts.keys() & {"lora_magnitude_vector", "lora_bias"} or not out.flags.c_contiguous:
            ops.copy(out, self._finished(box))
        else:
            self._add(box, out)
        for row, token in enumerate(change.tokens):
            if 0 <= token - box[0][0] < box[1][0]:
                trained = self._factor(change.parts["trainable_tokens_delta"])[row]
                ops.copy(out[token - box[0][0]], trained[slices(box)[1:]])

    def _finished(self, box: Box) -> Any:
        change, values = self._change, self._summed(box)
        if name := change.parts.get("lora_bias"):
            values += self._factor(name)[slices(box)] * numpy.float32(change.scale)
        if name := change.parts.get("lora_magnitude_vector"):
            axis = self._outputs
            gain = self._factor(name).reshape(-1)[slices(box)[axis]] / self._norms_of(box, values)
            values *= gain.reshape(put((1,) * values.ndim, axis, -1))
        return values

    def _summed(self, box: Box) -> Any:
        values = numpy.empty(box[1], numpy.float32)
        self._add(box, values)
        return values

    def _add(self, box: Box, out: Any) -> None:
        """The weight and its factors' product. `out` is contiguous."""
        change, start, index = self._change, self._start(box), slices(box)
        if not change.factors:
            ops.copy(out, start)
            return
        down, up = map(self._factor, change.factors)
        if not change.experts:
            self._product(out, start, down, up, index)
            return
        downs = numpy.split(down, change.experts)  # A is [experts, rank, in] and B is [out, rank, experts]
        for i, expert in enumerate(range(change.experts)[index[0]]):
            self._product(out[i], start[i], downs[expert], up[:, expert :: change.experts], index[1:])

    def _product(self, out: Any, start: Any, down: Any, up: Any, index: tuple[slice, ...]) -> None:
        left, right = (down.T, up.T) if self._change.by_input else (up, down)
        matrices = (out, start, left[index[0]], right[(slice(None), *index[1:])])
        out, start, left, right = (one.reshape(len(one), -1) for one in matrices)
        left, right = (one if one.strides[1] == one.itemsize else one.copy() for one in (left, right))
        _core.add_product(out, start, left, right, self._change.scale)

    def _norms_of(self, box: Box, values: Any) -> Any:
        """DoRA's, for the outputs of a box. Each is summed over all the inputs, in the same way for any box."""
        axis, shape = self._outputs, self._change.tensor.shape
        first, count = box[0][axis], box[1][axis]
        if box[1] == put(shape, axis, count):
            return _norms(values, axis)
        if (first, count) not in self._norms:
            runs = (
                (
                    put((0,) * len(shape), axis, at),
                    put(shape, axis, min(_NORMS_AT_A_TIME, first + count - at)),
                )
                for at in range(first, first + count, _NORMS_AT_A_TIME)
            )
            self._norms[first, count] = numpy.concatenate([_norms(self._summed(run), axis) for run in runs])
        return self._norms[first, count]


def _norms(values: Any, axis: int) -> Any:
    rows = numpy.ascontiguousarray(numpy.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1)
    return numpy.linalg.norm(rows, axis=1)
