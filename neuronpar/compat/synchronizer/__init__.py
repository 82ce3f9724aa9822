"""Pai-Megatron-Patch's synchronizers, which fill or export a live Megatron-Core model."""

from neuronpar.compat.synchronizer.base import BaseSynchronizer, ParamType
from neuronpar.compat.synchronizer.exporting import MG2HFSynchronizer
from neuronpar.compat.synchronizer.importing import HF2MGSynchronizer

__all__ = ["BaseSynchronizer", "HF2MGSynchronizer", "MG2HFSynchronizer", "ParamType"]
