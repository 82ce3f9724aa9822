"""A model provider that supplies what saved `args` say that stock Megatron lacks, and nothing else. For one rank."""

import re
from functools import partial
from unittest import mock

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch.nn import functional

from tests.support import megatron_te


def _normed(config, x, weight, bias):
    """Transformer Engine's norms, which may store their weight less one."""
    weight = weight + config.layernorm_zero_centered_gamma
    if config.normalization == "LayerNorm":
        return functional.layer_norm(x, weight.shape, weight, bias, config.layernorm_epsilon)
    return functional.rms_norm(x, weight.shape, weight, config.layernorm_epsilon)


def _norm_parameters(config, size):
    weight, bias = (torch.nn.Parameter(torch.empty(size)) for _ in range(2))
    return weight, bias if config.normalization == "LayerNorm" else None


class Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps=None):
        super().__init__()
        self.config = config
        self.weight, self.bias = _norm_parameters(config, hidden_size)

    def forward(self, x):
        return _normed(self.config, x, self.weight, self.bias)


class WideNorm(Norm):
    def forward(self, x):
        return super().forward(x.flatten(2)).view(x.shape)


class NormLinear(ColumnParallelLinear):
    def __init__(self, inputs, outputs, *, config, **options):
        super().__init__(inputs, outputs, config=config, **options)
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(config, inputs)

    def forward(self, x):
        if self.layer_norm_weight is not None:
            x = _normed(self.config, x, self.layer_norm_weight, self.layer_norm_bias)
        return super().forward(x)


def _scaled_embedding(model):
    model.embedding.register_forward_hook(lambda module, inputs, x: x * model.config.hidden_size**0.5)


def _capped_logits(model, cap):
    cap = float(cap)
    model.output_layer.register_forward_hook(lambda module, inputs, out: ((out[0] / cap).tanh() * cap, None))


def _post_norm(layer, name):
    linear = getattr(layer.self_attention if name == "linear_proj" else layer.mlp, name)
    linear.post_layernorm = Norm(layer.config, layer.config.hidden_size)
    linear.register_forward_hook(lambda module, inputs, out: (module.post_layernorm(out[0]), out[1]))


def _no_pre_norms(layer):
    layer.self_attention.linear_qkv.layer_norm_weight = layer.mlp.linear_fc1.layer_norm_weight = None


def _wide_norm(layer, letter):
    config = layer.config
    heads = config.num_attention_heads if letter == "q" else config.num_query_groups
    setattr(layer.self_attention, f"{letter}_layernorm", WideNorm(config, heads * config.kv_channels))


def _side_by_side(layer):
    seen = []
    layer.self_attention.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    layer.mlp.register_forward_pre_hook(lambda module, inputs: (seen.pop(),))


def _norms_after_rope(layer):
    attention = layer.self_attention
    norms = attention.q_layernorm, attention.k_layernorm
    for norm in norms:
        norm.register_forward_hook(lambda module, inputs, out: inputs[0])
    attention.core_attention.register_forward_pre_hook(
        lambda module, inputs: (norms[0].forward(inputs[0]), norms[1].forward(inputs[1]), *inputs[2:])
    )


def _scaled_queries(layer, beta, span):
    def scaled(module, inputs):
        factors = 1 + float(beta) * torch.log1p(torch.arange(len(inputs[0])) // int(span))
        return inputs[0] * factors[:, None, None, None], *inputs[1:]

    layer.self_attention.core_attention.register_forward_pre_hook(scaled)


def _biased_softmax(layer):
    def routing(logits, **options):
        scores = logits.flatten(0, -2).softmax(-1)
        best = (scores + router.expert_bias).topk(router.topk).indices
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, best, True)
        return functional.normalize(scores * chosen, p=1), chosen

    if router := getattr(layer.mlp, "router", None):
        router.routing = routing


_TANH_GELU = partial(functional.gelu, approximate="tanh")
_SOFTMAX = "a router that adds expert_bias to softmax scores.*"
# By the words of a need: the settings that meet it, or what to do to the model, or to each of its layers.
_SETTINGS = {
    "gated_linear_unit=True with the activation gelu_pytorch_tanh": lambda: {
        "gated_linear_unit": True,
        "activation_func": _TANH_GELU,
        "bias_activation_fusion": False,
    },
    "softmax_scale=(.*)": lambda scale: {"softmax_scale": float(scale)},
    _SOFTMAX: lambda: {"moe_router_score_function": "sigmoid"},
}
_MODEL = {
    "embeddings multiplied by the square root of hidden_size": _scaled_embedding,
    "logits capped with tanh at final_logit_softcapping=(.*)": _capped_logits,
}
_LAYER = {
    r"a norm on the output of (\w+), named \1.post_layernorm": _post_norm,
    "no norms before attention and the MLP": _no_pre_norms,
    r"a module for .*\.([qk])_norm.weight of its own shape.*": _wide_norm,
    "attention and the MLP side by side.*": _side_by_side,
    "q_layernorm and k_layernorm after RoPE": _norms_after_rope,
    r"queries multiplied by 1 \+ (.*) \* log\(1 \+ position // (.*)\)": _scaled_queries,
    _SOFTMAX: _biased_softmax,
}


def _called_for(table, needs):
    matches = ((supply, re.fullmatch(words, need)) for need in needs for words, supply in table.items())
    return [(supply, match.groups()) for supply, match in matches if match]


def provide(build, args):
    """`build` makes the stock model of `args`, with the settings that it is given in place of their own."""
    needs, settings = args.model_provider_needs, {}
    assert [need for need in needs if not _called_for(_SETTINGS | _MODEL | _LAYER, [need])] == []
    for supply, values in _called_for(_SETTINGS, needs):
        settings |= supply(*values)
    attention = megatron_te.CausalAttention if args.multi_latent_attention else DotProductAttention
    with mock.patch.multiple(
        megatron_te, WrappedTorchNorm=Norm, NormLinear=NormLinear, CausalAttention=attention
    ):
        model = build(args, **settings)
    for supply, values in _called_for(_MODEL, needs):
        supply(model, *values)
    for supply, values in _called_for(_LAYER, needs):
        for layer in model.decoder.layers:
            supply(layer, *values)
    return model
