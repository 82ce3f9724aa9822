"""optimum-neuron 0.2.2's two process-wide states. Users' pickles name this module."""

from typing import Any

from accelerate.state import ThreadLocalSharedDict
from accelerate.utils import TorchDynamoPlugin, is_fp8_available

from neuronpar.compat.config import TrainingNeuronConfig
from neuronpar.compat.enums import AutocastBackend
from neuronpar.compat.optimum_neuron.generations import V0_2
from neuronpar.compat.optimum_neuron.partial_state import NeuronPartialState as NeuronPartialState
from neuronpar.compat.optimum_neuron.state_base import EarlyAcceleratorState

SharedDict = ThreadLocalSharedDict


class NeuronAcceleratorState(EarlyAcceleratorState):
    """The partial state plus precision and `trn_config`. An `Accelerator` sets it up; anyone may read it."""

    _habits = V0_2
    _config_class = TrainingNeuronConfig
    _partial_state_class = NeuronPartialState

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
        self._set_up_with_autocast(
            autocast_backend, mixed_precision, cpu, dynamo_plugin, trn_config, _from_accelerator, kwargs
        )

    def _check_fp8(self) -> None:
        if not is_fp8_available():
            raise ValueError("mixed_precision='fp8' needs an FP8 library and none is installed; use 'bf16'")

    def _set_plugins(self, dynamo_plugin: Any) -> None:
        self.dynamo_plugin = dynamo_plugin or TorchDynamoPlugin()
