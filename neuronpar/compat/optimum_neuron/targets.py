"""Where each release of optimum-neuron keeps its config, arguments and states, and which of ours fit them."""

from neuronpar.compat import enums
from neuronpar.compat.target import Generation, Subject, Target

_CONFIG = "optimum.neuron.models.training.config"
_STATE = "optimum.neuron.accelerate.state"
_STATES = ("NeuronPartialState", "NeuronAcceleratorState")
_MIXIN_ARGUMENTS = (
    "NeuronTrainingArgumentsMixin",
    "NeuronTrainingArguments",
    "Seq2SeqNeuronTrainingArguments",
)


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
