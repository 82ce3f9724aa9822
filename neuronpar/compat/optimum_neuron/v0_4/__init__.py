"""The config, arguments and states of optimum-neuron 0.4.2 to 0.4.5. They need no Neuron stack.

Users' pickles name the modules of this package, so a class stays in the one that defines it.
"""

from neuronpar.compat.optimum_neuron.v0_4.arguments import NeuronTrainingArguments
from neuronpar.compat.optimum_neuron.v0_4.config import TrainingNeuronConfig
from neuronpar.compat.optimum_neuron.v0_4.state import NeuronAcceleratorState, NeuronPartialState

__all__ = ["NeuronAcceleratorState", "NeuronPartialState", "NeuronTrainingArguments", "TrainingNeuronConfig"]
