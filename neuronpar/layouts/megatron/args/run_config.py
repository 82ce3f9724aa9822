"""The run_config.yaml of Megatron-Bridge, and of Megatron-LM from 0.20 on, in the terms of `args`."""

from __future__ import annotations

from typing import Any

from neuronpar.layouts.megatron.args.config_keys import shown
from neuronpar.layouts.megatron.args.saved import Args, count, renamed

_FLAGS = {"silu": "swiglu", "swiglu": "swiglu", "squared_relu": "squared_relu", "quick_gelu": "quick_geglu"}
_GELU = ("gelu", "fast_gelu", "openai_gelu", "gelu_pytorch_tanh", "gelu_new")


def args_of(document: dict[Any, Any]) -> Args:
    """A provider has all settings in `model`, and a model config keeps most of them in `model.transformer`."""
    model = _section(document, "model")
    args = {
        **model,
        **_section(model, "transformer"),
        **_section(model, "extra_checkpoint_metadata", "hf_model_id"),
    }
    args.pop("transformer", None)
    tokenizer = _section(document, "tokenizer")
    # Bridge's older kind of provider does not name its model, but an import takes the tokenizer from there.
    by_bridge = str(document.get("_target_")).startswith("megatron.bridge.")
    if (
        by_bridge
        and not args.get("hf_model_id")
        and tokenizer.get("tokenizer_type") == "HuggingFaceTokenizer"
    ):
        args["hf_model_id"] = tokenizer.get("tokenizer_model")
    args = renamed({name: _plain(value) for name, value in args.items()})
    if "num_query_groups" in args:
        args["group_query_attention"] = args["num_query_groups"] is not None
    if isinstance(function := args.get("activation_func"), str):
        name = function.rpartition(".")[2]
        args |= {flag: flag == _FLAGS.get(name) for flag in _FLAGS.values()}
        args["activation_func"] = None if name in _FLAGS or name in _GELU else name
    for name in ("hybrid_stack_spec", "falconh1_stack_spec"):
        if spec := args.pop(name, None):
            args["spec"] = spec
    if args.get("position_embedding_type") == "mrope":  # on text, it is the usual RoPE
        args["position_embedding_type"] = "rope"
    _respell_families(args)
    return args


def _section(parent: dict[Any, Any], name: str, only: str | None = None) -> dict[Any, Any]:
    section = parent.get(name)
    entries = section.items() if isinstance(section, dict) else ()
    return {key: value for key, value in entries if only in (None, key)}


def _plain(value: object) -> object:
    """A function, a class or an instance is known by its dotted name.

    Nothing stays nested, since through aliases a small file can hold values that take for ever to compare.
    """
    if isinstance(value, dict) and value:
        return target if isinstance(target := value.get("_target_"), str) else shown(value)
    if isinstance(value, list) and any(isinstance(item, (list, dict)) for item in value):
        return shown(value)
    return value


def _respell_families(args: dict[str, Any]) -> None:
    """Bridge's providers for Llama 4, Gemma 2 and Gemma 3 give some settings forms of their own."""
    if count(args, "nope_layer_interval"):
        args["no_rope_freq"] = args.pop("nope_layer_interval")
    if count(args, "query_pre_attn_scalar"):  # Gemma 2's, which always alternates its layers
        args.update(softmax_scale=args.pop("query_pre_attn_scalar") ** -0.5, window_attn_skip_freq=2)
    match args.get("rotary_base"):
        case [local, base]:
            args.update(rope_local_base_freq=local, rotary_base=base)
            if not args.get("rotary_seq_len_interpolation_factor"):  # Gemma 3's scales linearly by this one
                args["rotary_seq_len_interpolation_factor"] = args.pop("rope_scaling_factor", None)
    if size := count(args, "window_size"):
        args["window_size"] = (size - 1, 0)
    match args.get("interleaved_attn_pattern"):
        case [int(sliding), 1]:
            del args["interleaved_attn_pattern"]
            args["window_attn_skip_freq"] = sliding + 1
        case [str(), *_] as kinds:
            del args["interleaved_attn_pattern"]
            args["window_attn_skip_freq"] = [int(kind == "sliding_attention") for kind in kinds]
