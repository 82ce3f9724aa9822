"""What `patch()` replaces, and with what."""

from neuronpar.compat.optimum_neuron.loader import LOADER
from neuronpar.compat.optimum_neuron.slicing import SLICING
from neuronpar.compat.optimum_neuron.targets import CLASSES
from neuronpar.compat.target import Subject, Target

_CONSOLIDATE = (
    "consolidate_model_parallel_checkpoints",
    "consolidate_model_parallel_checkpoints_to_unified_checkpoint",
)
_FX_RECORDS = ("HashableSlice", "ParameterSlice", "ParameterMeta", "ParallelExecutionCtx", "Config")


def _only(*targets: Target) -> Subject:
    """A subject with one generation."""
    return (targets,)


SUBJECTS: tuple[Subject, ...] = (
    CLASSES,
    SLICING,
    LOADER,
    _only(Target("optimum.neuron.models.training.checkpointing", "optimum_neuron.consolidate", _CONSOLIDATE)),
    _only(Target("optimum.fx.parallelization.core", "fx", _FX_RECORDS, whole=True)),
    _only(Target("optimum.fx.parallelization.passes", "fx_loader", ("InitializeOrLoadWeightsPass",))),
    _only(
        Target("general.synchronizer", "synchronizer", ("ParamType", "BaseSynchronizer"), whole=True),
        Target("general.h2m_synchronizer", "synchronizer", ("HF2MGSynchronizer",), whole=True),
        Target("general.m2h_synchronizer", "synchronizer", ("MG2HFSynchronizer",), whole=True),
    ),
)
