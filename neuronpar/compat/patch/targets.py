"""What `patch()` replaces, and with what."""

from typing import NamedTuple

from neuronpar.compat import enums


class Target(NamedTuple):
    module: str  # upstream's
    ours: str  # the module under neuronpar.compat that has the same names
    names: tuple[str, ...]  # classes, functions, or `Class.method` for a method of a class that stays
    whole: bool = False  # the module offers nothing else, so ours can stand for it if it fails to import
    # The names are class methods, and ours are functions that take the original first, and then the class.
    wraps: bool = False


# Its targets hand each other their instances, so they are swapped together or not at all.
Generation = tuple[Target, ...]
# The generations of one part of upstream, oldest first. The first that fits what is installed is swapped in.
Subject = tuple[Generation, ...]

_TRAINING = "optimum.neuron.models.training"
_CONFIG = f"{_TRAINING}.config"
_STATE = "optimum.neuron.accelerate.state"
_STATES = ("NeuronPartialState", "NeuronAcceleratorState")
_MIXIN_ARGUMENTS = (
    "NeuronTrainingArgumentsMixin",
    "NeuronTrainingArguments",
    "Seq2SeqNeuronTrainingArguments",
)
_DIRECTIONS = (
    "_adapt_state_dict",
    "_lora_adapt_state_dict",
    "_to_original_weights",
    "_lora_to_original_weights",
)
_HEAD_HELPERS = (
    "compute_query_indices_for_rank",
    "create_kv_proj_local_weight_from_regular_weight",
    "create_query_or_output_projection_local_weight_from_regular_weight",
    "create_gqa_query_or_output_projection_weight_from_full_weight",
)
_SLICING = (
    "create_local_weight_with_padding",
    "create_local_fused_weight",
    "to_original_weights",
    *(f"FusedLinearsSpec.{name}" for name in _DIRECTIONS),
    *(f"GQAQKVColumnParallelLinearSpec.{name}" for name in _DIRECTIONS + _HEAD_HELPERS),
)
_LOADING = ("NeuronModelMixin.from_pretrained", "NeuronModelMixin._load_pretrained_model")
_CHOOSING = ("_BaseNeuronModelClass.from_pretrained",)
_CONSOLIDATE = (
    "consolidate_model_parallel_checkpoints",
    "consolidate_model_parallel_checkpoints_to_unified_checkpoint",
)
_FX_RECORDS = ("HashableSlice", "ParameterSlice", "ParameterMeta", "ParallelExecutionCtx", "Config")


def _only(*targets: Target) -> Subject:
    """A subject with one generation."""
    return (targets,)


def _early(config: str, arguments: str, state: str) -> Generation:
    return (
        Target(_CONFIG, config, ("TrainingNeuronConfig",), whole=True),
        Target("optimum.neuron.training_args", arguments, _MIXIN_ARGUMENTS, whole=True),
        Target(_STATE, state, _STATES, whole=True),
        Target(enums.UPSTREAM_MODULE, "enums", ("NeuronDistributedType", "AutocastBackend")),
    )


def _v0_4(arguments: str) -> Generation:
    return (
        Target(_CONFIG, "optimum_neuron.v0_4", ("TrainingNeuronConfig",), whole=True),
        Target("optimum.neuron.trainers.training_args", arguments, ("NeuronTrainingArguments",), whole=True),
        Target(_STATE, "optimum_neuron.v0_4", _STATES, whole=True),
    )


# Each release has a field that the one before it lacks, or has in another place. That is what picks the
# generation, also for the classes that differ only in behaviour.
CLASSES: Subject = (
    _early("config", "arguments", "state"),
    _early("optimum_neuron.v0_3", "optimum_neuron.v0_3", "optimum_neuron.v0_3"),
    _v0_4("optimum_neuron.v0_4.release_0"),
    _v0_4("optimum_neuron.v0_4.release_1"),
    _v0_4("optimum_neuron.v0_4"),
)
# These are the same from 0.2.2 to 0.4.5.
SLICING = _only(Target(f"{_TRAINING}.transformations_utils", "optimum_neuron.slicing.upstream", _SLICING))
# So are these signatures, but 0.2.2 has no classes that choose by the config.
LOADER = _only(
    Target(f"{_TRAINING}.modeling_utils", "optimum_neuron.loader.mixin", _LOADING, wraps=True),
    Target(f"{_TRAINING}.modeling_auto", "optimum_neuron.loader.auto", _CHOOSING, wraps=True),
)
SUBJECTS: tuple[Subject, ...] = (
    CLASSES,
    SLICING,
    LOADER,
    _only(Target(f"{_TRAINING}.checkpointing", "optimum_neuron.consolidate", _CONSOLIDATE)),
    _only(Target("optimum.fx.parallelization.core", "fx", _FX_RECORDS, whole=True)),
    _only(Target("optimum.fx.parallelization.passes", "fx_loader", ("InitializeOrLoadWeightsPass",))),
    _only(
        Target("general.synchronizer", "synchronizer", ("ParamType", "BaseSynchronizer"), whole=True),
        Target("general.h2m_synchronizer", "synchronizer", ("HF2MGSynchronizer",), whole=True),
        Target("general.m2h_synchronizer", "synchronizer", ("MG2HFSynchronizer",), whole=True),
    ),
)
