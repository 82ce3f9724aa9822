"""The command-line options that several generations of arguments have, and what follows from them."""

import logging
import os
from dataclasses import field
from math import gcd
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from neuronpar.arithmetic import choices, divisors

logger = logging.getLogger(__name__)

HELP = {
    "skip_cache_push": "Keep compiled graphs out of the Hub's cache.",
    "zero_1": "Share the optimizer's state out over the data-parallel ranks.",
    "tensor_parallel_size": "Ranks that each layer is cut over.",
    "disable_sequence_parallel": "Keep whole sequences on every tensor-parallel rank.",
    "pipeline_parallel_size": "Stages that the layers are dealt over.",
    "pipeline_parallel_num_microbatches": "Parts of a batch; -1 is one for each example.",
    "kv_size_multiplier": "Copies of each KV head. Default: the fewest that work.",
    "num_local_ranks_per_step": "Ranks of one host that load or save at the same time.",
    "use_xser": "Save shards in torch-xla's format, a file for each tensor.",
    "async_save": "Save in the background, at a cost in host memory.",
    "fuse_qkv": "Hold the Q, K and V projections in one weight.",
    "recompute_causal_mask": "Build the causal mask in each layer, ignoring a custom one.",
    "overwrite_output_dir": "Allow an output folder that is not empty.",
    "stochastic_rounding_enabled": "Round to bf16 stochastically.",
    "optimizer_use_master_weights": "With zero_1, update fp32 copies.",
    "optimizer_use_fp32_grad_acc": "With zero_1, sum gradients in fp32.",
    "optimizer_save_master_weights_in_ckpt": "Save the fp32 copies too.",
    "enable_throughput_metrics": "Log tokens per second.",
    "enable_mfu_metrics": "Log the share of peak FLOPs in use.",
    "enable_efficiency_metrics": "Log where a step's time goes.",
    "metrics_window_size": "Steps that metrics are averaged over.",
    "dataloader_prefetch_size": "Batches sent to the device early.",
}


def option(default: Any, text: str, *, later: bool = False, **parser_options: Any) -> Any:
    """A command-line option. Those of later releases are keyword-only, to keep the positional order."""
    return field(default=default, kw_only=later, metadata={"help": text, **parser_options})


def fold_accumulation(args: Any, *, evaluates: bool) -> None:
    """A pipeline accumulates over its microbatches, so the steps become one larger batch."""
    if (steps := args.gradient_accumulation_steps) > 1:
        logger.info("the pipeline takes %d gradient accumulation steps as one batch", steps)
        args.per_device_train_batch_size *= steps
        args.per_device_eval_batch_size *= steps
        args.gradient_accumulation_steps = 1
    if args.pipeline_parallel_num_microbatches == -1:
        args.pipeline_parallel_num_microbatches = args.per_device_train_batch_size
    count = args.pipeline_parallel_num_microbatches
    batches = {"training": args.per_device_train_batch_size}
    if evaluates:
        batches["evaluation"] = args.per_device_eval_batch_size
    if count < 1 or any(size % count for size in batches.values()):
        sizes = " and ".join(f"{size} for {use}" for use, size in batches.items())
        raise ValueError(
            f"{count} microbatches do not divide the per-device batches of {sizes} (gradient accumulation "
            f"included); pipeline_parallel_num_microbatches can be {choices(divisors(gcd(*batches.values())))}"
        )


def config_fields(args: Any) -> dict[str, Any]:
    """The fields of `trn_config` that every generation takes from its arguments in the same way."""
    checkpoint = args.resume_from_checkpoint
    if checkpoint is None and args.output_dir is not None and os.path.isdir(args.output_dir):
        checkpoint = get_last_checkpoint(args.output_dir)
    return {
        "tensor_parallel_size": args.tensor_parallel_size,
        "sequence_parallel_enabled": not args.disable_sequence_parallel,
        "kv_size_multiplier": args.kv_size_multiplier,
        "pipeline_parallel_size": args.pipeline_parallel_size,
        "pipeline_parallel_num_microbatches": args.pipeline_parallel_num_microbatches,
        "pipeline_parallel_use_zero1_optimizer": args.zero_1,
        "checkpoint_dir": checkpoint,
        "num_local_ranks_per_step": args.num_local_ranks_per_step,
        "use_xser": args.use_xser,
        "async_save": args.async_save,
        "fuse_qkv": args.fuse_qkv,
        "recompute_causal_mask": args.recompute_causal_mask,
    }
