"""The layout of optimum-neuron and neuronx-distributed (NxD)."""

from neuronpar.layouts.neuron.layout import Neuron

__all__ = ["Neuron"]
