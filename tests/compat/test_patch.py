"""patch() on small packages that have upstream's names and shapes, written here."""

import sys
from importlib import import_module
from textwrap import dedent

import pytest

import neuronpar

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.torch

CONFIG = "optimum.neuron.models.training.config"
ARGUMENTS = "optimum.neuron.training_args"
STATE = "optimum.neuron.accelerate.state"
UPSTREAM = {
    CONFIG: """
        from dataclasses import dataclass
        from optimum.neuron.registry import BY_NAME

        @dataclass
        class TrainingNeuronConfig:
            tensor_parallel_size: int = 1
            parallelize_embeddings: bool = True
            def auto_kv_size_multiplier(self, num_key_value_heads): ...

        BY_NAME["TrainingNeuronConfig"] = TrainingNeuronConfig
    """,
    "optimum.neuron.registry": "BY_NAME = {}",
    "optimum.neuron.models.training.__init__": "from .config import TrainingNeuronConfig",
    ARGUMENTS: """
        class NeuronTrainingArgumentsMixin: ...
        class NeuronTrainingArguments(NeuronTrainingArgumentsMixin): ...
    """,
    STATE: """
        class NeuronPartialState:
            def __init__(self, cpu=False, **kwargs): ...
        class NeuronAcceleratorState:
            def __init__(self, mixed_precision, cpu, dynamo_plugin, deepspeed_plugin, fsdp_plugin,
                         megatron_lm_plugin): ...
    """,
    "optimum.neuron.trainers": """
        from .training_args import NeuronTrainingArguments
        class NeuronSFTConfig(NeuronTrainingArguments): ...
    """,
    "script": """
        from optimum.neuron.models.training import TrainingNeuronConfig as Theirs
        from neuronpar import TrainingNeuronConfig as Ours
    """,
    "general.synchronizer": """
        import enum
        class ParamType(enum.Enum):
            NULL = 0
            COLUMN = 1
    """,
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs UPSTREAM, with `old` changed to `new` in one module, and hides any real one."""

    def ours_to_hide():
        return [name for name in sys.modules if name.partition(".")[0] in ("optimum", "general", "script")]

    def write(module=None, old="", new=""):
        for name, text in (UPSTREAM | {"optimum.__init__": ""}).items():
            path = tmp_path / f"{name.replace('.', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            assert name != module or old in text
            path.write_text(dedent(text).replace(old, new, 1) if name == module else dedent(text))
        monkeypatch.syspath_prepend(tmp_path)

    for name in ours_to_hide():
        monkeypatch.delitem(sys.modules, name)
    yield write
    neuronpar.patch().undo()
    for name in ours_to_hide():
        del sys.modules[name]


@pytest.mark.parametrize("imported_first", [False, True])
def test_every_copy_is_swapped_and_restored(install, imported_first):
    install()
    users = ("script", "optimum.neuron.trainers")
    if imported_first:
        for name in users:
            import_module(name)
    hooks = list(sys.meta_path)
    report = neuronpar.patch()
    assert ("optimum" in sys.modules) == imported_first
    assert f"{CONFIG}.TrainingNeuronConfig" in report.swapped
    assert f"swapped {STATE}.NeuronPartialState" in str(report)
    listed = list(report.swapped)
    assert neuronpar.patch() is report
    assert (report.swapped, report.left) == (listed, {})

    script, trainers = map(import_module, users)

    def copies():
        modules = (CONFIG, "optimum.neuron.models.training")
        registered = sys.modules["optimum.neuron.registry"].BY_NAME["TrainingNeuronConfig"]
        return {registered, *(sys.modules[name].TrainingNeuronConfig for name in modules)}

    assert copies() == {script.Theirs} == {neuronpar.TrainingNeuronConfig}
    assert trainers.NeuronSFTConfig.__bases__ == (neuronpar.NeuronTrainingArguments,)

    report.undo()
    (original,) = copies()
    assert original.__module__ == CONFIG
    assert script.Ours is neuronpar.TrainingNeuronConfig
    assert script.Theirs is (original if imported_first else script.Ours)
    assert [cls.__module__ for cls in trainers.NeuronSFTConfig.__mro__[1:-1]] == [ARGUMENTS] * 2
    assert (sys.meta_path, report.swapped) == (hooks, [])
    assert import_module(STATE).NeuronPartialState.__module__ == STATE


@pytest.mark.parametrize(
    ("module", "old", "new", "reason"),
    [
        (CONFIG, "parallelize_embeddings", "context_parallel_size", "field context_parallel_size where"),
        (
            CONFIG,
            "parallelize_embeddings: bool = True",
            "_CUT = False; parallelize_embeddings: bool = _CUT",
            "parallelize_embeddings=False",
        ),
        (CONFIG, "bool = True", "bool = True; version = 2", "constant version = 2"),
        (CONFIG, "bool = True", "bool = False", "parallelize_embeddings=False"),
        (CONFIG, "def auto_kv_size_multiplier", "def newer_method", "has newer_method"),
        (CONFIG, "num_key_value_heads", "num_key_value_heads, heads", "parameter heads"),
        (STATE, "cpu=False", "cpu=False, *, mesh=None", "parameter mesh"),
        (STATE, "cpu=False", "cpu=True", "cpu=True"),
    ],
)
def test_another_contract_is_left_with_all_that_goes_with_it(install, module, old, new, reason, caplog):
    install(module, old, new)
    report = neuronpar.patch()
    assert any(reason in why for name, why in report.left.items() if name.startswith(module))
    assert "works together with" in report.left[f"{ARGUMENTS}.NeuronTrainingArguments"]
    assert reason in caplog.text
    assert report.swapped == ["general.synchronizer.ParamType"]
    assert import_module(CONFIG).TrainingNeuronConfig.__module__ == CONFIG


def test_one_class_picks_the_generation_of_those_that_differ_only_in_behaviour(install):
    install(STATE, "megatron_lm_plugin", "torch_tp_plugin")
    neuronpar.patch()
    swapped = import_module(STATE).NeuronPartialState, import_module(ARGUMENTS).NeuronTrainingArguments
    assert {cls.__module__ for cls in swapped} == {"neuronpar.compat.optimum_neuron.v0_3"}


def test_an_enum_with_other_numbers_is_left(install):
    install("general.synchronizer", "COLUMN = 1", "COLUMN = 7")
    assert "COLUMN = 7" in neuronpar.patch().left["general.synchronizer.ParamType"]


def test_a_source_that_cannot_be_parsed_is_left(install):
    install(STATE, "class ", "clas ")
    report = neuronpar.patch()
    assert "cannot be read" in report.left[STATE]
    assert report.swapped == ["general.synchronizer.ParamType"]


def test_a_module_that_cannot_be_imported_is_supplied(install):
    install(ARGUMENTS, "\n", "from transformers.utils import long_gone\n")
    with neuronpar.patch() as report:
        assert import_module(ARGUMENTS).NeuronTrainingArguments is neuronpar.NeuronTrainingArguments
        assert "long_gone" in report.supplied[ARGUMENTS]
    with pytest.raises(ImportError, match="long_gone"):
        import_module(ARGUMENTS)


def test_a_package_that_joins_the_path_later_is_swapped(install):
    report = neuronpar.patch()
    install()
    assert import_module("general.synchronizer").ParamType is neuronpar.ParamType
    assert "general.synchronizer.ParamType" in report.swapped
