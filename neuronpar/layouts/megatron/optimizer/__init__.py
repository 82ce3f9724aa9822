"""The state of Megatron's optimizers, in each form that they save."""
