"""Reading a Hugging Face folder, whose index may promise more than its files have."""

from __future__ import annotations

from collections.abc import Callable, Collection

from neuronpar.errors import CheckpointError, if_usable, listing
from neuronpar.layouts import named, names, wrappers
from neuronpar.layouts.base import Layout
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.huggingface import files, folder
from neuronpar.layouts.room import require_room
from neuronpar.layouts.share import Share
from neuronpar.models import Model
from neuronpar.models.config import is_borrowed


class _Selection:
    """Of the names in an index, those of the modules that have some of the caller's share, and the unknown ones."""

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self.share: Share | None = None
        self.spare: Collection[str] = ()  # modules
        self.unread: Collection[str] = ()

    def select(self, stored: Collection[str]) -> Collection[str]:
        config, ask = self._hints.config, self._hints.share
        if ask is None or is_borrowed(config) or wrappers.holds_lora(stored):
            return stored
        with if_usable():  # or else all is read, and the fault is found in its usual place
            require_room(config, (() for _ in stored), "")
            model = names.spelled(Model(config), dict.fromkeys(stored, ()))
            if (
                model.has_table
                and names.has_embedding(model, model.spelling, stored)
                and (share := ask(model))
            ):
                self.share, self.spare = share, names.modules_outside(model, share)
                self.unread = {name for name in stored if name.rpartition(".")[0] in self.spare}
                return dict.fromkeys(name for name in stored if name not in self.unread)
        return stored


def read(hugging_face: Callable[..., Layout], place: Place, hints: Hints) -> Contents:
    selection = _Selection(hints)
    found = files.read(place.weights, selection.select)
    known = named.identified(
        found.views,
        place,
        hints,
        promised=found.absent,
        nested=found.from_lightning,
        unread=selection.unread,
        expanded=selection.share.model if selection.share else None,
    )
    if selection.share and known.model.params.keys() != selection.share.model.params.keys():
        return read(hugging_face, place, hints._replace(share=None))
    model = known.model.having(metadata=found.metadata)
    if found.start.startswith(folder.DIFFUSERS):
        model = model.having(library="diffusers")
    absent = list(found.absent)
    if absent and model.has_table:
        absent = [one.name for one in names.tensors(model) if one.name in found.absent]
    if absent:
        raise CheckpointError(
            f"the index in {place.root} places tensors in files that do not have them: "
            f"{listing(f'{name} in {found.absent[name]}' for name in absent)}. Download or save the "
            "checkpoint again"
        )
    if unneeded := listing(f"{name} in {file}" for name, file in found.absent.items()):
        found.warnings.append(f"the index names {unneeded}, which is not there; the model does not need it")
    layout = hugging_face(found.format, experts="fused" if model.spelling.fused_experts else None)
    contents = named.bound(known._replace(model=model), layout, selection.share, selection.spare)
    return contents.said(left_out=found.left_out, warnings=found.warnings)
