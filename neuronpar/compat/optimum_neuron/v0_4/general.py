"""Checks and completes the general fields, which mean what they do in transformers 4."""

import json
import os
import socket
import time
from typing import Any

from transformers import integrations
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, SchedulerType
from transformers.training_args import OptimizerNames, _convert_str_dict

from neuronpar.compat.optimum_neuron.v0_4.fields import LOG_LEVELS, GeneralFields


def complete(args: GeneralFields, json_fields: list[str]) -> None:
    """The types of the exceptions are upstream's."""
    for name in json_fields:
        if isinstance(text := getattr(args, name), str) and text.startswith("{"):
            setattr(args, name, _convert_str_dict(json.loads(text)))
    _complete_names(args)
    args.eval_strategy = IntervalStrategy(args.eval_strategy)
    args.logging_strategy = IntervalStrategy(args.logging_strategy)
    args.save_strategy = SaveStrategy(args.save_strategy)
    args.lr_scheduler_type = SchedulerType(args.lr_scheduler_type)
    args.optim = OptimizerNames(args.optim)
    if args.logging_strategy == "steps":
        args.logging_steps = _interval("logging_steps", args.logging_steps)
    if args.save_strategy == "steps":
        args.save_steps = _interval("save_steps", args.save_steps)
    args.accelerator_config = _accelerator_config(args.accelerator_config)
    args.report_to = _trackers(args.report_to)
    _check(args)


def _complete_names(args: GeneralFields) -> None:
    args.output_dir = os.path.expanduser("trainer_output" if args.output_dir is None else args.output_dir)
    if args.logging_dir is None:
        run = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}"
        args.logging_dir = os.path.join(args.output_dir, "runs", run)
    args.logging_dir = os.path.expanduser(args.logging_dir)
    if args.run_name is None:
        args.run_name = args.output_dir


def _interval(name: str, steps: float) -> float:
    if steps <= 1:
        return steps
    if steps % 1:
        raise ValueError(f"{name} can be a whole number of updates, or a share of them below 1, not {steps}")
    return int(steps)


def _accelerator_config(given: Any) -> Any:
    if isinstance(given, AcceleratorConfig):
        return given
    if given is None or isinstance(given, dict):
        return AcceleratorConfig(**(given or {}))
    if isinstance(given, type):
        raise NotImplementedError(f"accelerator_config is the class {given.__name__}; give an instance of it")
    return AcceleratorConfig.from_json_file(given)


def _trackers(given: list[str] | str | None) -> list[str]:
    names = given if isinstance(given, list) else ["all" if given is None else given]
    if names == ["all"]:
        return list(integrations.get_available_reporting_integrations())
    return [] if names == ["none"] else names


def _check(args: GeneralFields) -> None:
    for level in (args.log_level, args.log_level_replica):
        if level not in LOG_LEVELS:
            raise KeyError(f"a log level can be one of {', '.join(LOG_LEVELS)}, not {level!r}")
    if args.logging_strategy == "steps" and args.logging_steps == 0:
        raise ValueError("logging_steps cannot be 0; to log nothing, use logging_strategy='no'")
    if args.lr_scheduler_type == "reduce_lr_on_plateau" and args.eval_strategy == "no":
        raise ValueError("reduce_lr_on_plateau follows an evaluation, and none is run; use another schedule")
    if not 0 <= args.warmup_ratio <= 1:
        raise ValueError(f"warmup_ratio can be 0 to 1, not {args.warmup_ratio}")
    if not isinstance(args.warmup_steps, int) or args.warmup_steps < 0:
        raise ValueError(
            f"warmup_steps can be an integer of 0 or more, not {args.warmup_steps!r}; "
            "for a share of the updates, use warmup_ratio"
        )
    if args.dataloader_prefetch_factor is not None and args.dataloader_num_workers == 0:
        raise ValueError("dataloader_prefetch_factor needs dataloader_num_workers to be 1 or more")
    if args.do_eval or args.eval_strategy != "no":
        raise RuntimeError("optimum-neuron 0.4 cannot evaluate; leave do_eval and eval_strategy unset")
