# The names that __init__.py imports on first use, for type checkers and editors.
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from neuronpar._core import HashableSlice
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.reports import Distance, Health, Mismatch, Report, Verification
from neuronpar.compat.arguments import (
    NeuronTrainingArguments,
    NeuronTrainingArgumentsMixin,
    Seq2SeqNeuronTrainingArguments,
)
from neuronpar.compat.config import TrainingNeuronConfig
from neuronpar.compat.enums import AutocastBackend, NeuronDistributedType
from neuronpar.compat.fx import Config, ParallelExecutionCtx, ParameterMeta, ParameterSlice
from neuronpar.compat.optimum_neuron.consolidate import (
    consolidate_model_parallel_checkpoints,
    consolidate_model_parallel_checkpoints_to_unified_checkpoint,
)
from neuronpar.compat.patch.hook import patch
from neuronpar.compat.state import NeuronAcceleratorState, NeuronPartialState, SharedDict
from neuronpar.compat.synchronizer import BaseSynchronizer, HF2MGSynchronizer, MG2HFSynchronizer, ParamType
from neuronpar.errors import (
    CheckpointError,
    CheckpointWarning,
    LayoutError,
    NeuronparError,
    OutputError,
    SyncError,
)
from neuronpar.jobs.convert import Conversion, convert
from neuronpar.jobs.inspect import Inspection, OptimizerInfo, TensorInfo, inspect
from neuronpar.jobs.latest_checkpoint import latest_checkpoint
from neuronpar.jobs.load_into import load_into
from neuronpar.jobs.load_shard import load_shard
from neuronpar.jobs.open_checkpoint import Checkpoint, LazyTensor, open_checkpoint
from neuronpar.jobs.recover import recover
from neuronpar.jobs.sync import Sync, Synced
from neuronpar.jobs.verify import verify
from neuronpar.jobs.verify_shards import verify_shards
from neuronpar.layouts import DCP, VLLM, DeepSpeed, HuggingFace, Layout, Megatron, Neuron, Rank
from neuronpar.layouts.contents import Policy
from neuronpar.layouts.fitting import Fit
from neuronpar.live.saving import Saved
from neuronpar.live.state_dict import State
from neuronpar.models import Custom, Family, Role, Row, Split, register_family
from neuronpar.models.config import ConfigLike
from neuronpar.ops import (
    copy,
    dedup,
    fingerprint,
    fuse_gate_up,
    fuse_qkv,
    get_num_threads,
    pad_vocab,
    replicate_kv,
    set_num_threads,
    shard,
    shard_of,
    split_gate_up,
    split_qkv,
    unshard,
)

__version__: str
__all__ = [
    "DCP",
    "VLLM",
    "AutocastBackend",
    "BaseSynchronizer",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "Config",
    "Conversion",
    "Custom",
    "DeepSpeed",
    "Distance",
    "Family",
    "Fit",
    "HF2MGSynchronizer",
    "HashableSlice",
    "Health",
    "HuggingFace",
    "Inspection",
    "LayoutError",
    "LazyTensor",
    "MG2HFSynchronizer",
    "Megatron",
    "Mismatch",
    "Neuron",
    "NeuronAcceleratorState",
    "NeuronDistributedType",
    "NeuronPartialState",
    "NeuronTrainingArguments",
    "NeuronTrainingArgumentsMixin",
    "NeuronparError",
    "OptimizerInfo",
    "OutputError",
    "ParallelExecutionCtx",
    "ParamType",
    "ParameterMeta",
    "ParameterSlice",
    "Rank",
    "Report",
    "Role",
    "Row",
    "Saved",
    "Seq2SeqNeuronTrainingArguments",
    "SharedDict",
    "Split",
    "Sync",
    "SyncError",
    "Synced",
    "TensorInfo",
    "TrainingNeuronConfig",
    "Verification",
    "consolidate_model_parallel_checkpoints",
    "consolidate_model_parallel_checkpoints_to_unified_checkpoint",
    "convert",
    "copy",
    "dedup",
    "fingerprint",
    "fuse_gate_up",
    "fuse_qkv",
    "get_num_threads",
    "inspect",
    "latest_checkpoint",
    "load_into",
    "load_shard",
    "open_checkpoint",
    "pad_vocab",
    "patch",
    "recover",
    "register_family",
    "replicate_kv",
    "save_shard",
    "set_num_threads",
    "shard",
    "shard_of",
    "split_gate_up",
    "split_qkv",
    "unshard",
    "verify",
    "verify_shards",
]

@overload
def save_shard(
    module_or_dict: State,
    dst: PathLike,
    layout: Layout | str | None = ...,
    rank: Rank | None = ...,
    config: ConfigLike | None = ...,
    *,
    to: Layout | str | None = ...,
    dtype: object = ...,
    async_save: Literal[False] = ...,
    overwrite: bool = ...,
    fsync: bool = ...,
    check_replicas: bool = ...,
    replicas: Policy = ...,
    ignore: Collection[str] = ...,
    threads: int | None = ...,
    collective: bool = ...,
    group: Any = ...,
    timeout: float = ...,
    save_id: int | str | None = ...,
    optimizer: Any = ...,
    extra: Mapping[str, Any] | None = ...,
    merge_adapter: bool = ...,
) -> Saved: ...
@overload
def save_shard(
    module_or_dict: State,
    dst: PathLike,
    layout: Layout | str | None = ...,
    rank: Rank | None = ...,
    config: ConfigLike | None = ...,
    *,
    to: Layout | str | None = ...,
    dtype: object = ...,
    async_save: Literal[True],
    overwrite: bool = ...,
    fsync: bool = ...,
    check_replicas: bool = ...,
    replicas: Policy = ...,
    ignore: Collection[str] = ...,
    threads: int | None = ...,
    collective: bool = ...,
    group: Any = ...,
    timeout: float = ...,
    save_id: int | str | None = ...,
    optimizer: Any = ...,
    extra: Mapping[str, Any] | None = ...,
    merge_adapter: bool = ...,
) -> Future[Saved]: ...
@overload
def save_shard(
    module_or_dict: State,
    dst: PathLike,
    layout: Layout | str | None = ...,
    rank: Rank | None = ...,
    config: ConfigLike | None = ...,
    *,
    to: Layout | str | None = ...,
    dtype: object = ...,
    async_save: bool,
    overwrite: bool = ...,
    fsync: bool = ...,
    check_replicas: bool = ...,
    replicas: Policy = ...,
    ignore: Collection[str] = ...,
    threads: int | None = ...,
    collective: bool = ...,
    group: Any = ...,
    timeout: float = ...,
    save_id: int | str | None = ...,
    optimizer: Any = ...,
    extra: Mapping[str, Any] | None = ...,
    merge_adapter: bool = ...,
) -> Saved | Future[Saved]: ...
