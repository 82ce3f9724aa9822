"""optimum-neuron's two enums."""

import sys
from enum import Enum
from typing import TypeVar

E = TypeVar("E", bound=Enum)

UPSTREAM_MODULE = "optimum.neuron.accelerate.utils.dataclasses"


class NeuronDistributedType(str, Enum):
    """The kind of run that accelerate's `DistributedType` lacks: a model cut over tensor or pipeline ranks."""

    MODEL_PARALLELISM = "MODEL_PARALLELISM"


class AutocastBackend(str, Enum):
    """Chooses what lowers the precision of a computation: the XLA compiler, or `torch.autocast`."""

    XLA = "xla"
    AMP = "amp"


def as_upstream(member: E) -> E:
    """optimum-neuron's own equal of `member` once that is imported, since its code compares with `is`."""
    kind: type[E] = getattr(sys.modules.get(UPSTREAM_MODULE), type(member).__name__, type(member))
    return kind(member.value)
