"""DeepSpeed's checkpoints: ZeRO's partitions, and the universal form."""

from neuronpar.layouts.deepspeed.layout import DeepSpeed

__all__ = ["DeepSpeed"]
