"""torch.distributed.checkpoint folders, as FSDP trainers and torchtitan save them."""

from neuronpar.layouts.dcp.layout import DCP

__all__ = ["DCP"]
