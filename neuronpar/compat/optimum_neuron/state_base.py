"""What the accelerator states of every generation share. They use the storage of accelerate's."""

import os
from typing import Any, ClassVar

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import parse_flag_from_env

from neuronpar.compat.enums import AutocastBackend, NeuronDistributedType, as_upstream
from neuronpar.compat.optimum_neuron import environment, runtime
from neuronpar.compat.optimum_neuron.config_base import BaseConfig
from neuronpar.compat.optimum_neuron.generations import Habits


class BaseAcceleratorState(AcceleratorState):  # type: ignore[misc]
    """Each generation's constructor has parameters of its own, and passes on those that matter."""

    _habits: ClassVar[Habits]
    _config_class: ClassVar[type[BaseConfig]]
    _partial_state_class: ClassVar[type[PartialState]]

    def _set_up(
        self,
        mixed_precision: str | None,
        cpu: bool,
        dynamo_plugin: Any,
        trn_config: BaseConfig | None,
        from_accelerator: bool,
        options: dict[str, Any],
    ) -> bool:
        """Joins the process's state, and says whether this call was the one that set it up."""
        self.__dict__ = self._shared_state
        cpu = cpu or parse_flag_from_env("ACCELERATE_USE_CPU")
        precision = mixed_precision and mixed_precision.lower()
        if not PartialState._shared_state:
            self._partial_state_class(cpu, **options)
        self.__dict__.update(PartialState._shared_state)
        self._check_initialized(precision, cpu)
        if self.initialized:
            return False

        precision = precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if precision == "fp8":
            self._check_fp8()
        if not from_accelerator:
            raise ValueError("the accelerator state is not set up yet; construct an Accelerator first")
        config = trn_config or self._config_class()
        runtime.current(self._habits).make_groups(config.tensor_parallel_size, config.pipeline_parallel_size)

        # Nothing below can fail, so the state is never left half set up.
        self.trn_config = config
        self._mixed_precision = precision
        self._set_plugins(dynamo_plugin)
        # What one release of accelerate or another reads.
        self.use_ipex = False
        self.ipex_plugin = self.deepspeed_plugins = self.device_mesh = None
        self.torch_tp_plugin = self.parallelism_config = None
        return True

    def _check_fp8(self) -> None:
        raise NotImplementedError("mixed_precision='fp8' does not run on Neuron cores; use 'bf16'")

    def _set_plugins(self, dynamo_plugin: Any) -> None:
        self.dynamo_plugin = dynamo_plugin
        if self.backend is None:
            os.environ[environment.USE_IPEX] = "false"

    @property
    def deepspeed_plugin(self) -> None:
        """Always None, since DeepSpeed does not run on Neuron cores."""
        return None

    @deepspeed_plugin.setter
    def deepspeed_plugin(self, value: Any) -> None:
        if value is not None:
            raise ValueError("DeepSpeed does not run on Neuron cores; use zero_1=True instead")

    def wait_for_everyone(self) -> None:
        """Returns once every process has called it."""
        runtime.current(self._habits).barrier()


class EarlyAcceleratorState(BaseAcceleratorState):
    """Before 0.4, the state also decides who casts, and has a type of its own for a model that is cut."""

    def _set_up_with_autocast(self, autocast_backend: str | AutocastBackend | None, *arguments: Any) -> None:
        """`arguments` are those of `_set_up`."""
        autocast = None if autocast_backend is None else AutocastBackend(autocast_backend)
        if autocast is AutocastBackend.AMP and not PartialState._shared_state:
            os.environ[environment.USE_AMP] = "true"
        if not self._set_up(*arguments):
            self._check_initialized(autocast_backend=autocast)
            return
        self._autocast_backend = autocast or AutocastBackend.XLA
        if self._mixed_precision == "bf16" and self.backend == "xla":
            environment.set_stochastic_rounding()
        if self.trn_config.tensor_parallel_size * self.trn_config.pipeline_parallel_size > 1:
            kind = as_upstream(NeuronDistributedType.MODEL_PARALLELISM)
            self.distributed_type = kind
            PartialState._shared_state.update(distributed_type=kind)

    def _check_initialized(
        self,
        mixed_precision: str | None = None,
        cpu: bool | None = None,
        autocast_backend: AutocastBackend | None = None,
    ) -> None:
        super()._check_initialized(mixed_precision, cpu)
        if self.initialized and autocast_backend and autocast_backend != self.autocast_backend:
            raise ValueError(
                f"the process was set up with autocast_backend={self.autocast_backend.value!r}, so "
                f"{autocast_backend.value!r} must be given to the first Accelerator instead"
            )

    @property
    def autocast_backend(self) -> AutocastBackend:
        # A plain Accelerator, such as transformers' Trainer makes, does not set it.
        """The `AutocastBackend` that lowers precision."""
        return as_upstream(AutocastBackend(self.__dict__.get("_autocast_backend", "xla")))
