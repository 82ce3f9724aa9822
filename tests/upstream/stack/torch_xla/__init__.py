from standins import declare

from . import runtime  # noqa: F401
from .core import xla_model  # noqa: F401
from .utils import serialization  # noqa: F401

__version__ = "2.8.0"
declare(
    __name__,
    {
        "amp": "",
        "debug.metrics": "",
        "distributed.parallel_loader": "MpDeviceLoader ParallelLoader PerDeviceLoader",
        "distributed.xla_backend": "ProcessGroupXla",
        "distributed.xla_multiprocessing": "",
        "distributed.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
        "utils.checkpoint": "checkpoint",
    },
)
