"""The slice logic of optimum-neuron's `transformations_utils`."""
