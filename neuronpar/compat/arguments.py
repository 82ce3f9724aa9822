"""optimum-neuron 0.2.2's training arguments, with some later options. Users' pickles name this module."""

import os
from dataclasses import dataclass

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from neuronpar.compat.config import TrainingNeuronConfig
from neuronpar.compat.optimum_neuron import environment
from neuronpar.compat.optimum_neuron.generations import V0_2
from neuronpar.compat.optimum_neuron.mixin_base import BaseMixin
from neuronpar.compat.optimum_neuron.options import HELP, option
from neuronpar.compat.state import NeuronAcceleratorState, NeuronPartialState


@dataclass
class NeuronTrainingArgumentsMixin(BaseMixin):
    """Adds the Neuron options to a dataclass of training arguments.

    List it before `TrainingArguments`, or before a subclass of that, among the dataclass's bases. Each
    option's meaning is in the `--help` of an `HfArgumentParser`.
    """

    _habits = V0_2
    _config_class = TrainingNeuronConfig
    _partial_state_class = NeuronPartialState
    _accelerator_state_class = NeuronAcceleratorState

    # transformers 5 dropped it, and scripts still pass it.
    overwrite_output_dir: bool = option(False, HELP["overwrite_output_dir"])

    use_autocast: bool = option(False, "The same as --half_precision_backend amp.", later=True)
    stochastic_rounding_enabled: bool = option(True, HELP["stochastic_rounding_enabled"], later=True)
    optimizer_use_master_weights: bool = option(True, HELP["optimizer_use_master_weights"], later=True)
    optimizer_use_fp32_grad_acc: bool = option(True, HELP["optimizer_use_fp32_grad_acc"], later=True)
    optimizer_save_master_weights_in_ckpt: bool = option(
        False, HELP["optimizer_save_master_weights_in_ckpt"], later=True
    )
    enable_throughput_metrics: bool = option(True, HELP["enable_throughput_metrics"], later=True)
    enable_mfu_metrics: bool = option(True, HELP["enable_mfu_metrics"], later=True)
    enable_efficiency_metrics: bool = option(True, HELP["enable_efficiency_metrics"], later=True)
    metrics_window_size: int = option(50, HELP["metrics_window_size"], later=True)
    dataloader_prefetch_size: int | None = option(None, HELP["dataloader_prefetch_size"], later=True)

    def _set_environment(self) -> None:
        if self.use_autocast:
            self.half_precision_backend = "amp"
        self.use_autocast = self.half_precision_backend == "amp"
        if self.stochastic_rounding_enabled:
            os.environ.pop(environment.NO_STOCHASTIC_ROUNDING, None)
        else:
            os.environ[environment.NO_STOCHASTIC_ROUNDING] = "true"
        super()._set_environment()


@dataclass
class NeuronTrainingArguments(NeuronTrainingArgumentsMixin, TrainingArguments):  # type: ignore[misc]
    """transformers' `TrainingArguments` with the Neuron options."""


@dataclass
class Seq2SeqNeuronTrainingArguments(NeuronTrainingArgumentsMixin, Seq2SeqTrainingArguments):  # type: ignore[misc]
    """transformers' `Seq2SeqTrainingArguments` with the Neuron options."""
