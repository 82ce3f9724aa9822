"""The modules of optimum-neuron and NxD that the loader works with. `patch()` must not import them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


def training(module: str) -> Any:
    return import_module(f"optimum.neuron.models.training.{module}")


def nxd(module: str) -> Any:
    return import_module(f"neuronx_distributed.{module}")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
