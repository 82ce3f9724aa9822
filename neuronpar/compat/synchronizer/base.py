"""What both directions share: the two models, this rank's place, and the ids of Hugging Face's tensors."""

from __future__ import annotations

import inspect
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from neuronpar import _core
from neuronpar.arithmetic import local_experts, megatron_stages
from neuronpar.compat.synchronizer.hf_model import empty_model
from neuronpar.errors import LayoutError

logger = logging.getLogger(__package__)


class ParamType(Enum):
    """How ranks share a tensor. The `MOE_` kinds are cut by ETP and the others by TP."""

    NULL = 0  # not set
    COLUMN = 1  # blocks of axis 0
    ROW = 2  # blocks of axis 1
    QKV_W = 3  # blocks of KV groups
    QKV_B = 4
    UNIQUE = 5  # every rank has all of it
    GATE_UP = 6  # a block of gate's rows, then the same block of up's
    MOE_COLUMN = 7
    MOE_ROW = 8
    MOE_GATE_UP = 9
    MERGED_LINEAR = 10  # as GATE_UP, for any number of tensors
    QGKV_W = 11  # blocks of KV groups, stored by Hugging Face with the group as second axis
    MOE_DOWN = 12


class StageError(LayoutError, AssertionError):
    """The layers do not fit the pipeline. Pai's callers know this as an AssertionError."""


