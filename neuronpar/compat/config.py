"""optimum-neuron 0.2.2's `TrainingNeuronConfig`. Users' pickles name this module."""

from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, TypeVar

from neuronpar.compat.optimum_neuron.config_base import EarlyConfig
from neuronpar.compat.optimum_neuron.generations import V0_2

C = TypeVar("C", bound=type)


def _with_later_keyword(cls: C) -> C:
    """Accepts optimum-neuron 0.3's `transpose_nki_inputs`.

    As a field it would change the saved file, and as an InitVar the signature of `__post_init__`.
    """
    initialize = vars(cls)["__init__"]

    @wraps(initialize)
    def __init__(self: Any, *args: Any, transpose_nki_inputs: bool = True, **kwargs: Any) -> None:
        if not transpose_nki_inputs:
            self.transpose_nki_inputs = False
        initialize(self, *args, **kwargs)

    cls.__init__ = __init__  # type: ignore[misc]
    return cls


@_with_later_keyword
@dataclass
class TrainingNeuronConfig(EarlyConfig):
    """How a model is cut over the processes. Constructing one sets up their groups.

    The fields, in their order, are the contents of a checkpoint's `trn_config.json`.

    >>> import torch
    >>> with npar.testing.pretend_world(8, rank=5):
    ...     config = npar.TrainingNeuronConfig(tensor_parallel_size=2, pipeline_parallel_size=2)
    ...     config.data_parallel_size, config.rank.tp, config.rank.pp
    (2, 1, 1)
    """

    _habits = V0_2
    transpose_nki_inputs: ClassVar[bool] = True
