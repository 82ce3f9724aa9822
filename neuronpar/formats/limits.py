"""What a file may ask of us. Each limit is far above real use; docs/formats.md lists them."""

from __future__ import annotations

from neuronpar.plan.piece import Shape

HEADER_BYTES = 100_000_000  # a safetensors header (the format's own limit), or a zip directory
JSON_BYTES = 256 << 20
YAML_BYTES = 8 << 20
PICKLE_BYTES = 1 << 30
TENSORS = 1_000_000  # in one file
RANK = 16
NESTING = 100  # containers within containers, in JSON, YAML or a pickle
KEY_WEIGHT = 1 << 16  # characters and elements in one key of a pickled dict or set
TENSOR_BYTES = 1 << 60


class Malformed(Exception):
    """A fault found by code that does not know the file's name. The parser that does adds it."""


def reason(error: Malformed | MemoryError) -> str:
    """Within the limits, a file can still ask for more memory than a capped process has."""
    return str(error) if isinstance(error, Malformed) else "the process is out of memory"


def counts(value: object, what: str) -> Shape:
    """Checks a shape, strides or offsets that came from a file."""
    if type(value) is not tuple and type(value) is not list:
        raise Malformed(f"its {what} is not a list of numbers")
    if len(value) > RANK:
        raise Malformed(f"its {what} has {len(value)} axes, and the limit is {RANK}")
    for count in value:
        if type(count) is not int or not 0 <= count <= TENSOR_BYTES:
            raise Malformed(f"its {what} must hold whole numbers from 0 to {TENSOR_BYTES}")
    return tuple(value)


def byte_count(shape: Shape, itemsize: int) -> int:
    """The size of a tensor. Even an empty one must have strides that fit in 64 bits."""
    size = itemsize
    for extent in shape:
        size *= extent or 1
    if size > TENSOR_BYTES:
        raise Malformed(f"its shape {list(shape)} is past the limit of {TENSOR_BYTES} bytes")
    return size if all(shape) else 0
