"""The records that optimum.fx's tensor-parallel passes share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from neuronpar._core import HashableSlice

__all__ = ["Config", "HashableSlice", "ParallelExecutionCtx", "ParameterMeta", "ParameterSlice"]

_SMALL_NORMAL = partial(torch.nn.init.normal_, std=0.02)


@dataclass
class ParameterSlice:
    """Where part of a parameter comes from: `index`, along the parameter's `dim`, of a stored tensor."""

    source: str | None = None  # the stored tensor's name, a key of the weight map
    shape: tuple[int, ...] | None = None  # of the whole stored tensor
    # Python 3.11's dataclasses refuse a slice as a plain default.
    index: slice = field(default_factory=lambda: slice(None))


@dataclass
class ParameterMeta:
    """What the passes know about a parameter, kept in its attribute `meta`."""

    is_tied: bool = False  # it has more than one name
    is_parallel: bool = False  # each rank holds an equal share along `dim`
    is_modified_meta: bool = False  # a parallel layer has already set these fields
    need_initialize: bool = False  # parts that the weight map lacks get fresh values
    init_fn: Callable[[Any], object] | None = None  # makes those, in place of `Config.weight_init_fn`
    dim: int = 0
    mapping: dict[HashableSlice, ParameterSlice] = field(default_factory=dict)  # keys select along `dim`


@dataclass
class ParallelExecutionCtx:
    """One rank's state. The caches make a recompiled graph reuse the layers and parameters in training."""

    tp_group: torch.distributed.ProcessGroup
    current_device: torch.device
    example_inputs: list[Any] = field(default_factory=list)
    parallel_layer_cache: dict[str, torch.nn.Module] = field(default_factory=dict)
    param_cache: dict[str, torch.nn.Parameter] = field(default_factory=dict)
    weight_map: dict[str, str] = field(default_factory=dict)  # from tensor name to safetensors file
    last_optimized_graph_module: torch.fx.GraphModule | None = None
    compile_times: int = 0


@dataclass
class Config:
    """Settings that stay fixed for a run. optimum finds their names in an instance's `__dict__`."""

    lint_and_recompile: bool = True  # after each pass
    clean_markers_after_all_passes: bool = True
    weight_init_fn: Callable[[Any], object] = _SMALL_NORMAL
    enable_sequence_parallel: bool = False
