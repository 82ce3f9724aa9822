"""A Hugging Face config from Megatron's `args`, where they settle it.

Each family is given the values in `args`. It is taken only if its own arguments come out the same.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, NoConfig, listing
from neuronpar.layouts.megatron import fit
from neuronpar.layouts.megatron.args.config_keys import shown
from neuronpar.layouts.megatron.args.from_config import LLAMA3_ROPE, NEEDS, YARN_ROPE, Architecture
from neuronpar.layouts.megatron.args.known import FORWARD, OTHER_BEHAVIOUR
from neuronpar.layouts.megatron.args.saved import Args, count, effective
from neuronpar.models import Family, Model, Role, families
from neuronpar.models.families import BUILT_IN
from neuronpar.models.settings import older_rope_spelling

# The types that are tried, in order. Others compute the same as one of these, or ignore a key that is set here.
_DERIVED = """
    llama mistral qwen2 qwen3 granite phi3 gpt2 mixtral qwen2_moe qwen3_moe deepseek_v3 glm4_moe gpt_oss llama4_text
    deepseek_v2 nemotron starcoder2 arcee jais2 ernie4_5 glm youtu
"""
_REQUIRED = (
    "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "group_query_attention",
    "max_position_embeddings", "position_embedding_type", "normalization", "layernorm_epsilon", "swiglu",
    "add_bias_linear", "untie_embeddings_and_output_weights",
)  # fmt: skip
# Config keys, in Llama's spelling, and the arguments that hold their values.
_EVERY_FAMILY = {
    "num_hidden_layers": "num_layers", "hidden_size": "hidden_size", "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings", "rms_norm_eps": "layernorm_epsilon",
    "num_experts": "num_experts", "intermediate_size": "ffn_hidden_size",
}  # fmt: skip
_IF_KNOWN = {
    "moe_intermediate_size": "moe_ffn_hidden_size", "num_experts_per_tok": "moe_router_topk",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "q_lora_rank": "q_lora_rank", "kv_lora_rank": "kv_lora_rank", "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim", "v_head_dim": "v_head_dim",
    "swiglu_limit": "activation_func_clamp_value", "attention_bias": "add_qkv_bias", "qkv_bias": "add_qkv_bias",
    "mlp_bias": "add_bias_linear", "use_bias": "add_bias_linear", "use_qk_norm": "qk_layernorm",
}  # fmt: skip


def model_of(args: Args, root: str) -> Model:
    def unsettled(why: str) -> NoConfig:
        return NoConfig(
            f"{root} has no config.json, and {why}. Give the model's config with --config (config= in Python): "
            "the file, or a folder or Hub id that has it"
        )

    if absent := [name for name in _REQUIRED if args.get(name) is None]:
        raise unsettled(f"its args lack {listing(absent)}" if args else "no args were saved with it")
    if args.get(NEEDS):
        raise unsettled("its args describe only part of the model")
    if any(
        map(args.get, ("hybrid_layer_pattern", "hybrid_override_pattern", "experimental_attention_variant"))
    ):
        raise unsettled("none is derived for a hybrid model")
    vocab = count(args, "vocab_size")
    # Any real tokenizer overrides --vocab-size, and may itself have fewer entries than the model has rows.
    trusted = args.get("tokenizer_type") in (None, "NullTokenizer") or vocab == args.get("padded_vocab_size")
    if not vocab or not trusted:
        raise unsettled("its args do not give the true vocab_size, only a padded one")
    values = effective({**FORWARD, **args})
    unusual = [name for name, usual in OTHER_BEHAVIOUR.items() if values.get(name, usual) != usual]
    if unusual:
        stated = listing(f"{name}={shown(values[name])}" for name in unusual)
        raise unsettled(f"none can be derived from args that have {stated}")
    registered = (name for name, family in families().items() if family is not BUILT_IN.get(name))
    for family in map(families().__getitem__, dict.fromkeys((*_DERIVED.split(), *registered))):
        try:
            model = Model(_config(family, values, vocab, args.get("params_dtype")))
            architecture = Architecture(model)
        except (CheckpointError, TypeError, ValueError, LookupError, ArithmeticError):
            continue  # the arguments make no sense for this family
        ours = effective({**FORWARD, **architecture.values})
        if Role.UP not in model.roles:  # no layer has a dense MLP
            ours["ffn_hidden_size"] = values["ffn_hidden_size"]
        if ours == values and not architecture.needs and not fit.inexpressible(model):
            return model
    raise unsettled("no supported architecture computes exactly what its args describe")


def _config(family: Family, values: Mapping[str, Any], vocab: int, dtype: object) -> dict[str, Any]:
    roles = {role for row in family.rows for role in row.roles}
    known = {*family.defaults, *family.keys.values()}
    known.update(row.bias for row in family.rows if isinstance(row.bias, str))
    known.update(row.when for row in family.rows if isinstance(row.when, str))
    config = {"architectures": [family.architecture], "model_type": family.model_type, "vocab_size": vocab}
    stated = {key: values[name] for key, name in _EVERY_FAMILY.items() if values[name] is not None}
    optional = {key: values[name] for key, name in _IF_KNOWN.items() if name in values}
    optional |= _window(values) | (_routing(values) if values["num_experts"] else {})
    stated |= {key: value for key, value in optional.items() if family.keys.get(key, key) in known}
    stated["tie_word_embeddings"] = not values["untie_embeddings_and_output_weights"]
    if values.get("bias_gelu_fusion") is False:
        stated["hidden_act"] = "gelu"
    if Role.POSITIONS not in roles:  # such a family has no keys for these
        stated["num_key_value_heads"] = values.get("num_query_groups", values["num_attention_heads"])
        stated["head_dim"] = values.get("kv_channels") or values["qk_pos_emb_head_dim"]
        stated["rope_parameters"] = rope_of(values)
    # Left out, these would be the config class's, which belong to some other tokenizer.
    stated |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if isinstance(dtype, DType):
        stated["dtype"] = stated["torch_dtype"] = dtype.name
    config.update((family.keys.get(key, key), value) for key, value in stated.items())
    return config | older_rope_spelling(config)


def _window(values: Mapping[str, Any]) -> dict[str, Any]:
    window = values["window_size"]
    return {"sliding_window": window and window[0] + 1, "use_sliding_window": bool(window)}


def _routing(values: Mapping[str, Any]) -> dict[str, Any]:
    dense = [layer for layer, sparse in enumerate(values["moe_layer_freq"]) if not sparse]
    sigmoid = values["moe_router_score_function"] == "sigmoid"
    return {
        "first_k_dense_replace": len(dense),
        "mlp_only_layers": dense,
        "norm_topk_prob": values["moe_router_topk"] > 1 if sigmoid else not values["moe_router_pre_softmax"],
        "n_group": values["moe_router_num_groups"] or 1,
        "topk_method": "group_limited_greedy" if values["moe_router_num_groups"] else "greedy",
        "topk_group": values["moe_router_group_topk"] or 1,
        "routed_scaling_factor": values["moe_router_topk_scaling_factor"] or 1.0,
        "n_shared_experts": (values["moe_shared_expert_intermediate_size"] or 0)
        // values["moe_ffn_hidden_size"],
    }


def rope_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config's `rope_parameters` for these effective arguments."""
    rope = {"rope_type": "default", "rope_theta": float(values["rotary_base"])}
    if values["rotary_percent"] != 1:
        rope["partial_rotary_factor"] = values["rotary_percent"]
    if factor := values.get("rotary_seq_len_interpolation_factor"):
        rope |= {"rope_type": "linear", "factor": float(factor)}
    if values["use_rope_scaling"]:
        rope |= {"rope_type": "llama3", "factor": values["rope_scaling_factor"], **LLAMA3_ROPE}
    if values.get("rope_type") == "yarn":
        rope |= {"rope_type": "yarn", "factor": values["rotary_scaling_factor"], **YARN_ROPE}
        rope |= {"mscale": values["mscale"], "mscale_all_dim": values["mscale_all_dim"]}
    return rope
