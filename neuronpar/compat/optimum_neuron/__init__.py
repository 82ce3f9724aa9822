"""The replacements for optimum-neuron."""
