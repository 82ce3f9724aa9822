"""Building NxD's layers without touching their weights.

Each layer makes a whole float32 weight, casts it and copies its share out, even under transformers'
`no_init_weights`. A weight that nothing has written takes no memory, which also spares other stages'.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from neuronpar.compat.optimum_neuron.loader.stack import nxd, replaced


@contextmanager
def untouched_weights() -> Iterator[None]:
    layers, grouped = nxd("parallel_layers.layers"), nxd("modules.qkv_linear")
    with ExitStack() as stack:
        for owner, name, wrap in (
            (layers, "_initialize_parameter_cpu", _without_values),
            (grouped, "_initialize_affine_weight", _without_values),
            (grouped.GQAQKVColumnParallelLinear, "initialize_weight_biases", _without_joining),
        ):
            if name in vars(owner):  # NxD promises none of these names, and without one only time is lost
                stack.enter_context(replaced(owner, name, wrap(owner, getattr(owner, name))))
        yield


def _without_values(module: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """NxD's function still runs, since it is also what sets the parameter's attributes."""

    def initialize(*args: Any, **kwargs: Any) -> Any:
        with torch.device("meta"), replaced(module, "create_local_weight", lambda *args, **kwargs: None):
            return original(*args, **kwargs)

    return initialize


def _without_joining(_: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """The fused weight would be replaced by a copy that is joined from its three parts."""

    def initialize(layer: Any) -> None:
        if not layer.fuse_qkv:
            original(layer)
            return
        with replaced(layer, "weight_qkv", torch.nn.Parameter(layer.weight_qkv.to("meta"))):
            original(layer)

    return initialize
