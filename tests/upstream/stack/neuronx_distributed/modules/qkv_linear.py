import torch
from standins import world

from ..parallel_layers.layers import BaseParallelLinear, create_local_weight, mark
from ..parallel_layers.utils import divide


def _initialize_affine_weight(weight, init_method, copies):
    mark(weight, 0)
    whole = torch.empty(len(weight) * world.tp // copies, weight.shape[1], dtype=torch.float32)
    init_method(whole)
    create_local_weight(whole.repeat(copies, 1).to(weight.dtype), 0, len(weight), 1, weight)


class GQAQKVColumnParallelLinear(BaseParallelLinear):
    def __init__(
        self,
        input_size,
        output_sizes,
        bias=True,
        gather_output=True,
        kv_size_multiplier=1,
        fuse_qkv=True,
        **options,
    ):
        super().__init__(input_size, bias, **options)
        self.output_sizes, self.gather_output, self.use_bias = output_sizes, gather_output, bias
        self.kv_size_multiplier, self.fuse_qkv = kv_size_multiplier, fuse_qkv
        divide(world.tp, kv_size_multiplier)
        self.q_output_size_per_partition = q = divide(output_sizes[0], world.tp)
        self.kv_output_size_per_partition = kv = divide(output_sizes[1] * kv_size_multiplier, world.tp)
        rows = {"qkv": q + 2 * kv} if fuse_qkv else {"q": q, "k": kv, "v": kv}
        for part, count in rows.items():
            self.register_parameter(f"weight_{part}", self._allocate(count, input_size))
        for part in dict.fromkeys([*rows, *"qkv"]):
            self.register_parameter(f"bias_{part}", self._new_bias(rows[part]) if part in rows else None)
        self.initialize_weight_biases()

    def initialize_weight_biases(self):
        q, kv = self.q_output_size_per_partition, self.kv_output_size_per_partition
        if self.fuse_qkv:
            # NxD leaves the fused weight, and any on the meta device, without the parallel attributes.
            weights = self.weight_qkv.detach().split([q, kv, kv])
        else:
            weights = self.weight_q, self.weight_k, self.weight_v
        copies = 1, self.kv_size_multiplier, self.kv_size_multiplier
        for weight, count in zip(weights, copies, strict=True):
            if not weight.is_meta:
                _initialize_affine_weight(weight, self._init_weight, count)
        if self.fuse_qkv:
            self.weight_qkv = torch.nn.Parameter(torch.cat(weights))
