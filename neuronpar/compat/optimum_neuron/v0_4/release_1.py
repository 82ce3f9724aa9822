"""The arguments of optimum-neuron 0.4.1."""

from dataclasses import dataclass

from neuronpar.compat.optimum_neuron.v0_4.arguments import BaseArguments
from neuronpar.compat.optimum_neuron.v0_4.fields import MasterWeightFields


@dataclass
class NeuronTrainingArguments(BaseArguments, MasterWeightFields):
    """The options of `NeuronTrainer`, before it had those for metrics."""
