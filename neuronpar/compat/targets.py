"""What `patch()` replaces, and with what."""

from typing import NamedTuple

from neuronpar.compat import enums


class Target(NamedTuple):
    module: str  # upstream's
    ours: str  # the module under neuronpar.compat that has the same names
    names: tuple[str, ...]
    whole: bool = False  # the module offers nothing else, so ours can stand for it if it fails to import


_ARGUMENTS = ("NeuronTrainingArgumentsMixin", "NeuronTrainingArguments", "Seq2SeqNeuronTrainingArguments")
_CONSOLIDATE = (
    "consolidate_model_parallel_checkpoints",
    "consolidate_model_parallel_checkpoints_to_unified_checkpoint",
)
_FX_RECORDS = ("HashableSlice", "ParameterSlice", "ParameterMeta", "ParallelExecutionCtx", "Config")

# The members of a set hand each other their instances, so they are swapped together or not at all.
SETS = (
    (
        Target("optimum.neuron.models.training.config", "config", ("TrainingNeuronConfig",), whole=True),
        Target("optimum.neuron.training_args", "arguments", _ARGUMENTS, whole=True),
        Target("optimum.neuron.trainers.training_args", "arguments", ("NeuronTrainingArguments",)),
        Target(
            "optimum.neuron.accelerate.state",
            "state",
            ("NeuronPartialState", "NeuronAcceleratorState"),
            whole=True,
        ),
        Target(enums.UPSTREAM_MODULE, "enums", ("NeuronDistributedType", "AutocastBackend")),
    ),
    (Target("optimum.neuron.models.training.checkpointing", "consolidate", _CONSOLIDATE),),
    (Target("optimum.fx.parallelization.core", "fx", _FX_RECORDS, whole=True),),
    (Target("optimum.fx.parallelization.passes", "fx_loader", ("InitializeOrLoadWeightsPass",)),),
    (
        Target("general.synchronizer", "synchronizer", ("ParamType", "BaseSynchronizer"), whole=True),
        Target("general.h2m_synchronizer", "synchronizer", ("HF2MGSynchronizer",), whole=True),
        Target("general.m2h_synchronizer", "synchronizer", ("MG2HFSynchronizer",), whole=True),
    ),
)
