"""Real megatron-core on a CPU, over gloo, as an oracle.

`patch_cuda` changes torch for good and makes transformers compute wrong logits. So call everything here in
the ranks' own processes, except `hf_logits`, which belongs in the test's.

    args = arguments(hf_folder, tp=2)
    initialize(args)
    model = build_model(args)   # full of NaN
    ...                         # load it
    logits(model, args)         # to compare with hf_logits(hf_folder)
"""

import contextlib
import functools
import json
import warnings
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist

# For `run_on_ranks(..., preload=PRELOAD)`, so that all launches share one import of these.
PRELOAD = ("tests.support.megatron_te", "transformers.models.llama.modeling_llama")


def tokens(vocab):
    return torch.randint(vocab, (2, 12), generator=torch.Generator().manual_seed(0))


def hf_logits(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32).eval()
    with torch.no_grad():
        return model(tokens(model.config.vocab_size)).logits.numpy()


def arguments(folder, tp=1, pp=1, ep=1, etp=None, spec="local", grouped_gemm=False, **overrides):
    """Megatron's `args` for the Hugging Face config in `folder`, read without any of neuronpar's code.

    `spec` is "local" or "te". `overrides` are under Megatron's names, such as `padded_vocab_size`.
    """
    hf = json.loads((Path(folder) / "config.json").read_text())
    family, heads, layers = hf["model_type"], hf["num_attention_heads"], hf["num_hidden_layers"]
    experts = hf.get("n_routed_experts") or hf.get("num_local_experts") or hf.get("num_experts")
    args = dict(  # noqa: C408
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp or tp,
        decoder_first_pipeline_num_layers=None,
        decoder_last_pipeline_num_layers=None,
        transformer_impl={"local": "local", "te": "transformer_engine"}[spec],
        params_dtype=torch.float32,
        num_layers=layers,
        hidden_size=hf["hidden_size"],
        ffn_hidden_size=hf["intermediate_size"],
        num_attention_heads=heads,
        group_query_attention=True,
        num_query_groups=hf.get("num_key_value_heads") or heads,
        kv_channels=hf.get("head_dim") or hf["hidden_size"] // heads,
        layernorm_epsilon=hf["rms_norm_eps"],
        add_bias_linear=False,
        add_qkv_bias=family in ("qwen2", "qwen2_moe"),
        qk_layernorm=family in ("qwen3", "qwen3_moe", "deepseek_v3"),
        rotary_base=hf.get("rope_theta") or hf["rope_parameters"]["rope_theta"],
        max_position_embeddings=hf["max_position_embeddings"],
        vocab_size=hf["vocab_size"],
        padded_vocab_size=hf["vocab_size"],
        untie_embeddings_and_output_weights=not hf.get("tie_word_embeddings"),
        multi_latent_attention=family == "deepseek_v3",
        num_experts=experts,
        moe_grouped_gemm=grouped_gemm,
        moe_use_legacy_grouped_gemm=False,
    )
    if experts:
        args["moe_ffn_hidden_size"] = hf.get("moe_intermediate_size") or hf["intermediate_size"]
        args["moe_router_topk"] = hf["num_experts_per_tok"]
        args["moe_router_pre_softmax"] = not hf.get("norm_topk_prob", True)
    if family == "qwen2_moe":
        args["moe_shared_expert_intermediate_size"] = hf["shared_expert_intermediate_size"]
        args["moe_shared_expert_gate"] = True
    if family == "deepseek_v3":
        args |= {name: hf[name] for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        args |= {
            "qk_head_dim": hf["qk_nope_head_dim"],
            "qk_pos_emb_head_dim": hf["qk_rope_head_dim"],
            "rope_type": "rope",
            "moe_layer_freq": [int(i >= hf["first_k_dense_replace"]) for i in range(layers)],
            "moe_shared_expert_intermediate_size": hf["n_shared_experts"] * hf["moe_intermediate_size"],
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": hf["n_group"],
            "moe_router_group_topk": hf["topk_group"],
            "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
        }
    return Namespace(**args | overrides)


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Stream


@functools.cache
def patch_cuda():
    """Imports megatron-core and answers its CUDA calls from the CPU."""
    warnings.filterwarnings("ignore", module="megatron")
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    torch.compiler.set_stance("force_eager")
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()
    moe_utils.te_general_gemm = None


def initialize(args, gloo_groups=False):
    """Makes Megatron's process groups, in place of any earlier ones. The default group must exist."""
    patch_cuda()
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        create_gloo_process_groups=gloo_groups,
    )


def _config(args):
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    kind = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    return kind(
        **{name: value for name, value in vars(args).items() if name in kind.__dataclass_fields__},
        num_moe_experts=args.num_experts,
        num_layers_in_first_pipeline_stage=args.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=args.decoder_last_pipeline_num_layers,
        pipeline_dtype=args.params_dtype,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        perform_initialization=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        moe_token_dispatcher_type="allgather",
        moe_router_load_balancing_type="none",
    )


def build_model(args, pre_process=None, post_process=None):
    """This rank's GPTModel, full of NaN. With `args` bound, it is a model provider."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    from tests.support import megatron_te

    config, te = _config(args), args.transformer_impl == "transformer_engine"
    with megatron_te.stand_ins():
        if args.num_experts:
            spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, te, normalization="RMSNorm")
        elif te:
            spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=args.qk_layernorm)
        else:
            spec = gpt_layer_specs.get_gpt_layer_local_spec(
                qk_layernorm=args.qk_layernorm, normalization="RMSNorm"
            )
        model = GPTModel(
            config,
            spec,
            vocab_size=args.padded_vocab_size,
            max_sequence_length=args.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage() if pre_process is None else pre_process,
            post_process=parallel_state.is_pipeline_last_stage() if post_process is None else post_process,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type="rope",
            rotary_base=args.rotary_base,
        )
    for parameter in model.parameters():  # torch's norms ignore params_dtype
        parameter.data = parameter.data.to(args.params_dtype)
    for tensor in weights(model).values():
        tensor.fill_(torch.nan)
    return model.eval()


def weights(model):
    return {name: tensor for name, tensor in model.state_dict().items() if "_extra_state" not in name}


@torch.no_grad()
def logits(model, args):
    """The logits of `tokens`, without the vocabulary's padding, on every rank."""
    from megatron.core import parallel_state

    ids = tokens(args.vocab_size)
    batch, length = ids.shape
    if not model.pre_process:
        hidden = torch.empty(length, batch, args.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    output = model(ids, torch.arange(length).expand(batch, -1), future, runtime_gather_output=True)
    if not model.post_process:
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    result = [output[..., : args.vocab_size].numpy()]
    last = parallel_state.get_pipeline_model_parallel_last_rank()
    dist.broadcast_object_list(result, last, parallel_state.get_pipeline_model_parallel_group())
    return result[0]
