"""The small files from which Megatron-Bridge builds a model and learns where its run stands."""

from neuronpar.layouts.megatron.bridge.files import frames

__all__ = ["frames"]
