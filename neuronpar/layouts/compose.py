"""Building stored tensors out of runs of logical ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from neuronpar.arithmetic import block
from neuronpar.models import Param
from neuronpar.plan import Piece, Tensor

Run = tuple[Param, range]


def joined(name: str, runs: Iterable[Run], axis: int = 0) -> Tensor:
    """The runs one after another along `axis`, each whole on the other axis."""
    pieces = []
    size = 0
    for param, run in runs:
        count = len(run)
        if len(param.shape) == 1:
            piece = Piece(param.name, (run.start,), (count,), (size,), (0,), (1,))
        elif axis == 0:
            piece = Piece(param.name, (run.start, 0), (count, param.shape[1]), (size, 0), (0, 1), (1, 1))
        else:
            piece = Piece(param.name, (0, run.start), (param.shape[0], count), (0, size), (0, 1), (1, 1))
        pieces.append(piece)
        size += count
    extent = pieces[0].extent
    return Tensor(name, (*extent[:axis], size, *extent[axis + 1 :]), pieces)


def share(name: str, params: Sequence[Param], parts: int = 1, rank: int = 0) -> Tensor:
    """One rank's block of each of `params`, joined. Tensors that are never cut come whole."""
    axis = params[0].axis
    if axis is None:
        axis, parts, rank = 0, 1, 0
    return joined(name, [(param, block(param.shape[axis], parts, rank)) for param in params], axis)


def interleaved(name: str, params: Sequence[Param]) -> Tensor:
    """Tensors of one shape whose rows alternate."""
    rows, *rest = params[0].shape
    pieces = []
    for i, param in enumerate(params):
        (piece,) = share(name, [param]).pieces
        pieces.append(piece._replace(at=(i, *piece.at[1:]), steps=(len(params), *piece.steps[1:])))
    return Tensor(name, (rows * len(params), *rest), pieces)


def transposed(tensor: Tensor) -> Tensor:
    """A matrix with its axes swapped. A vector stays as it is."""
    pieces = [piece._replace(at=piece.at[::-1], axes=piece.axes[::-1]) for piece in tensor.pieces]
    return Tensor(tensor.name, tensor.shape[::-1], pieces)


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of one name and shape, on a new leading axis."""
    pieces = [
        Piece(name, offset, extent, (i, *at), tuple([axis + 1 for axis in axes]), steps)
        for i, tensor in enumerate(tensors)
        for name, offset, extent, at, axes, steps in tensor.pieces
    ]
    return Tensor(tensors[0].name, (len(tensors), *tensors[0].shape), pieces)
