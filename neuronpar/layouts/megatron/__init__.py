"""The layout of Megatron-Core."""

from neuronpar.layouts.megatron.layout import Megatron

__all__ = ["Megatron"]
