"""A slow, obvious twin of the engine, and random ways to store logical tensors."""

import zlib
from itertools import pairwise, product

import numpy as np

from neuronpar import dtypes
from neuronpar.plan import Checksum, Entry, File, Frame, Held, Memory, Piece, Slot, Tensor, View, whole


def placements(piece, shape=None):
    """Each element's logical and stored index, with None for the logical index of padding."""
    for step in np.ndindex(*piece.extent):
        logical, stored = tuple(o + k for o, k in zip(piece.offset, step, strict=True)), list(piece.at)
        for axis, pace, k in zip(piece.axes, piece.steps, step, strict=True):
            stored[axis] += pace * k
        real = shape is None or all(i < n for i, n in zip(logical, shape, strict=True))
        yield (logical if real else None), tuple(stored)


def stored_array(tensor, model, dtype, padding=0):
    array = np.full(tensor.shape, 77, dtype)
    for piece in tensor.pieces:
        for logical, stored in placements(piece, model[piece.name].shape):
            array[stored] = padding if logical is None else model[piece.name][logical]
    return array


def random_model(rng, dtype=np.float32):
    shapes = [tuple(rng.randint(1, 7) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))) for _ in range(3)]
    values = np.random.default_rng(rng.getrandbits(32))
    return {f"t{i}": values.integers(1, 200, shape).astype(dtype) for i, shape in enumerate(shapes)}


def shapes_of(model):
    return {name: array.shape for name, array in model.items()}


def _stack(rng, name, boxes):
    """Stores boxes of one extent in one tensor: stacked on a new axis, end to end, or interleaved."""
    extent, count = boxes[0][1], len(boxes)
    rank = len(extent)
    axes = rng.sample(range(rank), rank) if rng.random() < 0.4 else list(range(rank))
    shape = [extent[axes.index(axis)] for axis in range(rank)]
    how = rng.choice(["stack", "join", "interleave", "flat"]) if rank else "stack"
    along, steps, pitch = rng.randrange(rank + (how == "stack")), [1] * rank, 1
    if how == "stack":
        axes = [axis + (axis >= along) for axis in axes]
        shape.insert(along, count)
    elif how == "flat":
        steps = [int(np.prod(shape[axis + 1 :])) for axis in axes]
        axes, along, pitch = [0] * rank, 0, int(np.prod(shape))
        shape = [pitch * count]
    else:
        if how == "join":
            pitch = shape[along]
        else:
            steps[axes.index(along)] = count
        shape[along] *= count
    pieces = []
    for k, (offset, _) in enumerate(boxes):
        at = tuple(k * pitch if axis == along else 0 for axis in range(len(shape)))
        pieces.append(Piece(name, offset, extent, at, tuple(axes), tuple(steps)))
    return Tensor(f"{name}@{rng.getrandbits(32):x}", tuple(shape), pieces)


def random_layout(rng, shapes):
    """Stored tensors that cover the logical ones, with padding and with replicas that overlap in any way."""
    tensors = []
    for name, shape in shapes.items():
        for _ in range(rng.choice([1, 1, 2])):
            cuts = [
                sorted({0, n + rng.choice([0, 0, 0, 2]), *rng.choices(range(n), k=rng.choice([0, 0, 1, 3]))})
                for n in shape
            ]
            by_extent = {}
            for ranges in product(*map(pairwise, cuts)):
                extent = tuple(stop - start for start, stop in ranges)
                by_extent.setdefault(extent, []).append((tuple(start for start, _ in ranges), extent))
            for boxes in by_extent.values():
                boxes += boxes[: rng.choice([0, 0, 1])]
                size = rng.randint(1, 3)
                tensors += [_stack(rng, name, boxes[i : i + size]) for i in range(0, len(boxes), size)]
    rng.shuffle(tensors)
    return tensors


def scattered(rng, array, flips):
    """An equal array with other strides, and the buffer that it lies in."""
    order = rng.sample(range(array.ndim), array.ndim) if rng.random() < 0.3 else list(range(array.ndim))
    steps = [rng.choice([1, 1, 1, 1, 2, *([-1] if flips else [])]) for _ in order]
    base = np.full([array.shape[a] * abs(s) for a, s in zip(order, steps, strict=True)], 99, array.dtype)
    view = base[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = array
    return view, base


def memory_view(array):
    memory = Memory("memory", array.ctypes.data, array)
    return View(memory, 0, dtypes.parse(array.dtype), array.shape, array.strides)


class BytesReader:
    def __init__(self, name, data):
        self.name, self.data, self.size, self.requests = name, data, len(data), []

    def read_into(self, offset, buffer):
        self.requests.append((offset, len(buffer)))
        buffer[:] = self.data[offset : offset + len(buffer)]


class BytesWriter:
    def __init__(self, name="writer"):
        self.name, self.data, self.ends = name, b"", []

    def write(self, data):
        assert not self.ends
        self.data += data

    def close(self):
        self.ends.append("close")

    def abort(self):
        self.ends.append("abort")


def hold(rng, tensors, arrays, folder):
    """Puts each array in memory, in one of two files or behind a reader."""
    blobs, placed = [b"", b"", b""], []
    for array in arrays:
        where = rng.choice([0, 0, 1, 2, None])
        view, base = scattered(rng, array, flips=where is None)
        if where is None:
            placed.append((None, memory_view(view)))
            continue
        blobs[where] += rng.randbytes(rng.choice([0, 0, 3, 5000]))
        data, offset = base.tobytes(), len(blobs[where])
        checksum = Checksum(offset, len(data), zlib.crc32(data))
        placed.append((where, memory_view(view)._replace(offset=offset, checksum=checksum)))
        blobs[where] += data
    stores = [file_of(folder / f"in-{rng.getrandbits(64):x}", blob) for blob in blobs[:2]]
    stores.append(BytesReader("reader", blobs[2]))
    return [
        Held(tensor.name, view if where is None else view._replace(store=stores[where]), tensor.pieces)
        for tensor, (where, view) in zip(tensors, placed, strict=True)
    ]


def file_of(path, data):
    path.write_bytes(data)
    return File(str(path), len(data))


def framed(rng, tensors, arrays):
    """A frame for the tensors, with CRCs here and there, and the file that it should become."""
    data, slots, expected, owed = b"", [], b"", []

    def filler():
        nonlocal data, expected
        noise = rng.randbytes(rng.choice([0, 1, 30]))
        data, expected = data + noise, expected + noise

    for tensor, array in zip(tensors, arrays, strict=True):
        filler()
        slots.append(
            Slot(Entry(tensor.name, dtypes.parse(array.dtype), tensor.shape, tensor.pieces), len(data), [])
        )
        expected += array.tobytes()
        owed += [(slots[-1], zlib.crc32(array.tobytes()))] * rng.randint(0, 2)
        rng.shuffle(owed)
        while owed and (tensor is tensors[-1] or rng.random() < 0.5):
            slot, crc = owed.pop()
            slot.crc_at.append(len(data))
            data, expected = data + b"????", expected + crc.to_bytes(4, "little")
    filler()
    return Frame(data, slots), expected


def whole_held(name, array):
    return Held(name, memory_view(array), whole(name, array.shape).pieces)
