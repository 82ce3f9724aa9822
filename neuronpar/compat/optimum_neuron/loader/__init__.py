"""The loading of optimum-neuron's `from_pretrained`."""

from neuronpar.compat.target import Subject, Target

# The signatures are the same from 0.2.2 to 0.4.5, but 0.2.2 has no classes that choose by the config.
LOADER: Subject = (
    (
        Target(
            "optimum.neuron.models.training.modeling_utils",
            "optimum_neuron.loader.mixin",
            ("NeuronModelMixin.from_pretrained", "NeuronModelMixin._load_pretrained_model"),
            wraps=True,
        ),
        Target(
            "optimum.neuron.models.training.modeling_auto",
            "optimum_neuron.loader.auto",
            ("_BaseNeuronModelClass.from_pretrained",),
            wraps=True,
        ),
    ),
)
