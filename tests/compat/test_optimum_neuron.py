"""Against the real optimum-neuron 0.2.2. docs/migration.md has the commands for its environment."""

import dataclasses
import inspect

import pytest

import neuronpar

upstream = pytest.importorskip("optimum.neuron")
pytestmark = pytest.mark.torch


def test_its_own_accelerator_runs_on_the_swapped_classes(pretend_world, tmp_path):
    from optimum.neuron.accelerate import accelerator as theirs
    from optimum.neuron.configuration_utils import _NEURON_CONFIG_FOR_KEY as registry

    original, derived = upstream.NeuronTrainingArguments, upstream.NeuronSFTConfig
    pretend_world(8, rank=3)
    with neuronpar.patch() as report:
        assert [name for name in report.left if name.startswith("optimum.neuron")] == []
        assert upstream.NeuronTrainingArguments is neuronpar.NeuronTrainingArguments
        assert issubclass(derived, neuronpar.NeuronTrainingArguments)
        assert registry["TrainingNeuronConfig"] is neuronpar.TrainingNeuronConfig

        args = upstream.NeuronTrainingArguments(str(tmp_path), tensor_parallel_size=2)
        accelerator = upstream.NeuronAccelerator(
            trn_config=args.trn_config, mixed_precision="bf16", autocast_backend="amp"
        )
        assert type(accelerator.state) is neuronpar.NeuronAcceleratorState
        assert accelerator.distributed_type is theirs.NeuronDistributedType.MODEL_PARALLELISM
        assert (accelerator.process_index, accelerator.autocast_handler.enabled) == (3, True)
    assert upstream.NeuronTrainingArguments is original
    assert issubclass(derived, original)


@pytest.mark.parametrize("name", ["NeuronTrainingArguments", "Seq2SeqNeuronTrainingArguments"])
def test_positional_fields_and_defaults_are_the_originals(name):
    def positional(cls):
        return [(field.name, field.default) for field in dataclasses.fields(cls) if not field.kw_only]

    ours, theirs = getattr(neuronpar, name), getattr(upstream, name)
    assert inspect.getmodule(theirs).__name__ == "optimum.neuron.training_args"
    assert positional(ours) == positional(theirs)
