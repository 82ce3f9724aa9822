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

    def index_of(self, layer: int | None, expert: int | None) -> Shape:
        """The inverse of `at`."""
        index = (layer,) if self.layer is None and layer is not None else ()
        return index if expert is None else (*index, expert)

    def stored(self, name: str, endings: Sequence[str]) -> list[Expected]:
        """As one global tensor, or with `endings` as one for each section."""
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
        box = (offsets[axes] + self.start, *offsets[axes + 1 :]), shape[axes:]
        pieces = []
        for lead in product(*map(range, shape[:axes])):
            pieces += key.weight.place(key.weight.cut(box, lead), *key.at(tuple(map(add, offsets, lead))))
        return Tensor(self.name, shape, pieces)


def can_stack(cutter: MegatronCutter) -> bool:
    """A GPTModel stacks the layers on one axis exactly when they are all of one kind."""
    return len(set(cutter.model.kinds)) == 1 and not cutter.layout.is_hybrid(cutter.model)


def of_layer(
    cutter: MegatronCutter, number: int, stacked: bool, singletons: bool = False, wrapper: str = ""
) -> Iterator[Key]:
    """The keys that hold one of Megatron's layers. With `singletons`, each expert has its own."""
    block = cutter.blocks[number]
    if stacked:
        return _of_block(cutter, wrapper + names.LAYERS, block._replace(layer=None), (len(cutter.blocks),))
    return _of_block(cutter, f"{wrapper}{names.LAYERS}{number}.", block, (), singletons)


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
    for number in range(1 if stacked else len(cutter.blocks)):
        yield from of_layer(cutter, number, stacked, singletons, wrapper)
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
                yield Key(f"{prefix}{_EXPERTS}{expert}.", weight, lead, block.layer, expert)
        else:
            yield Key(prefix + _EXPERTS, weight, (*lead, cutter.expert_count), block.layer)
