"""Reading and editing checkpoint folders without neuronpar, and running its command."""

import collections
import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from neuronpar.cli import main

BF16 = np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
_TAGS = {
    "BF16": BF16,
    "F8_E4M3": FP8,
    "F16": "f2",
    "F32": "f4",
    "F64": "f8",
    "I64": "i8",
    "I32": "i4",
    "I8": "i1",
    "U8": "u1",
}
_STORAGES = {"BFloat16Storage": BF16, "HalfStorage": "f2", "FloatStorage": "f4"}


def load_file(path):
    entries = safetensors.deserialize(Path(path).read_bytes())
    return {
        n: np.frombuffer(t["data"], _TAGS[t["dtype"]]).reshape(t["shape"]).copy() for n, t in sorted(entries)
    }


def save_file(tensors, path):
    tags = {np.dtype(dtype): tag for tag, dtype in _TAGS.items()}
    header, data = {}, b""
    for name, x in tensors.items():
        header[name] = {
            "dtype": tags[x.dtype],
            "shape": x.shape,
            "data_offsets": [len(data), len(data) + x.nbytes],
        }
        data += x.tobytes()
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def load(folder):
    """Every tensor of a Hugging Face or PEFT folder."""
    files = [path for path in Path(folder).iterdir() if path.suffix == ".safetensors"]
    return {name: x for path in files for name, x in load_file(path).items()}


def save_parts(folder, parts):
    """Replaces a folder's weights with these files and their index."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    for file, tensors in parts.items():
        save_file(tensors, folder / file)
    placed = {name: file for file, tensors in parts.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": placed}))


def edit_weights(folder, changes):
    """Sets tensors, or removes those given as None, and returns what the folder then holds."""
    tensors = {name: x for name, x in {**load(folder), **changes}.items() if x is not None}
    save_file(tensors, folder / "model.safetensors")
    return tensors


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, *removed, **changes):
    values = {key: value for key, value in read_json(path).items() if key not in removed}
    path.write_text(json.dumps(values | changes))


class _Reference:
    """torch_xla's TensorReference."""


def load_torch(path, follow=True):
    """A torch.save or xser file, with arrays for its tensors. zipfile checks every CRC on the way."""
    archive = zipfile.ZipFile(path)
    top = archive.namelist()[0].partition("/")[0]

    def rebuild(storage, offset, shape, strides, *_):
        return np.lib.stride_tricks.as_strided(
            storage[offset:], shape, [s * storage.itemsize for s in strides]
        )

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            known = {"OrderedDict": collections.OrderedDict, "TensorReference": _Reference, "Size": tuple}
            builders = {
                "_rebuild_tensor_v2": rebuild,
                "_rebuild_from_type_v2": lambda f, _, args, __: f(*args),
            }
            return (known | builders).get(name, name)

        def persistent_load(self, pid):
            return np.frombuffer(archive.read(f"{top}/data/{pid[2]}"), _STORAGES[pid[1]])

    value = Unpickler(io.BytesIO(archive.read(f"{top}/data.pkl"))).load()
    if not isinstance(value, dict) or not follow:
        return value
    return {
        name: load_torch(f"{path}.tensors/tensor_{x.tid}.pt") if isinstance(x, _Reference) else x
        for name, x in value.items()
    }


def flip_in_torch_file(path, member="data/0"):
    """Changes one bit of a storage and keeps the archive valid."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, bytes([data[0] ^ 1]) + data[1:] if name.endswith("/" + member) else data)


def damage(folder, row):
    """Flips a bit where a tensor's row is stored, and leaves the file's size and time as they were."""
    start = row[:8].tobytes()
    (file,) = [path for path in folder.rglob("*") if path.is_file() and start in path.read_bytes()]
    status = file.stat()
    file.write_bytes(file.read_bytes().replace(start, bytes([start[0] ^ 1]) + start[1:]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    return file


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, x in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (x.dtype, x.shape), name
        assert actual[name].tobytes() == x.tobytes(), name


def snapshot(folder):
    """The bytes of every file below a folder."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """Runs the command in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        self._capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *self._capsys.readouterr())

    def ok(self, *arguments):
        result = self(*arguments)
        assert result.status == 0, result.err
        return result

    def convert(self, src, dst, *options):
        return self.ok("convert", src, dst, "--no-fsync", *options)

    def refuses(self, src, dst, *options, naming):
        """A conversion fails cleanly, with a message that has each of `naming`."""
        before = snapshot(src) if Path(src).is_dir() else None
        result = self("convert", src, dst, *options)
        assert result.status == 2
        assert "Traceback" not in result.err
        for word in naming:
            assert str(word) in result.err
        assert not Path(dst).exists()
        assert before is None or snapshot(src) == before
