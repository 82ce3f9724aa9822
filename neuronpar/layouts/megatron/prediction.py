"""Multi-token prediction. Its tensors are extras of the model, for which Megatron has a place."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import count as counting

from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.megatron.table import Weights
from neuronpar.layouts.megatron.weight import Block, Weight, in_place
from neuronpar.layouts.names import tensor_of
from neuronpar.models import Custom, Group, Model, params
from neuronpar.models.config import PREDICTION_LAYERS
from neuronpar.plan import Piece, Shape, Tensor, whole

_STEP = re.compile(re.escape(names.PREDICTION) + r"\d+\.enorm\.weight$")


class Steps:
    """A model's first `count` steps of prediction. With `fused`, their experts are stored as one tensor."""

    def __init__(self, model: Model, count: int, fused: bool = False) -> None:
        assert model.family.prediction
        self.count, self.fused = count, fused
        self._model, self._form = model, model.family.prediction
        self.follow = self._form.follows
        self.kinds = list(self._form.kinds(model.settings))  # of one step's layers
        rows = model.rows(fused)
        start = next(row.name for row in rows if "{layer}" in row.name).partition("{layer}.")[0] + "{layer}."
        self.experts = experts = (
            model.settings.size("num_experts") if any(kind.sparse for kind in self.kinds) else 0
        )
        groups: list[Group] = []
        for layer, kind in enumerate(self.kinds * count):
            own = self._name(self._form.layer.replace("{layer}", "{first}"), layer)
            renamed = [row._replace(name=self._ending(row.name.replace(start, own))) for row in rows]
            groups += params.of_layer(renamed, model.settings, layer, kind, experts)
        self._layers = model.of_layers(self.kinds * count, experts, groups)
        self._tensors = [tensor_of(group.name, group) for group in groups]
        self.shapes = {tensor.name: tensor.shape for tensor in self._tensors}
        self.shapes.update(
            (one.pieces[0].name, one.shape) for step in range(count) for one, _ in self._own(step)
        )
        # The second names of the embedding and the head, with the logical tensors that they stand for.
        self.copies = {
            self._name(name, step * len(self.kinds)): param.name
            for step in range(count)
            for name, param in zip(self._form.copies, (model.embedding, model.head), strict=False)
            if param
        }

    def blocks(self, layout: MegatronOptions) -> Iterator[tuple[tuple[str, ...], Block]]:
        """Each with the prefixes that it goes by: torch_dist's first, and the newest live model's last."""
        homes: dict[str, tuple[str, list[Piece]]] = {}
        for tensor in self._tensors:
            for piece in tensor.pieces:
                homes.setdefault(piece.name, (tensor.name, []))[1].append(piece)
        inner = Weights(layout, self._layers, homes).blocks
        each = len(inner) // self.count
        for step in range(self.count):
            prefix = f"{names.PREDICTION}{step}."
            yield (prefix,), Block(None, [Weight(tensor, axis, in_place) for tensor, axis in self._own(step)])
            for number, block in enumerate(inner[step * each : (step + 1) * each]):
                if layout.is_hybrid(self._model):
                    yield (f"{prefix}mtp_model_layer.layers.{number}.",), block
                else:
                    yield (f"{prefix}transformer_layer.", f"{prefix}mtp_model_layer."), block

    def _own(self, step: int) -> list[tuple[Tensor, int | None]]:
        """Under Megatron's names, each with the axis that is cut."""
        form, size = self._form, self._model.settings.size
        hidden = size("hidden_size")
        own: list[tuple[str | None, Shape, str, int | None]] = [
            (form.embedding_norm, (hidden,), "enorm.weight", None),
            (form.hidden_norm, (hidden,), "hnorm.weight", None),
            (form.projection, (hidden, 2 * hidden), "eh_proj.weight", 0),
            (form.final_norm, (hidden,), "final_layernorm.weight", None),
        ]
        for row in form.others:
            assert row.shape and isinstance(row.role, Custom)
            stored = row.role.names["megatron"].format("weight")
            own.append((row.name, tuple(map(size, row.shape)), stored, row.cut.axis if row.cut else None))
        layer = step * len(self.kinds)
        return [(whole(self._name(name, layer), shape, key), axis) for name, shape, key, axis in own if name]

    def _ending(self, name: str) -> str:
        others = self._form.other_endings
        return next((name.removesuffix(own) + others[own] for own in others if name.endswith(own)), name)

    def _name(self, name: str, layer: int) -> str:
        return _name(self._model, name, layer, len(self.kinds))


def _name(model: Model, name: str, layer: int, each: int) -> str:
    """In the step that has `each` layers from `layer` on."""
    assert model.family.prediction
    first = layer + (model.layers if model.family.prediction.follows else 0)
    if name.startswith(model.body):
        name = model.spelling.body + name.removeprefix(model.body)
    return name.format(first=first, last=first + each - 1)


def _most(model: Model) -> Iterator[str]:
    """A name of each step that the family's names can tell apart."""
    if not (form := model.family.prediction):
        return
    each = len(form.kinds(model.settings))
    for step in counting() if "{first}" in form.embedding_norm else [0]:
        yield _name(model, form.embedding_norm, step * each, each)


def among_extras(model: Model) -> Steps | None:
    """Those that the model has, if their tensors are just the table's."""
    count = 0
    for name in _most(model):
        if name not in model.extras:
            break
        count += 1
    for fused in (False, True) if count else ():
        steps = Steps(model, count, fused)
        modules = tuple({".".join(name.split(".")[:-2]) + "." for name in steps.shapes} - {"."})
        own = {n: shape for n, shape in model.extras.items() if n.startswith(modules) or n in steps.shapes}
        if {name: shape for name, shape in own.items() if name not in steps.copies} == steps.shapes:
            return steps
    return None


def stored(model: Model, found: Collection[str], fused: bool = False) -> Steps | None:
    """Those that Megatron's tensors of these names make, if the family has names for them."""
    count = len({match[0] for match in map(_STEP.search, found) if match})
    known = sum(1 for _ in zip(range(count), _most(model), strict=False))
    return Steps(model, count, fused) if count and known == count else None


def is_like_the_last(model: Model) -> bool:
    """A GPTModel builds its prediction layers from the spec of its last layer."""
    assert model.family.prediction
    return list(model.family.prediction.kinds(model.settings)) == [model.kinds[-1]]


def configured(model: Model) -> Steps | None:
    """Those that the config calls for. Qwen3-Next's does not mention its one."""
    count = model.settings[PREDICTION_LAYERS] or model.settings["mtp_num_hidden_layers"] or 1
    return Steps(model, model.settings.size(count)) if model.family.prediction else None
