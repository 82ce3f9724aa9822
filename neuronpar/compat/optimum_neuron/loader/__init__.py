"""The loading of optimum-neuron's `from_pretrained`."""

from neuronpar.compat.target import Subject

LOADER: Subject = ()
