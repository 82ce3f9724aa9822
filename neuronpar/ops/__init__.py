"""The C kernels as functions on NumPy arrays and CPU torch tensors."""

from neuronpar._core import get_num_threads, set_num_threads
from neuronpar.ops.arrays import copy, dequantize, fingerprint, shard, shard_of, unshard
from neuronpar.ops.dedup import dedup
from neuronpar.ops.fused import fuse_gate_up, fuse_qkv, pad_vocab, replicate_kv, split_gate_up, split_qkv

__all__ = [
    "copy",
    "dedup",
    "dequantize",
    "fingerprint",
    "fuse_gate_up",
    "fuse_qkv",
    "get_num_threads",
    "pad_vocab",
    "replicate_kv",
    "set_num_threads",
    "shard",
    "shard_of",
    "split_gate_up",
    "split_qkv",
    "unshard",
]
