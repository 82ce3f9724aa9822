"""The Hugging Face layout: one rank that holds every tensor whole."""

from neuronpar.layouts.huggingface.layout import HuggingFace

__all__ = ["HuggingFace"]
