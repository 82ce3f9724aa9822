"""Megatron's files as NumPy arrays of raw bits, and edits to them, without torch or neuronpar's layout."""

import json
import shutil
import zlib

import numpy as np

from neuronpar import dtypes
from neuronpar.formats import distcp, safetensors, torchzip
from neuronpar.formats.pickles import Global, Record
from neuronpar.plan import Entry, View


def bits(view):
    file = np.fromfile(view.store.name, np.uint8)
    return np.ndarray(view.shape, f"u{view.dtype.size}", file, view.offset, view.strides)


def as_bits(arrays):
    return {name: np.asarray(array).view(f"u{array.dtype.itemsize}") for name, array in arrays.items()}


def assert_same(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    for name, array in theirs.items():
        assert ours[name].dtype == array.dtype and np.array_equal(ours[name], array), name


def hf_tensors(folder):
    return {name: bits(view) for name, view in safetensors.read(str(folder / "model.safetensors")).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def iteration(root):
    (folder,) = [path for path in root.iterdir() if path.name == "release" or path.name.startswith("iter_")]
    return folder


def rank_tensors(folder):
    """The tensors of one rank's folder. Those of virtual chunks start with `model0.`, `model1.`..."""
    saved = torchzip.read(str(folder / "model_optim_rng.pt"))
    return {
        name if chunk == "model" else f"{chunk}.{name}": bits(view)
        for chunk, state in saved.items()
        if chunk.startswith("model")
        for name, view in state.items()
        if "_extra_state" not in name
    }


def global_tensors(folder):
    index, tensors = distcp.read(str(folder)), {}
    for key, (dtype, shape, _) in index.tensors.items():
        tensors[key] = np.zeros(shape, f"u{dtype.size}")
        for offsets, view in index.chunks(key):
            tensors[key][tuple(slice(o, o + n) for o, n in zip(offsets, view.shape, strict=True))] = bits(
                view
            )
    return tensors


class _Arrays:
    """Stands arrays in for entries, and fills the frames that have them."""

    def __init__(self):
        self._arrays = {}

    def entry(self, array, dtype):
        name = str(len(self._arrays))
        self._arrays[name] = array.tobytes()
        return Entry(name, dtypes.FLOAT32 if array.itemsize == 4 else dtype, array.shape, ())

    def write(self, frame, path):
        data, parts, done = bytearray(frame.data), [], 0
        for entry, position, crc_at in frame.slots:
            parts += [data[done:position], self._arrays[entry.name]]
            done = position
            for at in crc_at:
                data[at : at + 4] = zlib.crc32(parts[-1]).to_bytes(4, "little")
        path.write_bytes(b"".join([*parts, data[done:]]))


def edit(path, change):
    """Rewrites a file that neuronpar saved. `change` gets its dict, with `args` a dict and arrays for tensors."""
    saved, arrays = torchzip.read(str(path)), _Arrays()
    saved["args"] = saved["args"].state
    dtype = saved["args"]["params_dtype"]
    states = [state for key, state in saved.items() if key.startswith("model")]
    for state in states:
        state.update({name: bits(view) for name, view in state.items() if isinstance(view, View)})
    change(saved)
    for state in states:
        state.update({name: arrays.entry(x, dtype) for name, x in state.items() if isinstance(x, np.ndarray)})
    if "args" in saved:
        saved["args"] = Record(Global("argparse", "Namespace"), (), saved["args"])
    arrays.write(torchzip.frame(saved), path)


def edit_all(root, change):
    """`edit` for every file that has `args`."""
    for path in root.glob("release/**/*.pt"):
        edit(path, change)


def rechunk(root, chunks):
    """Replaces torch_dist's tensors. `chunks` maps the old global ones to (key, array, index) triples."""
    folder, arrays = root / "release", _Arrays()
    dtype = next(iter(distcp.read(str(folder)).tensors.values())).dtype
    listed = [
        distcp.Chunk(
            key,
            array.shape,
            tuple(part.start or 0 for part in index) + (0,) * (array.ndim - len(index)),
            arrays.entry(array[index], dtype),
        )
        for key, array, index in chunks(global_tensors(folder))
    ]
    for path in folder.glob("*.distcp"):
        path.unlink()
    for name, frame in distcp.frames({"__0_0.distcp": listed}, {}).items():
        arrays.write(frame, folder / name)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
