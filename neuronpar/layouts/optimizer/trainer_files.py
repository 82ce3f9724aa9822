"""Reading the small files that transformers' Trainer saves. optimum-neuron's has files of the same names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import Any

from neuronpar import storage
from neuronpar.errors import if_usable
from neuronpar.formats import jsonfile, limits, torchzip
from neuronpar.formats.pickles import Record
from neuronpar.layouts.training import Schedule, Settings, Training, peak

TRANSFORMERS = "transformers"
STATE, SCHEDULER, ARGUMENTS = "trainer_state.json", "scheduler.pt", "training_args.bin"
REMADE = (STATE, SCHEDULER)  # the ones that it needs, which are made if they were not kept
_RANDOM = r"rng_state(_\d+)?\.pth"
FILES = re.compile(rf"trainer_state\.json|scheduler\.pt|training_args\.bin|scaler\.pt|{_RANDOM}")
_STYLES = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}


def parts(root: str) -> list[str]:
    return list(filter(FILES.fullmatch, storage.listdir(root)))


def content(file: str | bytes) -> bytes:
    return file if isinstance(file, bytes) else storage.read_bytes(file, limits.PICKLE_BYTES)


def with_files(run: Training, root: str, trainer: str = TRANSFORMERS) -> Training:
    """With the trainer's files in `root`, and what they say."""
    files = {name: storage.join(root, name) for name in parts(root)}
    if not files:
        return run
    run = replace(run, files={**run.files, trainer: files})
    state = jsonfile.read(files[STATE]) if STATE in files else {}
    if type(state.get("global_step")) is int:
        run = replace(run, iteration=state["global_step"])
    with if_usable(LookupError, TypeError, ValueError, ArithmeticError):  # the run goes on without these
        stated = _arguments(files.get(ARGUMENTS))
        run = replace(run, schedule=_schedule(stated, int(state["max_steps"]), run.usual))
        replicas = run.replicas or sum(bool(re.fullmatch(_RANDOM, name)) for name in files)  # one for each
        batch = int(stated["per_device_train_batch_size"]) * int(stated["gradient_accumulation_steps"])
        batch *= replicas * max(int(stated.get("_n_gpu", 1)), 1)
        if batch and run.samples is None:
            run = replace(run, samples=run.iteration * batch)
    return run


def _arguments(path: str | bytes | None) -> Mapping[str, Any]:
    """The training arguments by name, or none if they cannot be read."""
    with if_usable():
        saved = torchzip.read(path) if isinstance(path, str) else None
        if isinstance(saved, Record) and isinstance(saved.state, dict):
            return saved.state
    return {}


def _schedule(stated: Mapping[str, Any], total: int, settings: Settings) -> Schedule:
    style = stated["lr_scheduler_type"]
    style = str(style.args[0] if isinstance(style, Record) else style)  # a member of an enum
    warmup = stated.get("warmup_steps") or stated.get("warmup_ratio") or 0
    options = stated.get("lr_scheduler_kwargs")
    options = options if isinstance(options, dict) else {}
    least = options.get("min_lr") or (options.get("min_lr_rate") or 0) * settings.get("initial_lr", 0)
    warmup = 0 if style == "constant" else ceil(warmup * total) if warmup < 1 else int(warmup)
    if options.get("num_cycles", 0.5) != 0.5:
        style += " with other cycles"
    return Schedule(_STYLES.get(style, style), warmup, total, float(least))


def scheduled_step(run: Training) -> int | None:
    """Where the Trainer's own scheduler stands, if that was saved."""
    with if_usable(LookupError, TypeError):
        if isinstance(path := run.files[TRANSFORMERS][SCHEDULER], str):
            saved = torchzip.read(path)
            # ReduceLROnPlateau counts evaluations.
            return (
                saved["last_epoch"] if type(saved["last_epoch"]) is int and "patience" not in saved else None
            )
    return None


def out_of_step(run: Training) -> list[str]:
    """A warning if the Trainer's own files cannot be of this run's step."""
    files = run.files.get(TRANSFORMERS, {})
    steps = {SCHEDULER: scheduled_step(run), STATE: run.iteration}
    if run.iteration > run.step and _may_skip_steps(files):
        del steps[STATE]
    return [
        f"the optimizer is at step {run.step}, but {files[name]!s} is at step {step}. They may be from different saves"
        for name, step in steps.items()
        if name in files and step not in (None, run.step)
    ]


def _may_skip_steps(files: Mapping[str, str | bytes]) -> bool:
    """A step is skipped when float16 overflows, and DeepSpeed has that setting in a config of its own."""
    stated = _arguments(files.get(ARGUMENTS))
    return bool(stated.get("fp16", True) or stated.get("deepspeed", True) or "scaler.pt" in files)


def made(groups: Sequence[Settings], root: str) -> bool:
    """Whether its arguments in `root` show that these groups are the ones that it makes."""
    stated = _arguments(storage.join(root, ARGUMENTS))
    with suppress(LookupError, TypeError, ValueError):
        own = [(stated["learning_rate"], decay) for decay in (stated["weight_decay"], 0)]
        return own == [(peak(one), one["weight_decay"]) for one in groups]
    return False
