# The names that __init__.py imports on first use, for type checkers and editors.
from neuronpar._core import HashableSlice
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
from neuronpar.jobs.convert import convert
from neuronpar.jobs.inspect import inspect
from neuronpar.jobs.load_into import load_into
from neuronpar.jobs.load_shard import load_shard
from neuronpar.jobs.open_checkpoint import open_checkpoint
from neuronpar.jobs.recover import recover
from neuronpar.jobs.save_shard import save_shard
from neuronpar.jobs.sync import Sync
from neuronpar.jobs.verify import verify
from neuronpar.jobs.verify_shards import verify_shards
from neuronpar.layouts import HuggingFace, Megatron, Neuron, Rank
from neuronpar.models import Custom, Family, Role, Row, Split, register_family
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
    "AutocastBackend",
    "BaseSynchronizer",
    "CheckpointError",
    "CheckpointWarning",
    "Config",
    "Custom",
    "Family",
    "HF2MGSynchronizer",
    "HashableSlice",
    "HuggingFace",
    "LayoutError",
    "MG2HFSynchronizer",
    "Megatron",
    "Neuron",
    "NeuronAcceleratorState",
    "NeuronDistributedType",
    "NeuronPartialState",
    "NeuronTrainingArguments",
    "NeuronTrainingArgumentsMixin",
    "NeuronparError",
    "OutputError",
    "ParallelExecutionCtx",
    "ParamType",
    "ParameterMeta",
    "ParameterSlice",
    "Rank",
    "Role",
    "Row",
    "Seq2SeqNeuronTrainingArguments",
    "SharedDict",
    "Split",
    "Sync",
    "SyncError",
    "TrainingNeuronConfig",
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
