"""Choosing, from names alone, the tensors under transformers' names whose headers a caller's share needs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property

from neuronpar.errors import if_usable
from neuronpar.layouts import names, wrappers
from neuronpar.layouts.disk import Hints
from neuronpar.layouts.room import require_room
from neuronpar.layouts.share import Share
from neuronpar.models import Model
from neuronpar.models.config import is_borrowed
from neuronpar.plan import Shape, Tensor
from neuronpar.plan.boxes import Box


class Misjudged(Exception):
    """The headers show another model than the config and the names did, so all must be read."""


class Selection:
    """Until `select` finds that it can leave something out, it has everything."""

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self.share: Share | None = None
        self.spare: Collection[str] = ()  # the modules that have nothing of it
        self.unread: Collection[str] = ()  # their tensors

    def select(self, stored: Mapping[str, Shape]) -> Collection[str]:
        """All but the tensors of the table's spare modules. A shape that is not known yet is empty."""
        config, ask = self._hints.config, self._hints.share
        if ask is None or is_borrowed(config) or wrappers.holds_lora(stored):
            return stored
        with if_usable():  # or else all is read, and the fault is found in its usual place
            require_room(config, stored.values(), "")
            model = names.spelled(Model(config), stored)
            if (
                model.has_table
                and names.has_embedding(model, model.spelling, stored)
                and stored.get(next(names.tensors(model)).name, ())[:1] in ((), (model.vocab,))
                and (share := ask(model))
            ):
                self.share, self.spare = share, names.modules_outside(model, share)
                self.unread = {name for name in stored if name.rpartition(".")[0] in self.spare}
                return dict.fromkeys(name for name in stored if name not in self.unread)
        return stored

    def boxes(self, name: str) -> list[Box] | None:
        """The parts of a stored tensor that have some of the share, or None for all of it."""
        return self.share.within(self._tensors[name]) if self.share and name in self._tensors else None

    def confirm(self, model: Model) -> None:
        assumed = self.share.model if self.share else model
        if assumed is not model and (assumed.params.keys(), assumed.vocab) != (
            model.params.keys(),
            model.has_table and model.vocab,
        ):
            raise Misjudged

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        assert self.share
        return {tensor.name: tensor for tensor in names.stored(self.share.model, True, self.spare)}
