"""First values for what a checkpoint lacks.

A tensor's values depend on its name alone. So all its copies are alike, however each rank was seeded, and
the model is the same at any TP size.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from neuronpar.compat.optimum_neuron.loader.cut import StageMap
from neuronpar.compat.optimum_neuron.loader.stack import nxd
from neuronpar.live.fill import Filling, HostBuffer
from neuronpar.live.tensor import Part, source_of
from neuronpar.plan import Limits, Piece, Shape, whole


def initialize(model: Any, cut: StageMap, names: Collection[str]) -> None:
    """Of those whole tensors. The rest of a module that is not parallel may be overwritten with them."""
    targets: dict[str, list[tuple[Part, list[Piece]]]] = defaultdict(list)
    for part in cut.parts:
        for name in dict.fromkeys(piece.name for piece in part.pieces if piece.name in names):
            targets[name].append((part, [piece for piece in part.pieces if piece.name == name]))
    plain = {}
    for name, holders in targets.items():
        part = holders[0][0]
        module = owner(model, part.name)
        if not is_parallel(module):
            plain[module] = name
            if model.trn_config.pipeline_parallel_size > 1:  # upstream has dropped what the constructor set
                is_scale = "Norm" in type(module).__name__ and name.endswith("weight")
                part.tensor.data.fill_(1 if is_scale else 0)
            continue
        shape = cut.shapes[name]
        with _seeded(name):
            drawn = _first_values(module, shape, getattr(model.config, "initializer_range", 0.02))
        values = Part(name, drawn, whole(name, shape).pieces)
        Filling(source_of({name: shape}, [values]), holders, HostBuffer(), Limits()).run()
    for module, name in plain.items():
        with _seeded(name):
            model._init_weights(module)


def owner(model: Any, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def is_parallel(module: Any) -> bool:
    layers = nxd("parallel_layers.layers")
    return isinstance(module, (layers.BaseParallelLinear, layers.ParallelEmbedding))


def _first_values(layer: Any, shape: Shape, deviation: float) -> Any:
    """Biases start as zeros, and weights as their layer draws them or else as transformers does."""
    values = torch.zeros(shape, dtype=torch.float32, device="cpu")
    if len(shape) > 1:
        draw = getattr(layer, "_init_weight", None) or getattr(layer, "init_method", None)
        (draw or partial(torch.nn.init.normal_, std=deviation))(values)
    return values


@contextmanager
def _seeded(name: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(zlib.crc32(name.encode()))
        yield
