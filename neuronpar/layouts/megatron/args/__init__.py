"""Megatron's `args`, which describe a model as a config does."""
