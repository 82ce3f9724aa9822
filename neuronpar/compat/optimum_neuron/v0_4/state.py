"""optimum-neuron 0.4's two process-wide states."""

from typing import Any

from neuronpar.compat.optimum_neuron import v0_3
from neuronpar.compat.optimum_neuron.generations import V0_4
from neuronpar.compat.optimum_neuron.state_base import BaseAcceleratorState
from neuronpar.compat.optimum_neuron.v0_4.config import TrainingNeuronConfig


class NeuronPartialState(v0_3.NeuronPartialState):
    """This process's rank and device. The first construction decides them."""

    _habits = V0_4


class NeuronAcceleratorState(BaseAcceleratorState):
    """The partial state plus precision and `trn_config`. An `Accelerator` sets it up; anyone may read it."""

    _habits = V0_4
    _config_class = TrainingNeuronConfig
    _partial_state_class = NeuronPartialState

    def __init__(
        self,
        mixed_precision: str | None = None,
        cpu: bool = False,
        dynamo_plugin: Any = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        trn_config: TrainingNeuronConfig | None = None,
        _from_accelerator: bool = False,
        **kwargs: Any,
    ) -> None:
        self._set_up(mixed_precision, cpu, dynamo_plugin, trn_config, _from_accelerator, kwargs)
