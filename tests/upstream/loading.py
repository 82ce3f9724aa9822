"""What the loader's tests share."""

import json
from importlib import import_module

import torch
import transformers
from safetensors.torch import load_file, save_file
from standins import world

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}


def training(module):
    return import_module(f"optimum.neuron.models.training.{module}")


def model_class(name):
    family = name.removesuffix("Model").removesuffix("ForCausalLM").lower()
    return getattr(training(f"{family}.modeling_{family}"), name)


def make(folder, **changes):
    """Saves a Llama in which no two elements are equal, and returns its tensors."""
    config = transformers.LlamaConfig(**SIZES | changes, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in transformers.LlamaForCausalLM(config).named_parameters()}
    tensors, start = {}, 2
    for name, shape in shapes.items():
        tensors[name] = torch.arange(start, start + shape.numel(), dtype=torch.float32).view(shape)
        start += shape.numel()
    config.save_pretrained(folder)
    save(folder, tensors)
    return tensors


def save(folder, tensors, name="model.safetensors"):
    save_file(tensors, folder / name, {"format": "pt"})


def divide(folder, starts):
    """Replaces the one file by several in name order. A new one begins where `starts(name)` holds."""
    tensors, files = load_file(folder / "model.safetensors"), []
    for name in sorted(tensors):
        if starts(name) or not files:
            files.append({})
        files[-1][name] = tensors[name]
    placed = {}
    for number, part in enumerate(files):
        save(folder, part, f"model-{number:05}.safetensors")
        placed |= dict.fromkeys(part, f"model-{number:05}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": placed}))
    (folder / "model.safetensors").unlink()


def load(path, cls="LlamaForCausalLM", trn=None, **options):
    """The model of the rank that `world` is, and its loading info."""
    cls = model_class(cls) if isinstance(cls, str) else cls
    settings = training("config").TrainingNeuronConfig(
        tensor_parallel_size=world.tp, pipeline_parallel_size=world.pp, **trn or {}
    )
    options = {"torch_dtype": torch.float32, **options}
    return cls.from_pretrained(path, settings, output_loading_info=True, **options)


def own_tensors(model):
    return {name: t for name, t in model.state_dict().items() if name in model.parameters_for_current_stage}


def differing(ours, theirs):
    """The names whose type, shape or bits differ."""
    assert ours.keys() == theirs.keys()
    return [name for name in ours if _bits(ours[name]) != _bits(theirs[name])]


def _bits(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().view(torch.uint8).numpy().tobytes()


def whole(model):
    """The tensors of a model of one rank, under Hugging Face's names."""
    tensors = {}
    for name, tensor in own_tensors(model).items():
        if "gate_up_proj" in name:
            tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = tensor.chunk(2)
        else:
            tensors[name] = tensor
    return tensors
