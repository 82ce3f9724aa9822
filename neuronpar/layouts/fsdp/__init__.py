"""A torch file of DTensors for each rank, as verl saves FSDP."""

from neuronpar.layouts.fsdp.layout import RankFiles

__all__ = ["RankFiles"]
