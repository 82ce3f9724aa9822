"""The config, states and arguments of optimum-neuron 0.3.0. Users' pickles name this module."""

import os
from dataclasses import dataclass
from typing import Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from neuronpar.compat.enums import AutocastBackend
from neuronpar.compat.optimum_neuron import environment, partial_state
from neuronpar.compat.optimum_neuron.config_base import EarlyConfig
from neuronpar.compat.optimum_neuron.generations import V0_3
from neuronpar.compat.optimum_neuron.mixin_base import BaseMixin
from neuronpar.compat.optimum_neuron.state_base import EarlyAcceleratorState


@dataclass
class TrainingNeuronConfig(EarlyConfig):
    """How a model is cut over the processes. Constructing one sets up their groups."""

    _habits = V0_3

    transpose_nki_inputs: bool = True


class NeuronPartialState(partial_state.NeuronPartialState):
    """This process's rank and device. The first construction decides them."""

    _habits = V0_3

    def _rule_out_sagemaker(self, asked: bool | None) -> None:
        if asked is not None:
            raise NotImplementedError(partial_state.NO_SAGEMAKER)
        os.environ[environment.USE_SAGEMAKER] = "false"
        os.environ[environment.SAGEMAKER_TYPE] = "NO"


class NeuronAcceleratorState(EarlyAcceleratorState):
    """The partial state plus precision and `trn_config`. An `Accelerator` sets it up; anyone may read it."""

    _habits = V0_3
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
        autocast_backend: str | AutocastBackend | None = None,
        _from_accelerator: bool = False,
        **kwargs: Any,
    ) -> None:
        self._set_up_with_autocast(
            autocast_backend, mixed_precision, cpu, dynamo_plugin, trn_config, _from_accelerator, kwargs
        )


@dataclass
class NeuronTrainingArgumentsMixin(BaseMixin):
    """Goes ahead of `TrainingArguments`, or of a subclass of it, among a dataclass's bases."""

    _habits = V0_3
    _config_class = TrainingNeuronConfig
    _partial_state_class = NeuronPartialState
    _accelerator_state_class = NeuronAcceleratorState


@dataclass
class NeuronTrainingArguments(NeuronTrainingArgumentsMixin, TrainingArguments):  # type: ignore[misc]
    """transformers' `TrainingArguments` with the Neuron options."""


@dataclass
class Seq2SeqNeuronTrainingArguments(NeuronTrainingArgumentsMixin, Seq2SeqTrainingArguments):  # type: ignore[misc]
    """transformers' `Seq2SeqTrainingArguments` with the Neuron options."""
