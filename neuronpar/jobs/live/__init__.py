"""The jobs whose source or target is a running trainer's tensors."""

from neuronpar.jobs.live.check import verify_shards
from neuronpar.jobs.live.load import load_into, load_shard
from neuronpar.jobs.live.save import save_shard
from neuronpar.jobs.live.sync import Sync

__all__ = ["Sync", "load_into", "load_shard", "save_shard", "verify_shards"]
