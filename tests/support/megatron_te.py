"""CPU stand-ins for Transformer Engine's modules, with its parameter names, for Megatron's own spec."""

import contextlib
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.nn import functional


def _parameter(config, *shape):
    return torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))


class NormLinear(ColumnParallelLinear):
    def __init__(self, inputs, outputs, *, config, **options):
        super().__init__(inputs, outputs, config=config, **options)
        self.layer_norm_weight = _parameter(config, inputs)
        self._parameters = {"layer_norm_weight": self.layer_norm_weight, **self._parameters}  # it comes first

    def forward(self, x):
        weight = self.layer_norm_weight
        return super().forward(functional.rms_norm(x, weight.shape, weight, self.config.layernorm_epsilon))


class DuplicatedLinear(torch.nn.Module):
    def __init__(self, inputs, outputs, *, config, **options):
        super().__init__()
        self.weight = _parameter(config, outputs, inputs)

    def forward(self, x):
        return functional.linear(x, self.weight), None


class GroupedColumnLinear(torch.nn.Module):
    axis = 0

    def __init__(self, experts, inputs, outputs, *, config, pg_collection, **options):
        super().__init__()
        self.groups = pg_collection
        shape = [outputs, inputs]
        shape[self.axis] //= config.expert_tensor_parallel_size
        for expert in range(experts):
            self.register_parameter(f"weight{expert}", _parameter(config, *shape))
        for weight in self.parameters():
            weight.allreduce = config.expert_model_parallel_size == 1

    def forward(self, x, counts):
        return torch.cat(list(map(functional.linear, x.split(counts), self.parameters()))), None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        weights, ep, shards = list(self.parameters()), self.groups.ep, {}
        for expert, weight in enumerate(weights):
            name = f"weight{expert}"
            place = (len(sharded_offsets), ep.rank() * len(weights) + expert, ep.size() * len(weights))
            shard = make_sharded_tensors_for_checkpoint(
                {name: weight},
                prefix,
                {name: self.axis},
                (*sharded_offsets, place),
                tp_group=self.groups.expt_tp,
                dp_cp_group=parallel_state.get_expert_data_parallel_group(),
            )
            replace_prefix_for_sharding(shard, prefix + name, prefix + "weight")
            shards |= shard
        return shards


class GroupedRowLinear(GroupedColumnLinear):
    axis = 1


class CausalAttention(torch.nn.Module):
    """Unlike Megatron's own, takes the unequal key and value widths of latent attention."""

    def __init__(self, *, softmax_scale=None, **options):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, mask, **options):
        heads_first = [x.permute(1, 2, 0, 3) for x in (query, key, value)]
        output = functional.scaled_dot_product_attention(
            *heads_first, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return output.permute(2, 0, 1, 3).flatten(2)


class Backend(LocalSpecProvider):
    def linear(self):
        return DuplicatedLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormLinear

    def layer_norm(self, rms_norm=False, for_qk=False):
        return WrappedTorchNorm

    def core_attention(self):
        return CausalAttention

    def grouped_mlp_modules(self, grouped, legacy):
        if not grouped:
            return super().grouped_mlp_modules(grouped, legacy)
        return TEGroupedMLP, MLPSubmodules(linear_fc1=GroupedColumnLinear, linear_fc2=GroupedRowLinear)


@contextlib.contextmanager
def stand_ins():
    with (
        mock.patch.multiple(gpt_layer_specs, TESpecProvider=Backend, TENorm=WrappedTorchNorm, create=True),
        mock.patch.object(multi_latent_attention, "TELinear", DuplicatedLinear),
    ):
        yield
