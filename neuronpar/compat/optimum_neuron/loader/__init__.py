"""The loading of optimum-neuron's `from_pretrained`."""
