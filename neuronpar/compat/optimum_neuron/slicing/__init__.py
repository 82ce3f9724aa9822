"""The slice logic of optimum-neuron's `transformations_utils`."""

from neuronpar.compat.target import Subject

SLICING: Subject = ()
