"""The small files from which Megatron-Bridge builds a model and learns where its run stands."""

from neuronpar.layouts.megatron.bridge.files import frames, own_terms

__all__ = ["frames", "own_terms"]
