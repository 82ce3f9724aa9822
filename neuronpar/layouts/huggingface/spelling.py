"""The ways in which Hugging Face checkpoints of one model differ in naming."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from neuronpar.layouts.compose import interleaved, share, stacked, transposed
from neuronpar.models import Group, Model, Role
from neuronpar.plan import Tensor, whole

_WRAPPER = "language_model."


class Spelling(NamedTuple):
    body: str  # stands in for the first part of the table's names, "model." in most families
    head: str  # goes in front of the head's name
    fused_experts: bool = False

    @classmethod
    def usual(cls, model: Model) -> Spelling:
        """As transformers saves the model."""
        wrapper = _WRAPPER if model.multimodal else ""
        return cls(wrapper + _body(model), wrapper)

    @classmethod
    def variants(cls, model: Model) -> list[Spelling]:
        """Alone, inside a multimodal model of either transformers generation, or saved with no head."""
        body = _body(model)
        prefixes = ((body, ""), (body + _WRAPPER, ""), (_WRAPPER + body, _WRAPPER), (_WRAPPER, ""), ("", ""))
        return [cls(*prefix) for prefix in prefixes]

    @classmethod
    def of(cls, model: Model, names: Collection[str]) -> Spelling:
        """The spelling that a set of tensor names uses."""
        body = _body(model)
        embedding = model.embedding.name.removeprefix(body)
        spelling = next((s for s in cls.variants(model) if s.body + embedding in names), cls.usual(model))
        found = spelling.body
        fused = (row.name for row in model.family.fused_experts if row.roles[0].scope == "expert")
        probes = (name.replace("{layer}", str(i)) for name in fused for i in model.sparse_layers)
        return spelling._replace(
            fused_experts=any(found + name.removeprefix(body) in names for name in probes)
        )

    @classmethod
    def recalled(cls, model: Model, recorded: Mapping[str, Any]) -> Spelling:
        """The spelling that the model had before it went through another layout."""
        body, head, fused = (recorded.get(name, usual) for name, usual in cls.usual(model)._asdict().items())
        return cls(str(body), str(head), bool(fused))

    def record(self, model: Model) -> dict[str, Any]:
        return {} if self == self.usual(model) else self._asdict()

    def tensors(self, model: Model, tied_head: bool) -> Iterator[Tensor]:
        """The model's tensors. With `tied_head`, a tied model's head is among them."""
        body = _body(model)
        for group in model.groups(self.fused_experts):
            name = (
                self.body + group.name[len(body) :] if group.name.startswith(body) else self.head + group.name
            )
            yield _tensor(name, group)
        if tied_head and model.head is model.embedding:
            yield share(self.head + model.row(Role.HEAD).name, [model.embedding])


def _body(model: Model) -> str:
    return model.embedding.name.partition(".")[0] + "."


def _tensor(name: str, group: Group) -> Tensor:
    row, params = group.row, group.params
    stacks = params[0].expert is not None and "{expert}" not in row.name
    if len(params) == 1 and not (stacks or row.transposed):  # nearly every tensor
        return whole(params[0].name, params[0].shape, name)
    each = len(row.roles)
    join = interleaved if row.interleaved else share
    parts = [join(name, params[i : i + each]) for i in range(0, len(params), each)]
    if row.transposed:
        parts = [transposed(part) for part in parts]
    return stacked(parts) if stacks else parts[0]
