import json
from pathlib import Path

import numpy as np

import neuronpar as npar
from neuronpar.models import Model

K = "model.layers.0.self_attn.k_proj.weight"
NORM = "model.norm.weight"


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def ranks_of(layout, folder):
    return layout.ranks(Model(config_of(folder)))


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bits(tensor):
    if not isinstance(tensor, np.ndarray):
        import torch

        tensor = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return tensor.tobytes()


def assert_same(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    for name, tensor in ours.items():
        assert tuple(tensor.shape) == tuple(theirs[name].shape), name
        assert bits(tensor) == bits(theirs[name]), name


def blank(shard, dtype=None):
    """Arrays like those of `shard`, full of NaN."""
    return {name: np.full(array.shape, np.nan, dtype or array.dtype) for name, array in shard.items()}


def assert_untouched(state):
    assert all(np.isnan(array.astype(np.float32)).all() for array in state.values())


def converted(src, folder, layout, **options):
    npar.convert(src, folder, to=layout, fsync=False, **options)
    return files_of(folder)
