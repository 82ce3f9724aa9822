"""The `args` that a checkpoint was saved with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar.formats.pickles import Record
from neuronpar.layouts.megatron.args.from_config import DEFAULTS

Args = Mapping[str, Any]


_OLDER = {"norm_epsilon": "layernorm_epsilon", "apply_layernorm_1p": "layernorm_zero_centered_gamma"}


_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type")


_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim")


def args_of(saved: object) -> Args:
    """The `args` in what a file holds, under today's names. Empty if it has none."""
    found = saved.get("args") if isinstance(saved, dict) else None
    state = found.state if isinstance(found, Record) else found
    if not isinstance(state, dict):
        return {}
    return {**{new: state[old] for old, new in _OLDER.items() if old in state}, **state}


def count(args: Args, name: str) -> int | None:
    """An argument that is a size, unless it is absent or makes no sense as one."""
    value = args.get(name)
    return value if type(value) is int and 0 < value < 1 << 31 else None


def effective(args: Args) -> dict[str, Any]:
    """The arguments of the forward pass that `args` state and Megatron heeds, each in one spelling."""
    values = {name: args[name] for name in DEFAULTS if name in args}
    ignored = ["group_query_attention"]
    heads, hidden, layers = (
        count(args, name) for name in ("num_attention_heads", "hidden_size", "num_layers")
    )
    if args.get("group_query_attention") is False:
        values["num_query_groups"] = heads
    if values.get("kv_channels", 0) is None and heads and hidden:
        values["kv_channels"] = hidden // heads
    if args.get("add_bias_linear"):
        values["add_qkv_bias"] = True
    if args.get("multi_latent_attention"):
        ignored += ["num_query_groups", "kv_channels"]
        values["rope_type"] = args.get("rope_type") or "yarn"
    else:
        ignored += [*_LATENT, *_YARN]
    if not args.get("use_rope_scaling"):
        ignored.append("rope_scaling_factor")
    if any(args.get(name) for name in ("swiglu", "squared_relu", "quick_geglu")):
        ignored.append("bias_gelu_fusion")
    if not args.get("num_experts"):
        ignored += [name for name in values if name.startswith("moe_")]
    if args.get("moe_router_score_function") == "sigmoid":
        ignored.append("moe_router_pre_softmax")
    if values.get("moe_router_topk_scaling_factor") == 1:
        values["moe_router_topk_scaling_factor"] = None
    if values.get("moe_router_num_groups") == values.get("moe_router_group_topk"):
        values["moe_router_num_groups"] = values["moe_router_group_topk"] = None
    if (step := count(args, "moe_layer_freq")) and layers and layers < 1 << 16:
        values["moe_layer_freq"] = [int(layer % step == 0) for layer in range(layers)]
    return {name: value for name, value in values.items() if name not in ignored}
