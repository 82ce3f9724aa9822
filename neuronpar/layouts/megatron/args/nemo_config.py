"""The model_config.yaml of a .nemo archive, and NeMo 2's context/model.yaml, in the terms of `args`."""

from __future__ import annotations

from typing import Any

from neuronpar.layouts.megatron.args import known, run_config
from neuronpar.layouts.megatron.args.saved import Args

# The file also has the data's, the optimizer's and the trainer's settings. These keys have Megatron-Core's names.
_SHARED = {*known.FORWARD, *known.OTHER_WEIGHTS, *known.RENAMED, "make_vocab_size_divisible_by"}
_RESPELLED = {
    "activation": "activation_func", "rotary_percentage": "rotary_percent", "override_vocab_size": "vocab_size",
    "encoder_seq_length": "seq_length", "scale_positional_embedding": "use_rope_scaling",
    "scale_factor": "rope_scaling_factor",
}  # fmt: skip
# No argument has other values.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
_NORMS = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm", "layernorm1p": "LayerNorm"}


def args_of_context(document: dict[Any, Any]) -> Args:
    """The model's config class has the fields of a Megatron-Bridge provider, and Llama 3.1's has four more."""
    config = document.get("config")
    args = dict(config) if isinstance(config, dict) else {}
    if "scale_factor" in args:
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
    usual = [name for name, value in _LLAMA3.items() if args.get(name) == value]
    for name in (*usual, "data_step_fn", "forward_step_fn"):
        args.pop(name, None)
    return run_config.args_of({"model": args})


def args_of(document: dict[Any, Any]) -> Args:
    model = {"rotary_base": 10000, "scale_positional_embedding": False, "scale_factor": 8, **document}
    args = {name: value for name, value in model.items() if name in _SHARED}
    args |= {new: model[old] for old, new in _RESPELLED.items() if old in model}
    args |= {name: model[name] for name, usual in _LLAMA3.items() if model.get(name, usual) != usual}
    if isinstance(activation := args.get("activation_func"), str):
        args["activation_func"] = activation.removeprefix("fast-").replace("geglu", "gelu").replace("-", "_")
    if isinstance(norm := args.get("normalization"), str):
        args["normalization"] = _NORMS.get(norm.lower(), norm)
        if norm.lower() == "layernorm1p":
            args["layernorm_zero_centered_gamma"] = True
    if isinstance(custom := model.get("mcore_customization_config"), dict):
        args |= custom
    return run_config.args_of({"model": args})
