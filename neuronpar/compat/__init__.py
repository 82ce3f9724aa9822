"""Drop-in classes for optimum-neuron, optimum.fx and Pai-Megatron-Patch."""
