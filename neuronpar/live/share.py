"""What a rank will read of a model's table, worked out before the checkpoint's headers are.

Each function gives None where that may be all, or where something does not fit, which is raised again later.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from neuronpar.errors import CheckpointError, LayoutError
from neuronpar.layouts import Layout, Rank
from neuronpar.layouts.share import Share
from neuronpar.live.bind import Binding, position
from neuronpar.live.state_dict import State
from neuronpar.models import Model


def share_of(layout: Layout | str | None, rank: Rank | None, model: Model) -> Share | None:
    with suppress(LayoutError, CheckpointError, TypeError):
        layout, rank = position(layout, rank, model)
        if not (layout.by_name or layout.placed(model, stored=False)):
            return Share(model, (piece for tensor in layout.tensors(model, rank) for piece in tensor.pieces))
    return None


def share_of_dtensors(state: State, ignore: Collection[str], model: Model) -> Share | None:
    with suppress(LayoutError, CheckpointError, TypeError):
        parts = Binding(model, None, None, written=True, ignore=ignore).bind(state).parts
        return Share(
            model, (piece for part in parts for piece in part.pieces if piece.name in model.params), True
        )
    return None
