"""The `args` that a checkpoint was saved with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import isclose
from typing import Any

from neuronpar.formats.pickles import Record
from neuronpar.layouts.megatron.args.from_config import NEEDS
from neuronpar.layouts.megatron.args.known import FORWARD, OTHER_BEHAVIOUR, RENAMED

Args = Mapping[str, Any]

_LATENT = (
    "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type",
    "attention_latent_norm_epsilon",
)  # fmt: skip
_LATENT_YARN = (
    "rotary_scaling_factor", "mscale", "mscale_all_dim", "original_max_position_embeddings", "beta_fast", "beta_slow",
)  # fmt: skip
_STOCK_SPECS = ("local", "megatron.core.", "megatron.training.", "megatron.bridge.")
_MOST_LAYERS = 1 << 16


def args_of(saved: object) -> Args:
    """The `args` in what a file holds. Empty if it has none."""
    found = saved.get("args") if isinstance(saved, dict) else None
    state = found.state if isinstance(found, Record) else found
    return renamed(state) if isinstance(state, dict) else {}


def renamed(state: Mapping[Any, Any]) -> dict[str, Any]:
    """With today's names too."""
    named = {name: value for name, value in state.items() if isinstance(name, str)}
    return {**{new: named[old] for old, new in RENAMED.items() if old in named}, **named}


def count(args: Args, name: str) -> int | None:
    """An argument that is a size, unless it is absent or makes no sense as one."""
    value = args.get(name)
    return value if type(value) is int and 0 < value < 1 << 31 else None


def same(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return isclose(one, other, rel_tol=1e-6)
    return one == other


def effective(args: Args) -> dict[str, Any]:
    """The arguments of the forward pass that `args` state and Megatron heeds, each in one spelling."""
    values = {name: args[name] for name in FORWARD if name in args}
    values |= {name: off for name, off in OTHER_BEHAVIOUR.items() if values.get(name, 0) is None}
    ignored = [
        "group_query_attention",
        *_attention(args, values),
        *_rope(args, values),
        *_experts(args, values),
    ]
    if args.get("add_bias_linear"):
        values["add_qkv_bias"] = True
    if any(args.get(name) for name in ("swiglu", "squared_relu", "quick_geglu")):
        ignored.append("bias_gelu_fusion")
    if not isinstance(values.get("activation_func", ""), str):  # a function, which the flags above describe
        values["activation_func"] = None
    match values.get("spec"):
        case str(module) | [str(module), *_] if module.startswith(_STOCK_SPECS):
            values["spec"] = None
    return {name: value for name, value in values.items() if name not in ignored}


def _spell_out(args: Args, values: dict[str, Any], name: str, rule: Callable[[int, int], object]) -> None:
    """Turns a period into a 0 or 1 for each layer."""
    step, layers = count(args, name), count(args, "num_layers")
    if step and layers and layers < _MOST_LAYERS:
        values[name] = [int(bool(rule(layer, step))) for layer in range(layers)]


def _attention(args: Args, values: dict[str, Any]) -> list[str]:
    """Like the next two, respells some of `values` and returns the names of those that have no effect."""
    heads, hidden = count(args, "num_attention_heads"), count(args, "hidden_size")
    if args.get("group_query_attention") is False:
        values["num_query_groups"] = heads
    if values.get("kv_channels", 0) is None and heads and hidden:
        values["kv_channels"] = hidden // heads
    if (width := count(values, "kv_channels")) and same(values.get("softmax_scale"), width**-0.5):
        values["softmax_scale"] = None
    if isinstance(values.get("window_size"), list):
        values["window_size"] = tuple(values["window_size"])
    _spell_out(args, values, "window_attn_skip_freq", lambda layer, step: (layer + 1) % step)
    if isinstance(slides := values.get("window_attn_skip_freq"), list) and all(slides):
        values["window_attn_skip_freq"] = None
    ignored = [] if values.get("window_size") else ["window_attn_skip_freq"]
    if not args.get("multi_latent_attention"):
        return [*ignored, *_LATENT]
    if same(values.get("attention_latent_norm_epsilon"), values.get("layernorm_epsilon", 0)):
        values["attention_latent_norm_epsilon"] = None
    return [*ignored, "num_query_groups", "kv_channels"]


def _rope(args: Args, values: dict[str, Any]) -> list[str]:
    ignored = [] if args.get("use_rope_scaling") else ["rope_scaling_factor"]
    if args.get("position_embedding_type") == "none" and not args.get("multi_latent_attention"):
        ignored += ["rotary_base", "rotary_percent"]
    _spell_out(args, values, "no_rope_freq", lambda layer, step: (layer + 1) % step == 0)
    if values.get("rotary_seq_len_interpolation_factor") == 1:
        values["rotary_seq_len_interpolation_factor"] = None
    if args.get(NEEDS) and args.get("rotary_seq_len_interpolation_factor") is None:
        ignored.append("rotary_seq_len_interpolation_factor")  # our own output may leave it to the provider
    if args.get("multi_latent_attention"):
        scaled = args.get("rope_type") != "rope" and args.get("rotary_scaling_factor") != 1
        values["rope_type"] = "yarn" if scaled else "rope"
        if "position_embedding_type" in values and values["position_embedding_type"] != "learned_absolute":
            values["position_embedding_type"] = "rope"  # latent attention brings its own
    if values.get("rope_type") != "yarn" or not args.get("multi_latent_attention"):
        ignored += _LATENT_YARN
    if values.get("position_embedding_type") != "yarn":
        ignored += [name for name in values if name.startswith("yarn_")]
    elif values.get("yarn_rotary_scaling_factor") is None:  # its flag has the latent attention's name
        values["yarn_rotary_scaling_factor"] = args.get("rotary_scaling_factor")
    return ignored


def _experts(args: Args, values: dict[str, Any]) -> list[str]:
    if not args.get("num_experts"):
        return [name for name in values if name.startswith("moe_")]
    if values.get("moe_router_topk_scaling_factor") == 1:
        values["moe_router_topk_scaling_factor"] = None
    if values.get("moe_router_num_groups") == values.get("moe_router_group_topk"):
        for name in values.keys() & {"moe_router_num_groups", "moe_router_group_topk"}:
            values[name] = None
    # The other kinds only add a loss, or a bias that shows as a tensor.
    if values.get("moe_router_load_balancing_type") not in (None, "sinkhorn", ["sinkhorn"]):
        values["moe_router_load_balancing_type"] = None
    _spell_out(args, values, "moe_layer_freq", lambda layer, step: layer % step == 0)
    return ["moe_router_pre_softmax"] if args.get("moe_router_score_function") == "sigmoid" else []
