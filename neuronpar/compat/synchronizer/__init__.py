"""Pai-Megatron-Patch's synchronizers, which fill or export a live Megatron-Core model."""

from neuronpar.compat.synchronizer.base import BaseSynchronizer, ParamType

__all__ = ["BaseSynchronizer", "ParamType"]
