"""The global tensors of the torch_dist format."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from operator import add
from typing import NamedTuple

from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.cut import MegatronCutter, Weight
from neuronpar.models import Model
from neuronpar.plan import Shape, Tensor

_EXPERTS = names.EXPERTS + "experts."


class Key(NamedTuple):
    """A weight under `prefix`. The layers or experts that the key does not name are its `lead` axes."""

    prefix: str
    weight: Weight
    lead: Shape = ()
    layer: int | None = None
    expert: int | None = None

    @property
    def name(self) -> str:
        return self.prefix + self.weight.key

    def at(self, index: Shape) -> tuple[int | None, int | None]:
        """The layer and expert at an index of the leading axes."""
        if not index:
            return self.layer, self.expert
        return index[0] if self.layer is None else self.layer, index[-1] if self.weight.routed else None

    def index_of(self, layer: int, expert: int | None) -> Shape:
        """The inverse of `at`."""
        index = (layer,) if self.layer is None else ()
        return index if expert is None else (*index, expert)


class Expected(NamedTuple):
    """A global tensor that holds a key's weight from the row `start` on."""

    name: str
    key: Key
    start: int
    shape: Shape

    def chunk(self, offsets: Shape, shape: Shape) -> Tensor:
        key, axes = self.key, len(self.key.lead)
        box = (offsets[axes] + self.start, *offsets[axes + 1 :]), shape[axes:]
        pieces = []
        for lead in product(*map(range, shape[:axes])):
            pieces += key.weight.place(key.weight.cut(box, lead), *key.at(tuple(map(add, offsets, lead))))
        return Tensor(self.name, shape, pieces)


def can_stack(model: Model) -> bool:
    """Megatron stacks the layers on one axis exactly when they are all of one kind."""
    return len(set(model.kinds)) == 1


def of_layer(cutter: MegatronCutter, layer: int, stacked: bool, singletons: bool = False) -> Iterator[Key]:
    """The keys that hold a layer. With `singletons`, each expert has its own."""
    model = cutter.model
    prefix, lead, named = (
        (names.LAYERS, (model.layers,), None) if stacked else (f"{names.LAYERS}{layer}.", (), layer)
    )
    for weight in cutter.of_layer(layer):
        yield Key(prefix, weight, lead, named)
    for weight in cutter.routed(layer):
        if singletons:
            for expert in range(model.experts):
                yield Key(f"{prefix}{_EXPERTS}{expert}.", weight, lead, named, expert)
        else:
            yield Key(prefix + _EXPERTS, weight, (*lead, model.experts), named)


def every(cutter: MegatronCutter, stacked: bool, singletons: bool = False) -> Iterator[Key]:
    yield from (Key("", weight) for weight in cutter.first)
    for layer in range(1 if stacked else cutter.model.layers):
        yield from of_layer(cutter, layer, stacked, singletons)
    yield from (Key("", weight) for weight in cutter.last)
