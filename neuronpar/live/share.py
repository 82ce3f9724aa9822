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
        if not layout.by_name:
            tensors = layout.tensors(model.having(extras=layout.placed(model, stored=False)), rank)
            return Share(model, (piece for tensor in tensors for piece in tensor.pieces))
    return None


def share_of_dtensors(state: State, ignore: Collection[str], model: Model) -> Share | None:
    with suppress(LayoutError, CheckpointError, TypeError):
        binding = Binding(model, None, None, written=True, ignore=ignore).bind(state)
        share = Share(model, (piece for part in binding.parts for piece in part.pieces), extras=True)
        for tensor, _ in binding.pairs:
            if not any(piece.name in share for piece in tensor.pieces):  # the other ranks have all of it
                share.add_corner(tensor.pieces[0].name)
        return share
    return None
