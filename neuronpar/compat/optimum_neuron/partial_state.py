"""The process's state as 0.2.2 has it, on which the later generations build."""

import os
from typing import Any

import torch
from accelerate.state import PartialState
from accelerate.utils import DistributedType, parse_flag_from_env

from neuronpar.compat.optimum_neuron import environment, runtime
from neuronpar.compat.optimum_neuron.generations import V0_2

NO_SAGEMAKER = "SageMaker's data parallel library cannot drive Neuron cores; use torchrun"


class NeuronPartialState(PartialState):  # type: ignore[misc]
    """This process's rank and device. The first construction decides them."""

    _habits = V0_2

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self.__dict__ = self._shared_state
        if not self.initialized:
            self._rule_out_sagemaker(kwargs.get("_use_sagemaker_dp"))
            self.__dict__.update(_describe_process(runtime.current(self._habits), cpu, kwargs))
            self.set_device()
        self.fork_launched = parse_flag_from_env("FORK_LAUNCHED")

    def _rule_out_sagemaker(self, asked: bool | None) -> None:
        if asked is None:
            kind = os.environ.get(environment.SAGEMAKER_TYPE)
            asked = os.environ.get(environment.USE_SAGEMAKER) == "true" and kind != "NO"
        if asked:
            raise ValueError(NO_SAGEMAKER)

    def wait_for_everyone(self) -> None:
        """Returns once every process has called it."""
        runtime.current(self._habits).barrier()


def _describe_process(backend: runtime.TorchRuntime, cpu: bool, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the state whole, so that a failure leaves none of it behind."""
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
        distributed_type, device = DistributedType.XLA, backend.device()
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
