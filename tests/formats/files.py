"""Fills frames and reads views in plain Python, so that formats are tested apart from the engine."""

import math
import random
import zlib

import numpy

from neuronpar import dtypes
from neuronpar.plan import require_readable
from neuronpar.plan.stores import Entry


def entry(name, dtype="float32", shape=(2, 3)):
    return Entry(name, dtypes.parse(dtype), shape, ())


def byte_count(entry):
    return math.prod(entry.shape) * entry.dtype.size


def content(entry):
    """Bytes that depend on the entry's name."""
    data = random.Random(entry.name).randbytes(byte_count(entry))
    return bytes(byte & 1 for byte in data) if entry.dtype.name == "bool" else data


def _zeros_crc(size):
    crc, block = 0, memoryview(bytes(1 << 22))
    for start in range(0, size, len(block)):
        crc = zlib.crc32(block[: size - start], crc)
    return crc


def write(frame, path):
    """Writes a frame with `content` in its slots. An entry named "hole" is zeros, and takes no disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data, done = bytearray(frame.data), 0
    with path.open("wb") as file:
        for slot in frame.slots:
            file.write(data[done : slot.position])
            done = slot.position
            if slot.entry.name == "hole":
                file.seek(byte_count(slot.entry), 1)
                crc = _zeros_crc(byte_count(slot.entry))
            else:
                file.write(content(slot.entry))
                crc = zlib.crc32(content(slot.entry))
            for position in slot.crc_at:
                assert position >= slot.position
                data[position : position + 4] = crc.to_bytes(4, "little")
        file.write(data[done:])
    return str(path)


def write_all(frames, folder):
    for name, frame in frames.items():
        write(frame, folder / name)
    return str(folder)


def view_bytes(view):
    """The elements of a view in row-major order. NumPy refuses a view that leaves the file."""
    require_readable("a view", view)
    if not all(view.shape):
        return b""
    file = numpy.memmap(view.store.name, mode="r")
    return numpy.ndarray(view.shape, f"V{view.dtype.size}", file, view.offset, view.strides).tobytes()


def tensor_bytes(tensor):
    import torch

    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()
