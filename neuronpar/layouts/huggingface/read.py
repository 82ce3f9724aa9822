"""Reading a Hugging Face folder, whose index may promise more than its files have."""

from __future__ import annotations

from collections.abc import Callable

from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts import named, names
from neuronpar.layouts.base import Layout
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.huggingface import files, folder
from neuronpar.layouts.selection import Selection


def read(hugging_face: Callable[..., Layout], place: Place, hints: Hints) -> Contents:
    selection = Selection(hints)
    found = files.read(place.weights, selection.select)
    known = named.identified(
        found.views, place, hints, promised=found.absent, nested=found.from_lightning, selection=selection
    )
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
    contents = named.bound(known._replace(model=model), layout, selection)
    return contents.said(left_out=found.left_out, warnings=found.warnings)
