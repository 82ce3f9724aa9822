"""A tensor-parallel Llama in plain torch, with the parameters of one rank of `neuronpar.Neuron(tp=...)`.

It stands in for optimum-neuron's model, so that the examples run on any CPU. It is built on the meta
device, and gets its memory and weights from `neuronpar.load_into`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F


class _Enter(torch.autograd.Function):
    """Goes before a layer that is cut by columns, whose input gradient is a sum over the ranks."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class _Sum(torch.autograd.Function):
    """Adds up the ranks' partial outputs."""

    @staticmethod
    def forward(ctx, x, group):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, config, tp):
        super().__init__()
        self.head_dim = config.head_dim
        self.theta = getattr(config, "rope_theta", None) or config.rope_parameters["rope_theta"]
        queries = config.num_attention_heads // tp * self.head_dim
        keys = config.num_key_value_heads // tp * self.head_dim
        self.q_proj = _linear(config.hidden_size, queries)
        self.k_proj = _linear(config.hidden_size, keys)
        self.v_proj = _linear(config.hidden_size, keys)
        self.o_proj = _linear(queries, config.hidden_size)

    def rotate(self, x):
        frequencies = self.theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(x.shape[2]), frequencies).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(self, x):
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], 1) for heads in (self.rotate(k), v))
        mixed = F.scaled_dot_product_attention(self.rotate(q), k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config, tp):
        super().__init__()
        self.gate_up_proj = _linear(config.hidden_size, 2 * config.intermediate_size // tp)
        self.down_proj = _linear(config.intermediate_size // tp, config.hidden_size)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config, group):
        super().__init__()
        self.group = group
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, group.size())
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config, group.size())

    def forward(self, x):
        for norm, block in (
            (self.input_layernorm, self.self_attn),
            (self.post_attention_layernorm, self.mlp),
        ):
            x = x + _Sum.apply(block(_Enter.apply(norm(x), self.group)), self.group)
        return x


class ParallelLlama(nn.Module):
    """Calling it with a batch of token ids returns the loss."""

    def __init__(self, config, group):
        super().__init__()
        if config.num_key_value_heads % group.size():
            raise ValueError(
                f"this model does not copy its {config.num_key_value_heads} KV heads; lower the TP size"
            )
        self.config, self.group = config, group
        rows = config.vocab_size // group.size()
        self.first_token = group.rank() * rows
        with torch.device("meta"):
            self.model = nn.Module()
            self.model.embed_tokens = nn.Embedding(rows, config.hidden_size)
            self.model.layers = nn.Sequential(
                *(Layer(config, group) for _ in range(config.num_hidden_layers))
            )
            self.model.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.lm_head = _linear(config.hidden_size, rows)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, ids):
        rows = self.lm_head.out_features
        own = ids - self.first_token
        x = self.model.embed_tokens(own.clamp(0, rows - 1)) * ((own >= 0) & (own < rows))[..., None]
        x = self.model.norm(self.model.layers(_Sum.apply(x, self.group)))
        logits = self.lm_head(_Enter.apply(x, self.group))
        around = self.first_token, self.config.vocab_size - self.first_token - rows
        logits = _Sum.apply(F.pad(logits, around), self.group)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
