"""A checkpoint in any layout as a mapping of lazy tensors."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping
from math import prod
from typing import Any

from neuronpar import dtypes
from neuronpar.checkpoint.boxes import read_box
from neuronpar.checkpoint.cast import cast
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.optimizer import prove
from neuronpar.checkpoint.replicas import settled
from neuronpar.errors import CheckpointError, require_choice, warn
from neuronpar.layouts import HuggingFace
from neuronpar.layouts.contents import Contents, Policy
from neuronpar.models.companions import MASTER, MOMENTS, STATES
from neuronpar.models.config import ConfigLike
from neuronpar.ops.tensors import empty
from neuronpar.plan import Entry, Limits, Shape


class LazyTensor:
    """A Hugging Face tensor that is read when it is indexed, and only as far as the index reaches.

    It takes integers, slices and `...` as indexes.
    """

    def __init__(self, entry: Entry, contents: Contents, framework: str) -> None:
        self._entry = entry
        self._contents = contents
        self._framework = framework

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor."""
        return self._entry.shape

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that reading all of it gives."""
        return prod(self.shape) * self._entry.dtype.size

    @property
    def dtype(self) -> Any:
        """The type of what indexing gives, as the framework names it."""
        return empty((0,), self._entry.dtype, self._framework).dtype

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Takes integers, slices and an ellipsis, as NumPy does."""
        ranges = _ranges(index if isinstance(index, tuple) else (index,), self.shape)
        spans = [range(min(r[0], r[-1]), max(r[0], r[-1]) + 1) if r else range(0) for r, _ in ranges]
        box = self._read(tuple(span.start for span in spans), tuple(map(len, spans)), self._framework)
        for axis, (steps, _) in enumerate(ranges):
            if steps.step < 0:  # torch has no negative steps
                box = (
                    box.flip(axis)
                    if self._framework == "torch"
                    else box[(slice(None),) * axis + (slice(None, None, -1),)]
                )
        return box[(*(slice(None, None, abs(steps.step)) if kept else 0 for steps, kept in ranges), ...)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self._read((0,) * self.ndim, self.shape, "numpy")
        return array if dtype is None else array.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"<lazy tensor {self._entry.name!r}, {self._entry.dtype} {list(self.shape)}>"

    def _read(self, offset: Shape, extent: Shape, framework: str) -> Any:
        return read_box(self._contents, self._entry, offset, extent, framework, Limits())


def _ranges(index: tuple[Any, ...], shape: Shape) -> list[tuple[range, bool]]:
    """For each axis, the positions that `index` takes and whether the axis stays."""
    ellipses = [i for i, item in enumerate(index) if item is Ellipsis] or [len(index)]
    before, after = index[: ellipses[0]], index[ellipses[0] + 1 :]
    if len(ellipses) > 1 or len(before) + len(after) > len(shape):
        raise IndexError(f"too many indices or ellipses for a tensor of shape {list(shape)}")
    ranges = []
    for item, size in zip(
        (*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after), shape, strict=True
    ):
        if isinstance(item, slice):
            ranges.append((range(size)[item], True))
            continue
        if isinstance(item, bool) or getattr(item, "ndim", 0) > 0 or not hasattr(item, "__index__"):
            raise TypeError(
                f"a lazy tensor takes integers and slices, not {type(item).__name__}; read it with [...] first"
            )
        if not -size <= (position := operator.index(item)) < size:
            raise IndexError(f"index {position} is out of range for an axis of size {size}")
        ranges.append((range(position % size, position % size + 1), False))
    return ranges


class Checkpoint(Mapping[str, LazyTensor]):
    """A read-only mapping from the names that a conversion to Hugging Face would write to a `LazyTensor` each.

    No file is held open. If it was opened with a `state`, it has that state in the place of each weight that
    was trained.

    Fields:
        config: The model's config, as a dict.
        layout: The layout of the files.
        step: The number of steps that Adam has counted, if it was opened with a `state`.
    """

    def __init__(self, contents: Contents, framework: str, state: str | None = None) -> None:
        empty((0,), dtypes.UINT8, framework)  # an unknown framework is refused here
        _ = contents.source  # and a checkpoint with gaps here
        self._contents, self._framework = contents, framework
        tensors = HuggingFace().stored(contents.model)
        self._entries = {entry.name: entry for tensor in tensors for entry in contents.entries(tensor)}
        if state:
            stepped = (entry for entry in self._entries.values() if contents.has_state(MOMENTS[0], entry))
            self._entries = {entry.name: contents.state(state, entry) for entry in stepped}
        self.step = contents.training.step if contents.training else None
        self.config = dict(contents.config)
        self.layout = contents.layout

    def __getitem__(self, name: str) -> LazyTensor:
        return LazyTensor(self._entries[name], self._contents, self._framework)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *error: object) -> None:
        """There is nothing to close."""

    def __repr__(self) -> str:
        return f"<checkpoint {self._contents.root!r}: {len(self)} tensors, {self.layout}>"


def open_checkpoint(
    path: PathLike,
    config: ConfigLike | None = None,
    *,
    dtype: object = None,
    framework: str = "numpy",
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
    state: str | None = None,
) -> Checkpoint:
    """Opens a checkpoint in any layout as a `Checkpoint`, whose tensors are read when they are indexed.

    Arguments:
        path: The checkpoint, given like the `src` of `convert`.
        framework: "numpy" for NumPy arrays, or "torch" for tensors.
        state: "exp_avg", "exp_avg_sq" or "master", to see that state of the optimizer under the weights'
            names.
        config, dtype, drop, source_kv_order, replicas: As in `convert`.

    >>> embedding = npar.open_checkpoint("examples/tiny-llama")["model.embed_tokens.weight"]
    >>> embedding.shape, embedding[:10].shape
    ((96, 32), (10, 32))
    """
    require_choice("state", state, (None, *STATES))
    if state and dtype is not None:
        raise ValueError("an optimizer's state comes in its stored type; leave dtype out")
    contents = open_contents(
        path,
        config,
        drop=drop,
        source_kv_order=source_kv_order,
        replicas=replicas,
        optimizer=bool(state),
        dequantize=dtype is not None,
    )
    prove(contents := settled(contents, Limits()), Limits())
    if state == MASTER:
        _require_masters(contents)
    warn(contents.warnings)
    return Checkpoint(cast(contents, dtype), framework, state)


def _require_masters(contents: Contents) -> None:
    """A float32 weight is its own."""
    states, types = contents.model.states, contents.dtypes
    if rounded := [
        n for n in states[MOMENTS[0]] if n not in states[MASTER] and n in types and types[n].size < 4
    ]:
        raise CheckpointError(f"{contents.root} has no masters, only weights in {types[rounded[0]]}")
