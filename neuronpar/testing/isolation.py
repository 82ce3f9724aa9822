"""Process-wide state of torch.distributed, accelerate and the drop-in classes, confined to a block."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from neuronpar.compat.optimum_neuron.environment import VARIABLES

# Looked up in sys.modules and never imported: what was not imported has no state.
_ACCELERATE = "accelerate.state"
_NXD = "neuronx_distributed.parallel_layers.parallel_state"
_DIST = "torch.distributed"
_RUNTIME = "neuronpar.compat.optimum_neuron.runtime"


@contextmanager
def clean_state() -> Iterator[None]:
    """On leaving, puts accelerate's states and the Neuron variables back, and ends groups begun inside.

    A process group that was there on entry stays, so fixtures of a wider scope keep theirs.

    >>> import os, torch
    >>> before = os.environ.get("NEURON_CC_FLAGS")
    >>> with npar.testing.clean_state():
    ...     os.environ["NEURON_CC_FLAGS"] = "--model-type=transformer"
    >>> os.environ.get("NEURON_CC_FLAGS") == before
    True
    """
    with clean_state_if(lambda: True):
        yield


@contextmanager
def clean_state_if(wanted: Callable[[], bool], more_variables: Iterable[str] = ()) -> Iterator[None]:
    """`clean_state`, but it changes nothing unless `wanted()` is true on leaving."""
    had_group, had_nxd = _default_group(), _has_nxd_groups()
    saved = {name: dict(state) for name, state in _accelerate_states().items()}
    sizes = dict(_settled_sizes())
    optimum = logging.getLogger("optimum")  # whose level the 0.4 arguments set
    level = optimum.level
    variables = {name: os.environ.get(name) for name in (*VARIABLES, *more_variables)}
    try:
        yield
    finally:
        if wanted():
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            for name, state in _accelerate_states().items():
                state.clear()
                state.update(saved.get(name, {}))
            _settled_sizes().clear()
            _settled_sizes().update(sizes)
            optimum.setLevel(level)
            if _has_nxd_groups() and not had_nxd:
                sys.modules[_NXD].destroy_model_parallel()
            if _default_group() not in (None, had_group):
                sys.modules[_DIST].destroy_process_group()


def drop_in_calls() -> int:
    """A number that grows whenever a drop-in class sets up the process or asks about it."""
    return getattr(sys.modules.get(_RUNTIME), "calls", 0)


@contextmanager
def pretend_world(world_size: int, rank: int = 0) -> Iterator[None]:
    """Makes this one process rank `rank` of `world_size`, for testing configs and arguments.

    The group is torch's "fake" one: sizes, ranks and subgroups are real, and collectives exchange nothing.
    torch-xla, if it is installed, is not used.

    >>> import torch.distributed as dist
    >>> with npar.testing.pretend_world(64, rank=37):
    ...     dist.get_rank(), dist.get_world_size()
    (37, 64)
    """
    import torch.distributed as dist

    if not 0 <= rank < world_size:
        raise ValueError(f"a world of {world_size} has no rank {rank}")
    if dist.is_initialized():
        raise ValueError("a process group exists already; end it before pretending to have another")
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "USE_TORCH_XLA": 0}
    with clean_state_if(lambda: True, variables):
        os.environ.update({name: str(value) for name, value in variables.items()})
        for state in _accelerate_states().values():
            state.clear()
        hook = sys.excepthook
        dist.init_process_group("fake", store=store, rank=rank, world_size=world_size)
        sys.excepthook = hook  # torch wraps it once more for every group
        yield


def _accelerate_states() -> dict[str, dict[str, Any]]:
    module = sys.modules.get(_ACCELERATE)
    names = ("PartialState", "AcceleratorState", "GradientState") if module else ()
    return {name: getattr(module, name)._shared_state for name in names}


def _settled_sizes() -> Any:
    return getattr(sys.modules.get(_RUNTIME), "settled", {})


def _default_group() -> Any:
    dist = sys.modules.get(_DIST)
    return dist.group.WORLD if dist and dist.is_available() else None


def _has_nxd_groups() -> bool:
    nxd = sys.modules.get(_NXD)
    return bool(nxd and nxd.model_parallel_is_initialized())
