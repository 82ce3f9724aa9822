"""What a stored tensor's pieces say, worked out one element at a time."""

import numpy as np


def realized(tensor, logical):
    """The stored array, from the logical ones by name. Each of its elements must be written once."""
    result, writes = np.zeros(tensor.shape), np.zeros(tensor.shape, int)
    for piece in tensor.pieces:
        values = logical[piece.name]
        for index in np.ndindex(piece.extent):
            source, at = np.array(piece.offset, int) + np.array(index, int), list(piece.at)
            for i, axis, step in zip(index, piece.axes, piece.steps, strict=True):
                at[axis] += i * step
            result[tuple(at)] = values[tuple(source)] if (source < values.shape).all() else 0
            writes[tuple(at)] += 1
    assert (writes == 1).all()
    return result