class BaseSynchronizer(ABC):
    """Pairs this rank's Megatron model with a Hugging Face model whose tensors are only handles.

    `load_dir` is a Hugging Face folder. `model_provider_func(pre_process, post_process)` returns the Megatron
    model; the default is `pretrain_gpt.model_provider`. Given `args`, only `megatron.core` is needed.
    """

    _transformer_impls: tuple[str, ...] = ("transformer_engine",)

    def __init__(
        self,
        load_dir: str | os.PathLike[str],
        model_provider_func: Callable[[bool, bool], Any] | None = None,
        skip_hf_initialization: bool = False,
        *,
        args: Any = None,
    ) -> None:
        from megatron.core import parallel_state

        self._uses_megatron_training = args is None
        self.args = args = _training_args() if args is None else args
        self.debug = getattr(args, "debug", False)
        self.dryrun = getattr(args, "dryrun", False)
        self.load_dir = load_dir
        self.device = torch.device(torch.cuda.current_device()) if getattr(args, "use_gpu", False) else "cpu"

        def place(kind: str) -> tuple[int, int]:
            size = getattr(args, f"{kind}_parallel_size", None)
            rank = getattr(parallel_state, f"get_{kind}_parallel_rank")()
            return rank, size or getattr(parallel_state, f"get_{kind}_parallel_world_size")()

        self.tp_rank, self.tp_size = place("tensor_model")
        self.pp_rank, self.pp_size = place("pipeline_model")
        self.ep_rank, self.ep_size = place("expert_model")
        self.etp_rank, self.etp_size = place("expert_tensor")
        self.dp_rank = parallel_state.get_data_parallel_rank()
        self.edp_rank = parallel_state.get_expert_data_parallel_rank()
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

        provide = model_provider_func or import_module("pretrain_gpt").model_provider
        self._mgmodel = provide(self.pp_rank == 0, self.pp_rank == self.pp_size - 1)
        self._hfmodel: Any = None
        if not skip_hf_initialization:
            trusted = bool(getattr(args, "trust_remote_code", True))  # Pai's own always trust it
            self._hfmodel = empty_model(
                load_dir, getattr(args, "auto_model", "AutoModelForCausalLM"), trusted
            )
            self.build_hf_mapping()

    def build_hf_mapping(self) -> None:
        """Gives each tensor object of `_hfmodel` its last name, and an id in the order of those names."""
        state = self._hfmodel.state_dict(keep_vars=True)
        keys, handles = tuple(state), tuple(state.values())
        ids, names = _core.number_groups(keys, _core.last_identical(handles))
        self._hf_params_to_key = dict(zip(handles, keys, strict=True))
        self._hf_params_to_id = dict(zip(handles, ids, strict=True))
        self._hf_params_key_to_id = dict(zip(keys, ids, strict=True))
        self._id_to_hf_params_key = dict(enumerate(names))

    @property
    def hf_size(self) -> int:
        """The number of distinct Hugging Face tensors."""
        return len(self._hf_params_to_id)

    def sync_params(self, mg_model: Any = None, hf_model: Any = None) -> None:
        """Runs the `set_*_state` hooks over everything that this rank holds."""
        impl = getattr(self.args, "transformer_impl", self._transformer_impls[0])
        if impl not in self._transformer_impls:
            raise NotImplementedError(
                f"{type(self).__name__} handles transformer_impl {self._transformer_impls}, not {impl!r}"
            )
        mg_model = self._mgmodel if mg_model is None else mg_model
        hf_model = self._hfmodel.model if hf_model is None else hf_model
        layers = self._build_pipeline_parallel_mapping()
        if mg_model.pre_process:
            _call_end_hook(self.set_preprocess_state, mg_model, hf_model)
        if mg_model.post_process:
            _call_end_hook(self.set_postprocess_state, mg_model, hf_model)
        for local, number in layers.items():
            if self.tp_rank == self.ep_rank == self.etp_rank == 0:
                logger.info("layer %d", number)
            self.set_layer_state(mg_model.decoder.layers[local], hf_model.layers[number])

    # Not abstract, since subclasses of Pai's first base class need not have them.
    def set_preprocess_state(self, mg_model: Any, hf_model: Any) -> None:
        """The hook for what comes before the layers. A subclass must define it."""
        raise NotImplementedError(f"{type(self).__name__} must define set_preprocess_state")

    def set_postprocess_state(self, mg_model: Any, hf_model: Any) -> None:
        """The hook for what comes after the layers. A subclass must define it."""
        raise NotImplementedError(f"{type(self).__name__} must define set_postprocess_state")

    def set_layer_state(self, layer: Any, hf_layer: Any) -> None:
        """The hook for one layer. A subclass must define it."""
        raise NotImplementedError(f"{type(self).__name__} must define set_layer_state")

    def copy(self, src_tensor: Any, dst_tensor: Any, **kwargs: Any) -> Any:
        """Moves one tensor, given in the direction of the data. `param_type=` says how it is cut."""
        return self._copy_impl(src_tensor, dst_tensor, **kwargs)

    @abstractmethod
    def _copy_impl(self, src_tensor: Any, dst_tensor: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def check_and_save(self, output_dir: str | os.PathLike[str]) -> None:
        """Writes the result. Every rank calls it."""

    def _build_pipeline_parallel_mapping(self) -> dict[int, int]:
        """From this stage's layer numbers to the model's."""
        first = getattr(self.args, "decoder_first_pipeline_num_layers", None)
        last = getattr(self.args, "decoder_last_pipeline_num_layers", None)
        if not 0 <= self.pp_rank < self.pp_size:
            raise StageError(f"stage {self.pp_rank} does not exist at pp={self.pp_size}")
        if first == self.args.num_layers and last is None:  # Pai lets the other stages be empty
            return {layer: layer for layer in range(first if self.pp_rank == 0 else 0)}
        try:
            stages = megatron_stages(self.args.num_layers, self.pp_size, first=first, last=last)
        except LayoutError as error:
            raise StageError(*error.args) from None
        return dict(enumerate(stages[self.pp_rank][0]))

    def _build_expert_parallel_mapping(self) -> dict[int, int]:
        """From this rank's expert numbers to the model's."""
        if self.args.num_experts is None:
            raise TypeError("args.num_experts is None, so there are no experts to map")
        return dict(enumerate(local_experts(self.args.num_experts, self.ep_size, self.ep_rank)))


def _training_args() -> Any:
    try:
        from megatron.training import get_args
    except ImportError as error:
        raise ImportError(
            f"megatron.training cannot be imported ({error}); pass args= to work with megatron.core alone"
        ) from error
    return get_args()


def _call_end_hook(hook: Callable[..., None], mg_model: Any, hf_model: Any) -> None:
    """Subclasses written for Pai's first base class take no models."""
    if inspect.signature(hook).parameters:
        hook(mg_model=mg_model, hf_model=hf_model)
    else:
        hook()
