"""The `args` that are saved with a checkpoint, and the command-line flags that stand for them."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from neuronpar import dtypes
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError
from neuronpar.layouts.megatron.args import mixers
from neuronpar.layouts.megatron.args.config_keys import shown
from neuronpar.layouts.megatron.args.from_config import DEFAULTS, NEEDS, Architecture
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model, Role

# The parser's defaults for the arguments that a layout sets.
_RUN: dict[str, Any] = {
    "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1,
    "num_virtual_stages_per_pipeline_rank": None, "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None, "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None, "sequence_parallel": False, "moe_grouped_gemm": False,
    "padded_vocab_size": None, "transformer_impl": None, "no_persist_layer_norm": False,
    "apply_rope_fusion": True, "bias_dropout_fusion": True, "hidden_dropout": 0.1, "attention_dropout": 0.1,
    "bf16": False, "fp16": False, "ckpt_format": None,
}  # fmt: skip
# Flags that are not their argument's name.
_SPELLED = {
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "bias_dropout_fusion": "--no-bias-dropout-fusion",
    "apply_rope_fusion": "--no-rope-fusion",
}
_SEQUENTIAL = "--no-moe-grouped-gemm"
# Megatron-Bridge's loader has no fallback for these, and none of them bears on the weights.
_FOR_BRIDGE = {
    "overlap_p2p_comm": False, "bias_swiglu_fusion": True, "init_method_xavier_uniform": False,
    "init_model_with_meta_device": False, "mtp_num_layers": None, "fp16_lm_cross_entropy": False,
}  # fmt: skip
# It also builds a tokenizer, only to ask its size. This one needs no files, and must not replace a run's own.
_TOKENIZER, _OWN_TOKENIZER = "NullTokenizer", "--no-use-tokenizer-model-from-checkpoint-args"
# What every Megatron-LM from 0.16 on takes from a checkpoint under --use-checkpoint-args.
_RESTORED = {
    "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups",
    "group_query_attention", "kv_channels", "max_position_embeddings", "position_embedding_type",
    "rotary_base", "rotary_percent", "rotary_interleaved", "add_bias_linear", "add_qkv_bias", "squared_relu",
    "swiglu", "untie_embeddings_and_output_weights", "normalization", "attention_dropout", "hidden_dropout",
    "num_experts", "moe_layer_freq", "moe_ffn_hidden_size", "moe_router_topk", "moe_router_pre_softmax",
    "moe_grouped_gemm", "moe_shared_expert_intermediate_size", "moe_router_score_function",
    "moe_router_enable_expert_bias", "moe_router_topk_scaling_factor", "padded_vocab_size",
}  # fmt: skip


def saved_args(
    layout: MegatronOptions, model: Model, architecture: Architecture, dtype: DType
) -> dict[str, Any]:
    values = architecture.values
    vpp = layout.vpp if layout.vpp > 1 else None
    return {
        **_FOR_BRIDGE,
        **values,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "num_virtual_stages_per_pipeline_rank": vpp,
        "decoder_first_pipeline_num_layers": layout.first_stage_layers,
        "decoder_last_pipeline_num_layers": layout.last_stage_layers,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.expert_tp if model.experts else layout.tp,
        "sequence_parallel": bool(model.experts) and layout.tp > 1,  # Megatron trains experts no other way
        "moe_grouped_gemm": bool(model.experts) and layout.grouped,
        "padded_vocab_size": layout.vocab_rows(model),
        "transformer_impl": "transformer_engine" if layout.spec == "te" else "local",
        # These fused kernels refuse such models.
        "no_persist_layer_norm": layout.spec == "local",
        "apply_rope_fusion": values["rope_type"] != "rope" and layout.spec == "te",
        "bias_dropout_fusion": not (model.experts and values["add_bias_linear"]),
        "hidden_dropout": _dropout(model, "resid_pdrop"),
        "attention_dropout": _dropout(
            model, "attn_pdrop" if Role.POSITIONS in model.roles else "attention_dropout"
        ),
        "bf16": dtype is dtypes.BFLOAT16,
        "fp16": dtype is dtypes.FLOAT16,
        "ckpt_format": layout.format,
        # The rest has no flag of its own, or is what older versions call an argument above.
        "virtual_pipeline_model_parallel_size": vpp,
        "params_dtype": dtype,
        "vocab_size": model.vocab,
        "make_vocab_size_divisible_by": 128,
        "tokenizer_type": _TOKENIZER,
        "norm_epsilon": values["layernorm_epsilon"],
        "apply_layernorm_1p": values["layernorm_zero_centered_gamma"],
        NEEDS: list(architecture.needs),
    }


def _dropout(model: Model, key: str) -> float:
    value: float = model.settings[key] or 0.0
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise CheckpointError(f"the config's {key} must be a number from 0 to 1, not {shown(value)!r}")
    return value


def _changed(args: Mapping[str, Any]) -> list[str]:
    changed = [name for name, default in {**DEFAULTS, **_RUN}.items() if args[name] != default]
    changed += [name for name in mixers.ARGUMENTS if name not in DEFAULTS and args.get(name)]
    if not args["num_experts"]:
        changed.remove("expert_tensor_parallel_size")
    return changed


def resuming(args: Mapping[str, Any], of_the_run: str) -> str:
    words = shlex.join(_words(args, _changed(args)))
    return f"Megatron-LM resumes from this folder with --load and: {words} {of_the_run}"


def notes(args: Mapping[str, Any]) -> list[str]:
    changed = _changed(args)
    # Without it, Megatron requires the run's tokenizer settings to equal the saved ones, and none are known here.
    always = ["--finetune"]
    unrestored = [name for name in changed if name not in _RESTORED]
    remarks = []
    if _needs_sequential_experts(args):
        always.append(_SEQUENTIAL)
        remarks.append(
            f"before Megatron-LM 0.21, leave out {_SEQUENTIAL}, which was the default and had no flag"
        )
    if args["multi_latent_attention"] and not args["q_lora_rank"]:
        remarks.append(
            "with no q_lora_rank, the stock layer spec of Megatron-Core 0.21 adds a norm before the queries, which "
            "this model lacks. Release 0.16 does not, nor does the spec that --format bridge names"
        )
    return [
        f"Megatron-LM loads this folder with --load and: {shlex.join([*_words(args, changed), *always])}",
        "--use-checkpoint-args restores only some of those. With it, still pass: "
        + shlex.join([*_words(args, unrestored), _OWN_TOKENIZER, "--finetune"]),
        *remarks,
    ]


def _needs_sequential_experts(args: Mapping[str, Any]) -> bool:
    """Only a rank's file names experts by how they are built, and only Transformer Engine has two ways."""
    either = args["ckpt_format"] == "torch" and args["transformer_impl"] != "local"
    return bool(either and args["num_experts"] and not args["moe_grouped_gemm"])


def _words(args: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    for name in names:
        value = args[name]
        yield _SPELLED.get(name, "--" + name.replace("_", "-"))
        if name == "spec":
            yield from value
        elif isinstance(value, list):
            yield f"[{','.join(map(str, value))}]"
        elif isinstance(value, tuple):
            yield ",".join(map(str, value))
        elif not isinstance(value, bool):
            yield str(value)
