"""What `.metadata` says, in plain Python, to compare the C tables with."""

from neuronpar.dtypes import DType
from neuronpar.errors import plain
from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import Global, Record
from tests.formats import pickle_twin


def fields(value, what):
    if type(value) is not Record or type(value.state) is not dict:
        raise Malformed(f"{what} is not a record with fields")
    return value.state


def tensor(record):
    own = fields(record, "its entry")
    properties = getattr(own.get("properties"), "state", None)
    if type(properties) is dict:
        properties = (properties.get("dtype"),)
    dtype = properties[0] if type(properties) is tuple and properties else None
    if not isinstance(dtype, (DType, Global)) or type(own.get("chunks")) is not list:
        raise Malformed("it has no dtype or no chunks")
    shape = limits.counts(own.get("size"), "shape")
    boxes = (fields(chunk, "a chunk") for chunk in own["chunks"])
    chunks = [
        (limits.counts(box.get("offsets"), "chunk offset"), limits.counts(box.get("sizes"), "chunk shape"))
        for box in boxes
    ]
    limits.byte_count(shape, dtype.size if isinstance(dtype, DType) else 1)
    return dtype, shape, chunks


def place(own):
    file, start, size = map(own.get, ("relative_path", "offset", "length"))
    if type(file) is not str:
        return None, None, None, False
    if not all(type(number) is int and -(2**63) <= number < 2**63 for number in (start, size)):
        return file, None, None, False
    return file, start, size, bool(own.get("transform_descriptors"))


def path(key, paths):
    steps = paths.get(key) if type(paths) is dict else None
    if type(steps) is not tuple or not {*map(type, steps)} <= {str, int}:
        return None
    return tuple(map(str, steps)) if ".".join(map(str, steps)) == key else None


def read(data):
    """The tensors, the objects, and the places and the path of each of those."""
    root = fields(pickle_twin.first(data)[0], "its top level")
    entries, stored = root.get("state_dict_metadata"), root.get("storage_data")
    if type(entries) is not dict or type(stored) is not dict:
        raise Malformed("it lacks state_dict_metadata or storage_data")
    tensors, objects, places = {}, [], {}
    for key, record in entries.items():
        if type(key) is not str:
            raise Malformed("a key is not text")
        if type(record) is Record and record.kind.name == "BytesStorageMetadata":
            objects.append(key)
            continue
        try:
            tensors[key] = tensor(record)
        except Malformed as error:
            raise Malformed(f"tensor {plain(key)}: {error}") from None
    for index, where in stored.items():
        index, where = fields(index, "an item's index"), fields(where, "an item's place")
        key, offsets = index.get("fqn"), index.get("offset")
        if type(key) is not str:
            raise Malformed("an item has no key")
        places.setdefault(key, {})[None if offsets is None else limits.counts(offsets, "chunk offset")] = (
            place(where)
        )
    return (
        tensors,
        objects,
        {key: (places.get(key, {}), path(key, root.get("planner_data"))) for key in entries},
    )
