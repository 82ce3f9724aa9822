"""optimum-neuron 0.4's training arguments, which do not derive from those of transformers."""

import json
import logging
import math
import os
from dataclasses import dataclass, fields
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from transformers.trainer_pt_utils import AcceleratorConfig

from neuronpar.compat.optimum_neuron import environment, runtime
from neuronpar.compat.optimum_neuron.generations import V0_4
from neuronpar.compat.optimum_neuron.options import config_fields, fold_accumulation
from neuronpar.compat.optimum_neuron.v0_4 import general
from neuronpar.compat.optimum_neuron.v0_4.config import TrainingNeuronConfig
from neuronpar.compat.optimum_neuron.v0_4.fields import (
    LOG_LEVELS,
    MasterWeightFields,
    MetricFields,
    ShardingFields,
)
from neuronpar.compat.optimum_neuron.v0_4.state import NeuronAcceleratorState, NeuronPartialState
from neuronpar.layouts import Rank

_OPTIMUM_LOGGER = logging.getLogger("optimum")
_NEED_ZERO_1 = (
    "optimizer_use_master_weights",
    "optimizer_use_fp32_grad_acc",
    "optimizer_save_master_weights_in_ckpt",
)


@dataclass
class BaseArguments(ShardingFields):
    """The behaviour of every 0.4 release, and the fields that all of them have."""

    framework = "pt"
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [
        "accelerator_config",
        "gradient_checkpointing_kwargs",
        "lr_scheduler_kwargs",
    ]

    def __post_init__(self) -> None:
        # No call to super(): in NeuronSFTConfig it would reach transformers' set-up, which upstream skips.
        general.complete(self, self._VALID_DICT_FIELDS)
        if self.pipeline_parallel_size > 1:
            fold_accumulation(self, evaluates=False)
        if not self.zero_1:
            vars(self).update({name: False for name in _NEED_ZERO_1 if name in vars(self)})
        runtime.current(V0_4).adapt_accelerate()

        # Until a process group exists every rank logs. In one that does, the config says which rank.
        had_group = dist.is_initialized()
        if not had_group:
            self._set_verbosity()
        self.trn_config = TrainingNeuronConfig(
            gradient_checkpointing=self.gradient_checkpointing, **config_fields(self)
        )
        if had_group:
            self._set_verbosity()

        if self.average_tokens_across_devices and self.world_size == 1:
            self.average_tokens_across_devices = False
        os.environ[environment.USE_AMP] = "true" if self.bf16 and self.use_autocast else "false"
        _ = self._setup_devices

    def _set_verbosity(self) -> None:
        _OPTIMUM_LOGGER.setLevel(self.get_process_log_level())
        if self.disable_tqdm is None:
            self.disable_tqdm = not _OPTIMUM_LOGGER.isEnabledFor(logging.WARNING)

    @cached_property
    def _setup_devices(self) -> Any:
        """Under transformers' name, to hide its own in a class that derives from its arguments too."""
        settings: AcceleratorConfig = self.accelerator_config
        self.distributed_state: NeuronPartialState | None = None
        if not settings.pop("use_configured_state", False):
            NeuronAcceleratorState._reset_state(reset_partial_state=True)
        elif NeuronPartialState._shared_state:
            self.distributed_state = NeuronPartialState()
        else:
            raise ValueError("use_configured_state needs a state; construct NeuronPartialState() first")
        return runtime.current(V0_4).device()

    @property
    def device(self) -> Any:
        return self._setup_devices

    @property
    def world_size(self) -> int:
        """The number of copies of the model, not of processes."""
        return self.trn_config.data_parallel_size

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.trn_config.data_parallel_size

    @property
    def process_index(self) -> int:
        """0 on every rank, unless `accelerator_config` has `use_configured_state`."""
        return 0 if self.distributed_state is None else int(self.distributed_state.process_index)

    @property
    def local_process_index(self) -> int:
        return 0 if self.distributed_state is None else int(self.distributed_state.local_process_index)

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    @property
    def should_log(self) -> bool:
        """True on the first rank of the last stage, since that stage has the loss."""
        if not dist.is_initialized():
            return True
        config = self.trn_config
        return config.data_parallel_rank == 0 and config.rank == Rank(pp=config.pipeline_parallel_size - 1)

    def get_process_log_level(self) -> int:
        name = self.log_level if self.should_log else self.log_level_replica
        return _OPTIMUM_LOGGER.getEffectiveLevel() if name == "passive" else LOG_LEVELS[name]

    def get_warmup_steps(self, num_training_steps: int) -> int:
        return self.warmup_steps or math.ceil(self.warmup_ratio * num_training_steps)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON can hold them, with a placeholder for each token."""
        return {
            one.name: f"<{one.name.upper()}>"
            if one.name.endswith("_token")
            else _plain(getattr(self, one.name))
            for one in fields(self)
            if one.init
        }

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_sanitized_dict(self) -> dict[str, Any]:
        """For TensorBoard's table of hyperparameters, which holds only a few types."""
        values = self.to_dict() | {"train_batch_size": self.train_batch_size}
        kept = (bool, int, float, str, torch.Tensor)
        return {name: value if type(value) in kept else str(value) for name, value in values.items()}


@dataclass
class NeuronTrainingArguments(MetricFields, BaseArguments, MasterWeightFields):
    """The options of `NeuronTrainer`. Constructing them sets up the process groups and `trn_config`."""


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "to_dict"):  # the accelerator's config, or a quantization config for the model
        return _plain(value.to_dict())
    return value
