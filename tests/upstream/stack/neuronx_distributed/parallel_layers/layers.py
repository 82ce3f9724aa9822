"""Parallel layers with no forward pass. Like NxD's, they initialize a whole float32 weight and keep a part."""

import math

import torch
from standins import world
from torch import nn

from .utils import divide


def create_local_weight(full_weight, partition_dim, per_partition_size, stride, out_weight=None):
    blocks = full_weight.split(divide(per_partition_size, stride), partition_dim)
    with torch.no_grad():
        return torch.cat(blocks[world.tp_rank :: world.tp], partition_dim, out=out_weight)


def mark(parameter, dim, stride=1):
    vars(parameter).update(
        tensor_model_parallel=True, partition_dim=dim, partition_stride=stride, num_partitions=world.tp
    )


def _initialize_parameter_cpu(param, partition_dim, init_method, stride=1):
    shape = list(param.shape)
    shape[partition_dim] *= world.tp
    whole = torch.empty(shape, dtype=torch.float32)
    init_method(whole)
    create_local_weight(whole.to(param.dtype), partition_dim, param.shape[partition_dim], stride, param)


class ParallelEmbedding(nn.Module):
    def __init__(
        self,
        num_embeddings,
        embedding_dim,
        padding_idx=None,
        init_method=nn.init.normal_,
        device=None,
        dtype=torch.float32,
        sequence_parallel_enabled=False,
        **options,
    ):
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.init_method, self.dtype = init_method, dtype
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.num_embeddings_per_partition = rows = divide(num_embeddings, world.tp)
        self.start_index, self.end_index = rows * world.tp_rank, rows * (world.tp_rank + 1)
        self.weight = nn.Parameter(torch.empty(rows, embedding_dim, dtype=dtype))
        mark(self.weight, 0)
        if not self.weight.is_meta:
            self.init_weight_cpu()

    def init_weight_cpu(self):
        _initialize_parameter_cpu(self.weight, 0, self.init_method)


class BaseParallelLinear(nn.Module):
    tensor_parallel_group = None

    def __init__(
        self,
        input_size,
        bias=True,
        dtype=torch.float32,
        device=None,
        stride=1,
        init_method=None,
        sequence_parallel_enabled=False,
        sequence_dimension=None,
        **options,
    ):
        super().__init__()
        self.input_size, self.add_bias, self.dtype, self.device = input_size, bias, dtype, device
        self.stride, self.arg_init_method = stride, init_method
        self.sequence_parallel_enabled, self.sequence_dimension = (
            sequence_parallel_enabled,
            sequence_dimension,
        )
        vars(self).update(options)

    def _init_weight(self, weight):
        if self.arg_init_method is None:
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
        else:
            self.arg_init_method(weight)

    def _allocate(self, *shape):
        return nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device))

    def _new_bias(self, size):
        return nn.init.uniform_(self._allocate(size), -0.1, 0.1) if self.add_bias else None

    def _new_weight(self, *shape):
        self.weight = self._allocate(*shape)
        self.device = self.weight.device
        mark(self.weight, self.weight_partition_dim, self.stride)
        if not self.weight.is_meta:
            self.init_weight_cpu()

    def init_weight_cpu(self):
        _initialize_parameter_cpu(self.weight, self.weight_partition_dim, self._init_weight, self.stride)


class ColumnParallelLinear(BaseParallelLinear):
    weight_partition_dim = 0

    def __init__(self, input_size, output_size, bias=True, gather_output=True, **options):
        super().__init__(input_size, bias, **options)
        self.output_size, self.gather_output = output_size, gather_output
        self.output_size_per_partition = divide(output_size, world.tp)
        self.initialize_weight_and_bias()

    def initialize_weight_and_bias(self):
        self._new_weight(self.output_size_per_partition, self.input_size)
        self.bias = self._new_bias(self.output_size if self.gather_output else self.output_size_per_partition)
        if self.add_bias and not self.gather_output:
            mark(self.bias, 0, self.stride)


class RowParallelLinear(BaseParallelLinear):
    weight_partition_dim = 1

    def __init__(self, input_size, output_size, bias=True, input_is_parallel=False, **options):
        super().__init__(input_size, bias, **options)
        self.output_size, self.input_is_parallel = output_size, input_is_parallel
        self.input_size_per_partition = divide(input_size, world.tp)
        self.initialize_weight_and_bias()

    def initialize_weight_and_bias(self):
        self._new_weight(self.output_size, self.input_size_per_partition)
        self.bias = self._new_bias(self.output_size)
        if self.add_bias:
            self.bias.sequence_parallel_enabled = self.sequence_parallel_enabled
