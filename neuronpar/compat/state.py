"""optimum-neuron's versions of accelerate's two process-wide states. They share their bases' storage."""

import os
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState, ThreadLocalSharedDict
from accelerate.utils import DistributedType, TorchDynamoPlugin, is_fp8_available, parse_flag_from_env

from neuronpar.compat.config import TrainingNeuronConfig
from neuronpar.compat.enums import AutocastBackend, NeuronDistributedType, as_upstream
from neuronpar.compat.optimum_neuron import environment, runtime

SharedDict = ThreadLocalSharedDict


class NeuronPartialState(PartialState):  # type: ignore[misc]
    """This process's rank and device. The first construction decides them."""

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self.__dict__ = self._shared_state
        if not self.initialized:
            self.__dict__.update(_describe_process(cpu, kwargs))
            self.set_device()
        self.fork_launched = parse_flag_from_env("FORK_LAUNCHED", 0)

    def wait_for_everyone(self) -> None:
        runtime.current().barrier()


def _describe_process(cpu: bool, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the state whole, so that a failure leaves none of it behind."""
    sagemaker = options.get("_use_sagemaker_dp")
    if sagemaker is None:
        kind = os.environ.get("ACCELERATE_SAGEMAKER_DISTRIBUTED_TYPE")
        sagemaker = os.environ.get("ACCELERATE_USE_SAGEMAKER") == "true" and kind != "NO"
    if sagemaker:
        raise ValueError("SageMaker's data parallel library cannot drive Neuron cores; use torchrun")

    backend = runtime.current()
    backend.prepare()
    backend.start(options.get("timeout"))
    process = backend.process()
    asked = options.get("backend")
    if asked not in (None, "gloo") and process.backend != "xla" and asked not in (process.backend or ""):
        raise ValueError(
            f"the back end {asked!r} is not one that is started here; leave it unset, or call "
            f"torch.distributed.init_process_group({asked!r}) first"
        )

    named_device = os.environ.get("ACCELERATE_TORCH_DEVICE")
    device = torch.device(named_device) if named_device else None  # None lets accelerate choose
    if process.backend is None:
        distributed_type = DistributedType.NO
    elif process.backend == "xla":
        distributed_type, device = DistributedType.XLA, runtime.xla_device()
    elif "nccl" in process.backend and not cpu:
        distributed_type = DistributedType.MULTI_GPU
    else:
        distributed_type, device = DistributedType.MULTI_CPU, device or torch.device("cpu")
    return {
        "_cpu": cpu,
        "backend": process.backend,
        "device": device,
        "debug": parse_flag_from_env("ACCELERATE_DEBUG_MODE"),
        "distributed_type": distributed_type,
        "num_processes": process.world_size,
        "process_index": process.rank,
        "local_process_index": process.local_rank,
    }


class NeuronAcceleratorState(AcceleratorState):  # type: ignore[misc]
    """The partial state plus precision and `trn_config`. An `Accelerator` sets it up; anyone may read it."""

    def __init__(
        self,
        mixed_precision: str | None = None,
        cpu: bool = False,
        dynamo_plugin: Any = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        trn_config: TrainingNeuronConfig | None = None,
        autocast_backend: str | AutocastBackend | None = None,
        _from_accelerator: bool = False,
        **kwargs: Any,
    ) -> None:
        self.__dict__ = self._shared_state
        cpu = cpu or parse_flag_from_env("ACCELERATE_USE_CPU")
        precision = mixed_precision and mixed_precision.lower()
        autocast = None if autocast_backend is None else AutocastBackend(autocast_backend)

        if not PartialState._shared_state:
            if autocast is AutocastBackend.AMP:
                os.environ[environment.USE_AMP] = "true"
            NeuronPartialState(cpu, **kwargs)
        self.__dict__.update(PartialState._shared_state)
        self._check_initialized(precision, cpu, autocast)
        if self.initialized:
            return

        precision = precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if precision == "fp8" and not is_fp8_available():
            raise ValueError("mixed_precision='fp8' needs an FP8 library and none is installed; use 'bf16'")
        if not _from_accelerator:
            raise ValueError("the accelerator state is not set up yet; construct an Accelerator first")
        trn_config = trn_config or TrainingNeuronConfig()
        runtime.current().make_groups(trn_config.tensor_parallel_size, trn_config.pipeline_parallel_size)

        # Nothing below can fail, so the state is never left half set up.
        if precision == "bf16" and self.backend == "xla":
            environment.set_stochastic_rounding()
        if trn_config.tensor_parallel_size * trn_config.pipeline_parallel_size > 1:
            self.distributed_type = as_upstream(NeuronDistributedType.MODEL_PARALLELISM)
            PartialState._shared_state["distributed_type"] = self.distributed_type
        self.trn_config = trn_config
        self._mixed_precision = precision
        self._autocast_backend = autocast or AutocastBackend.XLA
        self.dynamo_plugin = dynamo_plugin or TorchDynamoPlugin()
        # What one release of accelerate or another reads.
        self.use_ipex = False
        self.ipex_plugin = self.deepspeed_plugins = self.device_mesh = None
        self.torch_tp_plugin = self.parallelism_config = None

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
        return as_upstream(AutocastBackend(self.__dict__.get("_autocast_backend", "xla")))

    @property
    def deepspeed_plugin(self) -> None:
        return None

    @deepspeed_plugin.setter
    def deepspeed_plugin(self, value: Any) -> None:
        if value is not None:
            raise ValueError("DeepSpeed does not run on Neuron cores; use zero_1=True instead")

    def wait_for_everyone(self) -> None:
        runtime.current().barrier()
