"""What reading either format has in common: finding the model, and sorting out what is not its weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.formats.pickles import Record
from neuronpar.layouts.base import Hints, Opened
from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.arguments import DEFAULTS, Architecture
from neuronpar.models import Model

Args = Mapping[str, Any]

RANDOM_STATE = "random-number state is not converted"
EXTRA_STATE = "it holds no weights, only Transformer Engine's FP8 statistics if anything"
# With another value of one of these, the same shapes hold weights that mean something else.
_MEANING = (
    "num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "num_experts",
    "multi_latent_attention", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "normalization",
    "layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate",
    "apply_residual_connection_post_layernorm",
)  # fmt: skip
# These may be changed on purpose after training, or be set by a model provider that `args` know nothing of.
_BEHAVIOUR = (
    "rotary_base", "rotary_percent", "layernorm_epsilon", "swiglu", "qk_l2_norm", "use_rope_scaling",
    "moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax", "moe_router_topk_scaling_factor",
)  # fmt: skip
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


def find_model(hints: Hints, args: Args, root: str, has_head: bool) -> tuple[Model, list[str]]:
    """The model of the config, checked against `args`, or else the one that they describe; and warnings."""
    if hints.config is None:
        from neuronpar.layouts.megatron import derive

        model = derive.model_of(args, root)
        return model, [
            f"{root} has no config.json, so a {model.family.model_type} config was derived from its args. It has "
            "no token ids, and nothing that a custom model provider did; --config gives the original"
        ]
    model = Model(hints.config)
    if has_head and not model.causal:
        model = Model(hints.config, with_head=True)
    if not args:
        return model, []
    theirs, ours = effective(args), effective(Architecture(model).values)

    def differing(among: Collection[str]) -> str:
        return listing(
            f"{name}={_shown(theirs[name])} where the config gives {ours[name]}"
            for name in among
            if name in theirs and name in ours and theirs[name] != ours[name]
        )

    if conflicts := differing(_MEANING):
        raise CheckpointError(
            f"the args saved in {root} have {conflicts}. A {model.family.model_type} model with this config "
            "would compute something else from these weights; give the config that belongs to them with --config"
        )
    warnings = []
    if conflicts := differing(_BEHAVIOUR):
        warnings.append(f"the model was saved with {conflicts}. The config is kept as it is")
    if (tokens := count(args, "vocab_size") or 0) > model.vocab:
        warnings.append(
            f"the model was saved with vocab_size={tokens}, but the config has {model.vocab}. The rows past "
            "that are left out as padding"
        )
    return model, warnings


def _shown(value: object) -> str:
    return str(value)[:40] if isinstance(value, (str, int, float, type(None))) else type(value).__name__


def no_embedding(where: str, stored: Collection[str]) -> CheckpointError:
    return CheckpointError(
        f"{where} has no {names.EMBEDDING}, so it is not a whole checkpoint of Megatron-Core's GPTModel. It "
        f"has: {listing(stored, 4) or 'no tensors'}"
    )


def set_aside_unknown(opened: Opened) -> None:
    """Sorts out the unclaimed tensors that would otherwise be carried along, still cut and named for Megatron."""
    prediction = [name for name in opened.unclaimed if re.match(r"(\w+\.)?mtp\.", name)]
    for name in prediction:
        del opened.unclaimed[name]
    if prediction:
        opened.left_out["mtp.*"] = "Megatron's multi-token prediction layers are not converted"
        opened.warnings.append(
            f"{len(prediction)} tensors of multi-token prediction, such as {plain(prediction[0])}, are left "
            "out. The main model is complete without them"
        )
    if opened.unclaimed and opened.model.multimodal:
        raise CheckpointError(
            f"only the language model of a Megatron checkpoint can be converted, but this one also has "
            f"{listing(opened.unclaimed)}. Give the text_config alone with --config, and --drop the rest"
        )
