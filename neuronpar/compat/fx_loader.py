"""Gives the parameters of an optimum.fx model their values: this rank's share, read by the C engine."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from neuronpar import ops
from neuronpar.compat.fx import Config, ParallelExecutionCtx, ParameterMeta, ParameterSlice
from neuronpar.errors import CheckpointError, LayoutError
from neuronpar.formats import safetensors
from neuronpar.live.fill import fill_whole
from neuronpar.plan.stores import View, sliced

logger = logging.getLogger(__name__)


def load_weights(module: Module, ctx: ParallelExecutionCtx, config: Config | None = None) -> Module:
    """Replaces each parameter of `module` with this rank's, as its `meta` describes, and returns `module`.

    Every rank of `ctx.tp_group` calls it. Slices whose source is in `ctx.weight_map` are read, and the others
    are initialized if the parameter needs that. A parameter in `ctx.param_cache` is reused as it is.
    """
    names: dict[Parameter, list[str]] = {}
    for name, parameter in sorted(module.named_parameters(remove_duplicate=False)):
        names.setdefault(parameter, []).append(name)
    loader = _Loader(ctx, config or Config())
    chosen: dict[str, Parameter] = {}
    for parameter, aliases in names.items():
        cached = [ctx.param_cache[name] for name in aliases if name in ctx.param_cache]
        local = cached[0] if cached else loader.plan(parameter, aliases)
        chosen |= {name: ctx.param_cache.get(name, local) for name in aliases}
    loader.run()
    for name, local in chosen.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, local)
    ctx.param_cache.update(chosen)
    return module


class InitializeOrLoadWeightsPass:
    """`load_weights` as a pass of optimum's pipeline."""

    need_rerun_when_recompile = True

    @classmethod
    def signature(cls) -> str:
        return cls.__name__

    def run(self, graph_module: Any, ctx: ParallelExecutionCtx, config: Config) -> Any:
        return load_weights(graph_module, ctx, config)

    def __call__(self, graph_module: Any, ctx: ParallelExecutionCtx, config: Config) -> Any:
        if self.need_rerun_when_recompile or not ctx.compile_times:
            graph_module = self.run(graph_module, ctx=ctx, config=config)
            if config.lint_and_recompile:
                graph_module.graph.lint()
                graph_module.recompile()
        return graph_module


class _Loader:
    """Checks every parameter against the files' headers first, then reads them all in one run."""

    def __init__(self, ctx: ParallelExecutionCtx, config: Config) -> None:
        self.ctx, self.config = ctx, config
        self.ranks = dist.get_world_size(ctx.tp_group)
        self.header = functools.cache(safetensors.read)
        self.reads: list[tuple[str, Tensor, View]] = []
        self.fresh: list[Callable[[], object]] = []

    def plan(self, parameter: Parameter, names: list[str]) -> Parameter:
        """This rank's parameter, which has its values after `run`."""
        name, meta = names[0], getattr(parameter, "meta", None)
        if meta is None:
            raise AttributeError(f"{name} has no `meta`; call initialize_parameter_meta on the model first")
        local = self._allocate(name, parameter, meta)
        keeps_values = not (meta.is_parallel or parameter.is_meta)
        size = local.shape[meta.dim] if local.ndim else 1
        writes = torch.zeros(size, dtype=torch.int, device="cpu")
        for key, origin in sorted(meta.mapping.items()):
            data = local.detach()[_along(meta.dim, key.to_slice(), local.ndim)]
            # A file keeps one name of a tied tensor, which need not be the one that `meta` has.
            whole = len(meta.mapping) == 1 and origin.source in names
            sources = [origin.source, *names] if whole else [origin.source]
            source = next((source for source in sources if source in self.ctx.weight_map), None)
            if source is not None:
                self.reads.append((source, data, self._stored(name, source, origin, meta.dim, data)))
            elif meta.need_initialize:
                if self.ctx.weight_map:
                    logger.warning("%s is not in the weight map, so it gets fresh values", origin.source)
                self.fresh.append(functools.partial(self._initialize, data, meta))
            elif keeps_values:
                continue
            elif not self.ctx.weight_map:  # no checkpoint is being loaded
                self.fresh.append(data.zero_)
            else:
                raise CheckpointError(
                    f"{name} has no values: {origin.source} is not in the weight map, and need_initialize is off"
                )
            writes[key.to_slice()] += 1
        wrong = writes > 1 if keeps_values else writes != 1
        if wrong.any():
            index = int(wrong.nonzero()[0])
            raise LayoutError(
                f"{name}: the keys {sorted(meta.mapping)} cover index {index} of axis {meta.dim} "
                f"{int(writes[index])} times; they must cover each of its {size} once"
            )
        local.meta = meta
        return local

    def run(self) -> None:
        fill_whole(self.reads)
        for initialize in self.fresh:
            initialize()

    def _allocate(self, name: str, parameter: Parameter, meta: ParameterMeta) -> Parameter:
        device = torch.device(self.ctx.current_device)
        if not meta.is_parallel:
            if parameter.device == device:
                return parameter
            if not parameter.is_meta:
                return Parameter(parameter.detach().to(device), parameter.requires_grad)
        shape = list(parameter.shape)
        if meta.is_parallel:
            if shape[meta.dim] % self.ranks:
                raise LayoutError(
                    f"{name}: axis {meta.dim} of {shape} does not divide over {self.ranks} ranks"
                )
            shape[meta.dim] //= self.ranks
        return Parameter(torch.empty(shape, dtype=parameter.dtype, device=device), parameter.requires_grad)

    def _stored(self, name: str, source: str, origin: ParameterSlice, dim: int, data: Tensor) -> View:
        path = os.fspath(self.ctx.weight_map[source])
        view = self.header(path).get(source)
        if view is None:
            raise CheckpointError(f"the weight map places {source} in {path}, which has no such tensor")
        if origin.shape is not None and tuple(origin.shape) != view.shape:
            raise CheckpointError(
                f"{source} is {list(view.shape)} in {path}, but {list(origin.shape)} in the model"
            )
        view = sliced(view, _along(dim, origin.index, len(view.shape)))
        if view.shape != data.shape:
            raise LayoutError(
                f"{origin.index} of {source} is {list(view.shape)}, but its place in {name} is {list(data.shape)}"
            )
        return view

    def _initialize(self, data: Tensor, meta: ParameterMeta) -> None:
        """Rank 0 draws a parallel slice whole, so that its values do not depend on the number of ranks."""
        ranks, group = self.ranks if meta.is_parallel else 1, self.ctx.tp_group
        shares = None
        if ranks == 1 or dist.get_rank(group) == 0:
            shape = [size * ranks if axis == meta.dim else size for axis, size in enumerate(data.shape)]
            whole = torch.empty(shape, dtype=data.dtype, device="cpu")
            (meta.init_fn or self.config.weight_init_fn)(whole)
            if ranks == 1:
                data.copy_(whole)
                return
            shares = [share.to(data.device) for share in ops.shard(whole, ranks, axis=meta.dim)]
        received = torch.empty(data.shape, dtype=data.dtype, device=data.device)
        dist.scatter(received, shares, dist.get_global_rank(group, 0), group)
        data.copy_(received)


def _along(dim: int, index: slice, ndim: int) -> tuple[slice, ...]:
    return tuple(index if axis == dim else slice(None) for axis in range(ndim))
