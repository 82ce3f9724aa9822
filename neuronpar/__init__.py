"""Move model weights between Hugging Face, AWS Neuron, Megatron-Core, FSDP and DeepSpeed layouts.

The names in `__all__` are the public surface. Each is imported on first use, so that importing the
package costs nothing and needs neither torch nor NumPy.

The examples in the docstrings run in a clone, after `import neuronpar as npar, neuronpar.testing, numpy as np`.
"""

from importlib import import_module

__version__ = "0.2.0"

_EXPORTS = {
    "errors": ("NeuronparError", "CheckpointError", "LayoutError", "OutputError", "SyncError", "CheckpointWarning"),
    "jobs.convert": ("convert", "Conversion"),
    "jobs.verify": ("verify",),
    "jobs.recover": ("recover",),
    "jobs.inspect": ("inspect", "Inspection", "TensorInfo", "OptimizerInfo"),
    "jobs.latest_checkpoint": ("latest_checkpoint",),
    "jobs.open_checkpoint": ("open_checkpoint", "Checkpoint", "LazyTensor"),
    "jobs.load_shard": ("load_shard",),
    "jobs.load_into": ("load_into",),
    "jobs.save_shard": ("save_shard",),
    "jobs.sync": ("Sync", "Synced"),
    "checkpoint.reports": ("Report", "Verification", "Mismatch", "Distance", "Health"),
    "layouts.fitting": ("Fit",),
    "live.saving": ("Saved",),
    "jobs.verify_shards": ("verify_shards",),
    "models": ("Family", "Row", "Role", "Custom", "Split", "register_family"),
    "compat.optimum_neuron.consolidate": (
        "consolidate_model_parallel_checkpoints", "consolidate_model_parallel_checkpoints_to_unified_checkpoint",
    ),
    "ops": (
        "copy", "shard", "shard_of", "unshard", "fuse_qkv", "split_qkv", "fuse_gate_up", "split_gate_up",
        "replicate_kv", "pad_vocab", "fingerprint", "dedup", "set_num_threads", "get_num_threads",
    ),
    "layouts": ("HuggingFace", "Neuron", "Megatron", "DCP", "DeepSpeed", "VLLM", "Rank"),
    "compat.config": ("TrainingNeuronConfig",),
    "compat.arguments": (
        "NeuronTrainingArgumentsMixin", "NeuronTrainingArguments", "Seq2SeqNeuronTrainingArguments",
    ),
    "compat.state": ("NeuronPartialState", "NeuronAcceleratorState", "SharedDict"),
    "compat.enums": ("AutocastBackend", "NeuronDistributedType"),
    "_core": ("HashableSlice",),
    "compat.fx": ("ParameterSlice", "ParameterMeta", "ParallelExecutionCtx", "Config"),
    "compat.synchronizer": ("ParamType", "BaseSynchronizer", "HF2MGSynchronizer", "MG2HFSynchronizer"),
    "compat.patch.hook": ("patch",),
}  # fmt: skip
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)
_NEEDS = {
    "compat.config": ("torch",),
    "compat.fx": ("torch",),
    "compat.synchronizer": ("torch",),
    "compat.state": ("torch", "accelerate"),
    "compat.arguments": ("torch", "accelerate", "transformers"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'neuronpar' has no attribute {name!r}")
    try:
        value = globals()[name] = getattr(import_module(f"neuronpar.{_MODULE_OF[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "accelerate"):
            raise
        message = f"neuronpar.{name} needs {error.name}, which neuronpar's `train` extra installs"
        raise ModuleNotFoundError(message, name=error.name) from None
    return value


def __dir__() -> list[str]:
    """Without the names whose library is missing, since `help` and its kin fetch all that are listed."""
    is_installed = import_module("neuronpar.compat.sources").is_installed
    usable = (module for module in _EXPORTS if all(map(is_installed, _NEEDS.get(module, ()))))
    return [*(name for module in usable for name in _EXPORTS[module]), "__all__", "__version__"]
