"""The fields of optimum-neuron 0.4's arguments, in runs that a release either has or lacks.

A dataclass takes its bases' fields from the last base to the first, which gives the positional order.
Of a union with None, `HfArgumentParser` reads the second type from the command line.
"""

# ruff: noqa: RUF009  (`option` returns a dataclasses.field)

from dataclasses import dataclass, field
from typing import Any

from transformers.trainer_utils import IntervalStrategy, SaveStrategy, SchedulerType
from transformers.training_args import OptimizerNames, trainer_log_levels

from neuronpar.compat.optimum_neuron.options import HELP, option

LOG_LEVELS: dict[str, int] = {**trainer_log_levels, "silent": 100}
_DictOrJson = dict[str, Any] | str | None  # the text is JSON


@dataclass
class GeneralFields:
    default_optim = "adamw_torch"

    output_dir: str | None = option(None, "Where checkpoints go. Default: trainer_output.")
    overwrite_output_dir: bool = option(False, HELP["overwrite_output_dir"])
    do_train: bool = option(False, "Tells the script to train.")
    do_eval: bool = option(False, "Must stay off, since the trainer cannot evaluate.")
    eval_strategy: IntervalStrategy | str = option("no", "Must stay no, since the trainer cannot evaluate.")
    per_device_train_batch_size: int = option(1, "Examples in a training batch of one copy of the model.")
    per_device_eval_batch_size: int = option(1, "Examples in an evaluation batch of one copy of the model.")
    gradient_accumulation_steps: int = option(1, "Batches whose gradients make one update.")

    learning_rate: float = option(5e-5, "The schedule's peak rate.")
    weight_decay: float = option(0.0, "The optimizer's decay of weights.")
    adam_beta1: float = option(0.9, "How slowly Adam's first moment forgets.")
    adam_beta2: float = option(0.999, "How slowly Adam's second moment forgets.")
    adam_epsilon: float = option(1e-8, "What Adam adds to its denominator.")
    max_grad_norm: float = option(1.0, "Gradients are clipped to this norm.")
    num_train_epochs: float = option(3.0, "Passes over the data.")
    max_steps: int = option(-1, "Updates to make. If positive, it replaces num_train_epochs.")
    lr_scheduler_type: SchedulerType | str = option("linear", "The shape of the learning rate's schedule.")
    lr_scheduler_kwargs: _DictOrJson = field(default_factory=dict, metadata={"help": "Settings for that."})
    warmup_ratio: float = option(0.0, "The share of all updates over which the rate rises.")
    warmup_steps: int = option(0, "Updates over which the rate rises. If positive, it replaces warmup_ratio.")

    log_level: str = option("info", "optimum's log level on the rank that logs.", choices=list(LOG_LEVELS))
    log_level_replica: str = option("silent", "Its level on the other ranks.", choices=list(LOG_LEVELS))
    logging_dir: str | None = option(None, "Where TensorBoard's files go. Default: under output_dir/runs.")
    logging_strategy: IntervalStrategy | str = option("steps", "When to log.")
    logging_first_step: bool = option(False, "Log after the first update too.")
    logging_steps: float = option(500, "Updates between logs or, below 1, their share of all updates.")
    save_strategy: SaveStrategy | str = option("steps", "When to save a checkpoint.")
    save_steps: float = option(500, "Updates between checkpoints or, below 1, their share of all updates.")
    save_total_limit: int | None = option(None, "Checkpoints to keep. Default: all.")
    save_only_model: bool = option(False, "Leave the optimizer and the schedule out of checkpoints.")
    restore_callback_states_from_checkpoint: bool = option(False, "On resuming, load callbacks' states too.")

    seed: int = option(42, "Starts the random number generators.")
    bf16: bool = option(False, "Compute in bfloat16.")
    dataloader_drop_last: bool = option(False, "Skip a last batch that is not full.")
    eval_steps: float | None = option(None, "Has no effect, since the trainer cannot evaluate.")
    dataloader_num_workers: int = option(0, "Extra processes that load data.")
    dataloader_prefetch_factor: int | None = option(None, "Batches that each of those loads early.")
    run_name: str | None = option(None, "What experiment trackers call this run. Default: output_dir.")
    disable_tqdm: bool | None = option(None, "Hide progress bars. Default: where warnings are hidden.")
    remove_unused_columns: bool | None = option(True, "Drop the data's columns that the model does not take.")
    label_names: list[str] | None = option(None, "The keys of a batch that hold labels.")
    accelerator_config: _DictOrJson = option(
        None, "The accelerator's settings, or the path of a file of them."
    )
    label_smoothing_factor: float = option(0.0, "The share of a label's weight that is spread over all.")

    optim: OptimizerNames | str = option(default_optim, "The optimizer. The trainer has adamw_torch and sgd.")
    optim_args: str | None = option(None, "More settings for the optimizer, as key=value,key=value.")
    report_to: list[str] | str | None = option(None, "A tracker, none, or all that are installed (default).")
    resume_from_checkpoint: str | None = option(None, "The checkpoint's folder that the script resumes from.")
    gradient_checkpointing: bool = option(False, "Compute activations again in the backward pass.")
    gradient_checkpointing_kwargs: _DictOrJson = option(None, "Settings for gradient_checkpointing.")
    use_liger_kernel: bool | None = option(False, "Ask for Liger's kernels, which Neuron cores do not run.")
    average_tokens_across_devices: bool | None = option(False, "Count the loss's tokens over all copies.")

    dataloader_prefetch_size: int | None = option(None, HELP["dataloader_prefetch_size"])
    skip_cache_push: bool = option(False, HELP["skip_cache_push"])
    use_autocast: bool = option(False, "With bf16, keep fp32 weights and cast with torch.autocast.")
    zero_1: bool = option(True, HELP["zero_1"])
    stochastic_rounding_enabled: bool = option(True, HELP["stochastic_rounding_enabled"])


@dataclass
class MasterWeightFields(GeneralFields):
    """Since 0.4.1."""

    optimizer_use_master_weights: bool = option(True, HELP["optimizer_use_master_weights"])
    optimizer_use_fp32_grad_acc: bool = option(True, HELP["optimizer_use_fp32_grad_acc"])


@dataclass
class ShardingFields(GeneralFields):
    optimizer_save_master_weights_in_ckpt: bool = option(False, HELP["optimizer_save_master_weights_in_ckpt"])
    tensor_parallel_size: int = option(1, HELP["tensor_parallel_size"])
    disable_sequence_parallel: bool = option(False, HELP["disable_sequence_parallel"])
    pipeline_parallel_size: int = option(1, HELP["pipeline_parallel_size"])
    pipeline_parallel_num_microbatches: int = option(-1, HELP["pipeline_parallel_num_microbatches"])
    kv_size_multiplier: int | None = option(None, HELP["kv_size_multiplier"])
    num_local_ranks_per_step: int = option(8, HELP["num_local_ranks_per_step"])
    use_xser: bool = option(True, HELP["use_xser"])
    async_save: bool = option(False, HELP["async_save"])
    fuse_qkv: bool = option(False, HELP["fuse_qkv"])
    recompute_causal_mask: bool = option(True, HELP["recompute_causal_mask"])


@dataclass
class MetricFields:
    """Since 0.4.2."""

    enable_throughput_metrics: bool = option(True, HELP["enable_throughput_metrics"])
    enable_mfu_metrics: bool = option(True, HELP["enable_mfu_metrics"])
    enable_efficiency_metrics: bool = option(True, HELP["enable_efficiency_metrics"])
    metrics_window_size: int = option(50, HELP["metrics_window_size"])
