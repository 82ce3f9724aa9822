"""The layout of vLLM's workers, and its sharded_state files."""

from neuronpar.layouts.vllm.layout import VLLM

__all__ = ["VLLM"]
