"""The global tensors of the torch_dist format."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, product
from operator import add
from typing import NamedTuple

from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.cut import MegatronCutter, spelled
from neuronpar.layouts.megatron.towers import Tower
from neuronpar.layouts.megatron.weight import Block, Weight
from neuronpar.models import Model
from neuronpar.models.table import SPAN
from neuronpar.plan import Shape, Tensor
from neuronpar.plan.compose import put


class Key(NamedTuple):
    """A weight under `prefix`. The layers or experts that the key does not name are its `lead` axes."""

    prefix: str
    weight: Weight
    lead: Shape = ()
    layer: int | None = None
    expert: int | None = None
    layers: Sequence[int] = ()  # those on the first axis, if they are not all

    @property
    def name(self) -> str:
        return self.prefix + self.weight.key

    def at(self, index: Shape) -> tuple[int | None, int | None]:
        """The layer and expert at an index of the leading axes."""
        if not index:
            return self.layer, self.expert
        stacked = self.layers[index[0]] if self.layers else index[0]
        return stacked if self.layer is None else self.layer, index[-1] if self.weight.routed else None

    def index_of(self, layer: int | None, expert: int | None) -> Shape:
        """The inverse of `at`."""
        index: Shape = ()
        if self.layer is None and layer is not None:
            index = (self.layers.index(layer) if self.layers else layer,)
        return index if expert is None else (*index, expert)

    def stored(self, name: str, endings: Sequence[str]) -> list[Expected]:
        """As one global tensor, or with `endings` as one for each section."""
        if not self.weight.shape:
            return [Expected(name, self, 0, ())]
        sizes = self.weight.sections if endings else self.weight.shape[:1]
        return [
            Expected(name + ending, self, start, (*self.lead, size, *self.weight.shape[1:]))
            for ending, size, start in zip(endings or [""], sizes, accumulate(sizes, initial=0), strict=False)
        ]


class Expected(NamedTuple):
    """A global tensor that holds a key's weight from the row `start` on."""

    name: str
    key: Key
    start: int
    shape: Shape

    def chunk(self, offsets: Shape, shape: Shape) -> Tensor:
        key, axes = self.key, len(self.key.lead)
        inner = offsets[axes:]
        box = put(inner, 0, inner[0] + self.start) if self.start else inner, shape[axes:]
        pieces = []
        for lead in product(*map(range, shape[:axes])):
            pieces += key.weight.place(key.weight.cut(box, lead), *key.at(tuple(map(add, offsets, lead))))
        return Tensor(self.name, shape, pieces)


def can_stack(cutter: MegatronCutter) -> bool:
    """A GPTModel stacks its layers on one axis if they are of one kind, or differ only by their attention's span."""
    model = cutter.model
    if spans := _by_span(model):
        alike = len(
            {frozenset((one.key, one.shape) for one in block.weights) for block in cutter.blocks}
        ) == len(spans)
    else:
        alike = len(set(model.kinds)) == 1
    return alike and not cutter.layout.is_hybrid(model)


def _by_span(model: Model) -> dict[str, list[int]]:
    layers: dict[str, list[int]] = {}
    for layer, kind in enumerate(model.kinds):
        if span := dict(kind.own).get(SPAN):
            layers.setdefault(span, []).append(layer)
    return layers


def of_layer(
    cutter: MegatronCutter, number: int, stacked: bool, singletons: bool = False, wrapper: str = ""
) -> Iterator[Key]:
    """The keys that hold one of Megatron's layers. With `singletons`, each expert has its own."""
    block = cutter.blocks[number]
    if not stacked:
        yield from _of_block(cutter, f"{wrapper}{names.LAYERS}{number}.", block, (), singletons)
        return
    span = dict(cutter.model.kinds[number].own).get(SPAN)
    alike = _by_span(cutter.model)[span] if span else []
    for key in _of_block(cutter, wrapper + names.LAYERS, block._replace(layer=None), (len(cutter.blocks),)):
        apart = alike and key.weight.name.startswith(names.ATTENTION)
        yield key._replace(lead=(len(alike),), layers=alike) if apart else key


def of_prediction(
    cutter: MegatronCutter, singletons: bool = False, wrapper: str = "", stored: Container[str] = ()
) -> Iterator[Key]:
    for prefixes, block in cutter.predicting:
        prefix = spelled((wrapper + one for one in prefixes), block, stored) or wrapper + prefixes[0]
        yield from _of_block(cutter, prefix, block, (), singletons)


def of_tower(tower: Tower | None) -> Iterator[Key]:
    for prefix, weight, count in tower.parts if tower else ():
        yield Key(prefix, weight, (count,) if count else ())


def every(
    cutter: MegatronCutter,
    stacked: bool,
    singletons: bool = False,
    wrapper: str = "",
    stored: Container[str] = (),
) -> Iterator[Key]:
    """Those of the language model, whose names start with `wrapper`."""
    yield from (Key(wrapper, weight) for weight in cutter.first)
    firsts = [layers[0] for layers in _by_span(cutter.model).values()] or [0]
    numbers = firsts if stacked else range(len(cutter.blocks))
    yield from {
        key.name: key for n in numbers for key in of_layer(cutter, n, stacked, singletons, wrapper)
    }.values()
    yield from (Key(wrapper, weight) for weight in cutter.last)
    yield from of_prediction(cutter, singletons, wrapper, stored)


def _of_block(
    cutter: MegatronCutter, prefix: str, block: Block, lead: Shape, singletons: bool = False
) -> Iterator[Key]:
    for weight in block.weights:
        yield Key(prefix, weight, lead, block.layer)
    for weight in block.routed:
        if singletons:
            for expert in range(cutter.expert_count):
                yield Key(f"{prefix}{block.experts}experts.{expert}.", weight, lead, block.layer, expert)
        else:
            yield Key(f"{prefix}{block.experts}experts.", weight, (*lead, cutter.expert_count), block.layer)
