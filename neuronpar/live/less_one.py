"""Live tensors that a layout holds less one, and copies of them that have other values."""

from __future__ import annotations

from collections.abc import Sequence

from neuronpar.checkpoint import less_one
from neuronpar.dtypes import FLOAT64, DType
from neuronpar.errors import warn
from neuronpar.layouts import Layout
from neuronpar.live.fill import Filling, HostBuffer
from neuronpar.live.tensor import Part, is_meta, snapshot, source_of
from neuronpar.models import Model
from neuronpar.ops.tensors import empty
from neuronpar.plan import Limits


def for_target(parts: Sequence[Part], model: Model, source: Layout, target: Layout) -> list[Part]:
    """With copies in the place of those whose values differ between the two layouts."""
    step, result, errors = source.less_one - target.less_one, list(parts), {}
    for index, part in enumerate(parts if step else ()):
        if less_one.is_changed(model, name := part.pieces[0].name):
            exact = _moved(part, step, FLOAT64)
            result[index] = _moved(exact, 0, part.dtype)
            errors[name] = float(abs(_moved(result[index], 0, FLOAT64).tensor - exact.tensor).max())
    warn(less_one.report(errors, step)[1])
    return result


class StandIns:
    """Parts with transformers' values, wide enough to be exact, for those that a rank holds less one."""

    def __init__(self, parts: Sequence[Part], model: Model, layout: Layout) -> None:
        self._pairs = {
            part: _moved(part, 1, FLOAT64)
            for part in (parts if layout.less_one else ())
            if less_one.is_changed(model, part.pieces[0].name) and not is_meta(part.tensor)
        }
        self._shapes = model.shapes
        self.parts = [self._pairs.get(part, part) for part in parts]
        self._values = [standing.tensor for standing in self._pairs.values()]

    def write_back(self, limits: Limits) -> None:
        for part, values in zip(self._pairs, self._values, strict=True):
            source = source_of(self._shapes, [Part(part.name, values - 1, part.pieces)])
            Filling(source, [(part, part.pieces)], HostBuffer(), limits).run()


def _moved(part: Part, step: int, dtype: DType) -> Part:
    (copy,) = snapshot([part])
    result = empty(part.shape, dtype)
    result[...] = copy.tensor.astype("float64") + step
    return Part(part.name, result, part.pieces)
