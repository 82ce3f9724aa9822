"""Where each release of optimum-neuron keeps its config, arguments and states, and which of ours fit them."""

from neuronpar.compat import enums
from neuronpar.compat.target import Subject, Target

_ARGUMENTS = ("NeuronTrainingArgumentsMixin", "NeuronTrainingArguments", "Seq2SeqNeuronTrainingArguments")

CLASSES: Subject = (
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
)
