"""An opened model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from neuronpar import _core
from neuronpar.checkpoint import manifest, replicas
from neuronpar.checkpoint.contents import Contents, renamed
from neuronpar.dtypes import DType
from neuronpar.layouts import Layout
from neuronpar.layouts.base import EntriesOf, Output
from neuronpar.layouts.huggingface.spelling import Spelling
from neuronpar.models import Model, Role, fp8
from neuronpar.models.config import CONFIG, amended
from neuronpar.plan import Held, Limits, Shape, Source, Tensor, whole
from neuronpar.sameness import same_view


@dataclass(frozen=True, kw_only=True)
class Weights(Contents):
    """Its logical tensors are the model's, their FP8 scales, and the `extras` that are carried whole."""

    model: Model
    spelling: Spelling
    head_copies: Sequence[Held] = ()  # of a tied model, until `settled` has compared them

    config_name: ClassVar[str] = CONFIG

    @property
    def config(self) -> Mapping[str, Any]:
        return self.model.config

    def config_after_cast(self, dtype: DType) -> Mapping[str, Any]:
        """States the type under the keys of both transformers 4 and 5."""
        return amended(self.config, dtype=dtype.name, torch_dtype=dtype.name, quantization_config=None)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = {name: param.shape for name, param in self.model.params.items()}
        if block := fp8.block_of(self.model.config):
            shapes |= {
                n + fp8.SUFFIX: fp8.blocks(shape, block) for n, shape in shapes.items() if n in self.scaled
            }
        return shapes | self.extras

    def tensors(self) -> list[Tensor]:
        return [
            *self.spelling.tensors(self.model, tied_head=False),
            *(whole(*extra) for extra in self.extras.items()),
        ]

    def output(self, layout: Layout, typing: EntriesOf) -> Output:
        layout.check(self.model)
        extras = [entry for extra in self.extras.items() for entry in typing(whole(*extra))]
        recorded = self.spelling.record(self.model)
        if layout.holds_extras:
            return layout.output(self.model, typing, extras, recorded)
        output = layout.output(self.model, typing, (), recorded)
        output.files |= manifest.frames({**recorded, **output.recorded}, extras)
        if extras:
            note = (
                f"{len(extras)} tensors outside the language model, such as {extras[0].name}, are kept whole in "
                f"{manifest.EXTRAS} and return when this is converted back"
            )
            output.notes = [*output.notes, note]
        return output

    def replaces(self, layout: Layout) -> Sequence[str]:
        return layout.owned

    def keeps_type(self, name: str) -> bool:
        param = self.model.params.get(name)
        return param.role is Role.ROUTER_CORRECTION if param else super().keeps_type(name)

    def settled(self, limits: Limits) -> Weights:
        weights, embedding = super().settled(limits), self.model.embedding
        if embedding.name in self._tolerated():
            copies = replicas.first_copies(self.head_copies, {embedding.name: embedding.shape})
            weights = replace(weights, head_copies=copies)
        return weights._settle_tie(limits)

    def _settle_tie(self, limits: Limits) -> Weights:
        """Compares a tied model's stored head with its embedding, and unties the model if they differ."""
        if not self.head_copies:
            return self
        embedding = self.model.embedding
        first = self._embedding()
        stored = [*self.head_copies, *first]
        leaders = same_view(stored, _core.last_alike([held.view.offset for held in stored]), _bytes_of)
        # Those that are the embedding's own bytes under a second name need no comparison.
        count = len(self.head_copies)
        copies = [held for held, leader in zip(self.head_copies, leaders, strict=False) if leader < count]
        same_type = all(held.view.dtype is self.dtypes[embedding.name] for held in copies)
        shapes = {embedding.name: embedding.shape}
        if not copies or (same_type and not Source(shapes, [*first, *copies]).check_replicas(limits)):
            return replace(self, head_copies=())
        warning = (
            f"the config ties {self.model.row(Role.HEAD).name} to {embedding.name}, but the stored tensors differ. "
            "Both are kept, and tie_word_embeddings is set to false"
        )
        return replace(self.untied(), warnings=[*self.warnings, warning])

    def untied(self) -> Weights:
        """A tied model with a head of its own: the stored one if there is one, else the embedding's bytes."""
        return replace(
            self,
            model=Model(amended(self.config, tie_word_embeddings=False), with_head=True),
            held=[
                *self.held,
                *renamed(self.head_copies or self._embedding(), self.model.row(Role.HEAD).name),
            ],
            head_copies=(),
        )

    def _embedding(self) -> list[Held]:
        return [held for held in self.held if held.pieces[0].name == self.model.embedding.name]


def _bytes_of(held: Held) -> tuple[Any, ...]:
    view = held.view
    return view.store.name, view.offset, view.dtype, view.strides, *held.pieces
