"""Our slice logic under the names and signatures of `transformations_utils`.

The two spec classes lend their methods to upstream's, which stay in place. So specs that exist already, and
users' subclasses, get them too, and remain instances of upstream's base class.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import import_module
from math import gcd
from typing import Any, TypeAlias

import torch

from neuronpar.compat.optimum_neuron.slicing import dicts, tables
from neuronpar.compat.optimum_neuron.slicing.blocks import Blocks, by_heads, join, split
from neuronpar.compat.optimum_neuron.slicing.dicts import ByRank, Tensors
from neuronpar.errors import LayoutError

Metadata: TypeAlias = Mapping[str, Mapping[str, Any]]  # by the parameter's live name


def _place() -> tuple[int, int]:
    """This process's TP rank, and the TP size."""
    state = import_module("neuronx_distributed.parallel_layers.parallel_state")
    return state.get_tensor_model_parallel_rank(), state.get_tensor_model_parallel_size()


def create_local_weight_with_padding(
    full_weight: torch.Tensor, partition_dim: int, stride: int, out_weight: torch.Tensor | None = None
) -> torch.Tensor:
    """This rank's share. Nothing is padded: where TP does not divide the axis, the last share is shorter."""
    rank, tp = _place()
    length = full_weight.shape[partition_dim]
    share = -(-length // tp)
    if share % stride or rank * (share // stride) >= length:
        raise LayoutError(
            f"axis {partition_dim} of a weight of shape {tuple(full_weight.shape)} does not divide over "
            f"{tp} ranks with stride {stride}"
        )
    blocks = full_weight.detach().split(share // stride, partition_dim)
    return join(blocks[rank::tp], partition_dim, out_weight)


def create_local_fused_weight(
    tp_rank: int,
    tp_size: int,
    individual_weights: Iterable[torch.Tensor],
    partition_dim: int,
    fuse_axis: int,
    out_weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """A rank's block of each weight, joined on `fuse_axis`."""
    cut = split(partition_dim, tp_size)
    blocks = [block for weight in individual_weights for block in cut.blocks(weight, tp_rank)]
    return join(blocks, fuse_axis, out_weight)


def to_original_weights(
    transformations_specs: Iterable[Any],
    sharded_state_dicts: ByRank,
    parameters_metadata: Metadata,
    **peft_kwargs: Any,
) -> Tensors:
    """Hugging Face's tensors from all TP ranks' shards. Of a replicated tensor it returns rank 0's."""
    if (adapter := peft_kwargs.get("adapter_name")) is not None:
        parameters_metadata = {
            name: entry
            for name, entry in parameters_metadata.items()
            if "base_layer" in name or dicts.adapter_of(name) == adapter
        }
    full: Tensors = {}
    used = set()
    for specs in transformations_specs:
        tensors, names = specs.to_original_weights(sharded_state_dicts, parameters_metadata)
        full.update(tensors)
        used.update(names)
    for live, entry in parameters_metadata.items():
        name = dicts.saved_name(live)
        if name in sharded_state_dicts and name not in full and live not in used:
            shards = sharded_state_dicts[name]
            if entry["tensor_model_parallel"]:
                cut = split(entry["partition_dim"], len(shards), entry.get("partition_stride", 1))
                full[name] = cut.full(shards, name)
            else:
                full[name] = shards[0]
    return full


class _Spec:
    """One table covers base weights and adapters, so the spec's `peft_type` makes no difference."""

    def _adapt_state_dict(
        self: Any,
        module_fully_qualified_name: str,
        named_parameters: Tensors,
        orig_state_dict: Tensors,
        upstanding_sharded_params: Tensors,
        inplace: bool = False,
    ) -> Tensors:
        rank, tp = _place()
        own = _within(module_fully_qualified_name, named_parameters)
        dims = {name: one.partition_dim for name, one in own.items() if hasattr(one, "partition_dim")}
        table = tables.of(self, module_fully_qualified_name, tp, dims)
        state = orig_state_dict if inplace else dict(orig_state_dict)
        dicts.cut(table, state, upstanding_sharded_params, rank, own)
        return state

    def _to_original_weights(
        self: Any,
        module_fully_qualified_name: str,
        sharded_state_dicts: ByRank,
        parameters_metadata: Metadata,
    ) -> tuple[Tensors, list[str]]:
        own = _within(module_fully_qualified_name, parameters_metadata)
        dims = {name: entry["partition_dim"] for name, entry in own.items() if "partition_dim" in entry}
        table = tables.of(self, module_fully_qualified_name, self.tp_size, dims)
        return dicts.merge(table, sharded_state_dicts, own)

    _lora_adapt_state_dict = _adapt_state_dict
    _lora_to_original_weights = _to_original_weights


class FusedLinearsSpec(_Spec):
    """It has no methods besides the two directions."""


class GQAQKVColumnParallelLinearSpec(_Spec):
    @staticmethod
    def compute_query_indices_for_rank(
        tp_size: int,
        tp_rank: int,
        num_attention_heads: int,
        num_key_value_heads: int,
        kv_size_multiplier: int,
    ) -> torch.Tensor:
        """The query heads that a rank holds, in its order."""
        query, _ = by_heads(tp_size, num_attention_heads, num_key_value_heads, kv_size_multiplier)
        return torch.tensor(query.held[tp_rank])

    @staticmethod
    def create_kv_proj_local_weight_from_regular_weight(
        weight_data: torch.Tensor, kv_size_multiplier: int, output_size_per_partition: int
    ) -> torch.Tensor:
        """This rank's rows of the weight as if it were repeated, which it never is."""
        rank, tp = _place()
        rows = len(weight_data)
        if rows * kv_size_multiplier != output_size_per_partition * tp:
            raise LayoutError(
                f"{kv_size_multiplier} copies of {rows} rows are not {tp} ranks' {output_size_per_partition} each"
            )
        size = gcd(rows, output_size_per_partition)
        total, each = rows // size, output_size_per_partition // size
        held = [[(one * each + block) % total for block in range(each)] for one in range(tp)]
        return Blocks(0, total, held).local(weight_data, rank)

    @staticmethod
    def create_query_or_output_projection_local_weight_from_regular_weight(
        weight_data: torch.Tensor,
        num_attention_heads: int,
        num_key_value_heads: int,
        kv_size_multiplier: int,
        query_or_output_proj: str,
    ) -> torch.Tensor:
        """This rank's heads: rows of the query projection, or columns of the output projection."""
        rank, tp = _place()
        cut = _heads(query_or_output_proj, tp, num_attention_heads, num_key_value_heads, kv_size_multiplier)
        return cut.local(weight_data, rank)

    @staticmethod
    def create_gqa_query_or_output_projection_weight_from_full_weight(
        full_weight: torch.Tensor,
        tp_size: int,
        num_attention_heads: int,
        num_key_value_heads: int,
        kv_size_multiplier: int,
        query_or_output: str,
    ) -> torch.Tensor:
        """Puts the heads of all ranks' shards, joined in rank order, back in Hugging Face's order."""
        cut = _heads(query_or_output, tp_size, num_attention_heads, num_key_value_heads, kv_size_multiplier)
        return cut.full(full_weight.tensor_split(tp_size, cut.axis))


def _heads(projection: str, tp: int, heads: int, kv_heads: int, multiplier: int) -> Blocks:
    if projection not in ("query", "output"):
        raise ValueError(f"the projection must be 'query' or 'output', not {projection!r}")
    query, _ = by_heads(tp, heads, kv_heads, multiplier)
    return query if projection == "query" else query._replace(axis=1)


def _within(module: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if name.startswith(f"{module}.")}
