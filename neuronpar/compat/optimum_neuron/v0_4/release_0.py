"""The arguments of optimum-neuron 0.4.0."""

from dataclasses import dataclass

from neuronpar.compat.optimum_neuron.v0_4.arguments import BaseArguments


@dataclass
class NeuronTrainingArguments(BaseArguments):
    """The options of `NeuronTrainer`, before it had those for master weights and metrics."""
