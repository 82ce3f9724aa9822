"""The groups and the small files of transformers' Trainer. optimum-neuron's has files of the same names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from neuronpar import storage
from neuronpar.errors import LayoutError, if_usable, listing
from neuronpar.formats import jsonfile, limits, torchzip
from neuronpar.formats.pickles import Record
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.optimizer import adam, modules, numbering
from neuronpar.layouts.training import Schedule, Settings, Training, names_in
from neuronpar.plan import Entry, Frame

TRANSFORMERS = "transformers"
STATE, SCHEDULER, ARGUMENTS = "trainer_state.json", "scheduler.pt", "training_args.bin"
REMADE = (STATE, SCHEDULER)  # the ones that it needs, which are made if they were not kept
_RANDOM = r"rng_state(_\d+)?\.pth"
_FILES = re.compile(rf"trainer_state\.json|scheduler\.pt|training_args\.bin|scaler\.pt|{_RANDOM}")
_STYLES = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}


def new_state(step: int = 0) -> dict[str, Any]:
    """The least that it resumes from. It only compares the batch size, and saves only the callbacks listed."""
    callbacks: dict[str, object] = {
        name: {"args": {}, "attributes": {}} for name in ("TrainerControl", "EarlyStoppingCallback")
    }
    intervals = {f"{what}_steps": 500 for what in ("logging", "eval", "save")}
    return {"global_step": step, **intervals, "train_batch_size": 0, "stateful_callbacks": callbacks}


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
        arguments = torchzip.read(files[ARGUMENTS])
        stated = arguments.state if isinstance(arguments, Record) else {}
        run = replace(run, schedule=_schedule(stated, int(state["max_steps"]), run.usual))
        replicas = run.replicas or sum(bool(re.fullmatch(_RANDOM, name)) for name in files)  # one for each
        batch = int(stated["per_device_train_batch_size"]) * int(stated["gradient_accumulation_steps"])
        batch *= replicas * max(int(stated.get("_n_gpu", 1)), 1)
        if batch and run.samples is None:
            run = replace(run, samples=run.iteration * batch)
    return run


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
    with if_usable(LookupError, AttributeError, TypeError):
        if isinstance(path := files[ARGUMENTS], str):
            stated = torchzip.read(path).state
            return bool(stated["fp16"] or stated["deepspeed"] or "scaler.pt" in files)
    return True


def made(groups: Sequence[Settings], root: str) -> bool:
    """Whether its arguments in `root` show that these groups are the ones that it makes."""
    with if_usable(LookupError, AttributeError, TypeError, ValueError):
        stated = torchzip.read(storage.join(root, ARGUMENTS)).state
        own = [(stated["learning_rate"], decay) for decay in (stated["weight_decay"], 0)]
        return own == [(_peak(one), one["weight_decay"]) for one in groups]
    return False


def can_group(contents: Contents) -> bool:
    assert contents.training
    return contents.training.in_order or modules.in_order(contents.model, False) is not None


def parts(root: str) -> list[str]:
    return list(filter(_FILES.fullmatch, storage.listdir(root)))


def groups(contents: Contents, fused: bool) -> adam.Regrouped:
    """Those that it makes. Where the model's order is not known here, the source's own serve."""
    model, run = contents.model, contents.training
    assert run
    if not can_group(contents):
        raise LayoutError(
            f"torch's optimizers go by the order of the parameters, and {modules.why_no_order(model)}"
        )
    ordered = modules.in_order(model, fused)
    if ordered is None:
        return adam.regrouped(run, own_groups(contents, fused), "the Trainer")
    own = set(names_in(ordered))
    others = [name for name in run.names if name in model.extras and name not in own]
    first, last = modules.added(model, others)
    entries = [contents.entries(tensor)[0] for tensor in (*first, *ordered, *last) if run.trains(tensor)]
    # It spares a LayerNorm of any name, which shows only in the group that the source has it in.
    vectors = (
        group.names
        for group in run.groups
        if all(len(model.shapes.get(name, ())) < 2 for name in group.names)
    )
    norms = {name for names in vectors for name in names if name not in own and name.endswith(".weight")}
    found = adam.regrouped(run, numbering.split(entries, numbering.TRAINER, norms), "the Trainer")
    parts = [*dict.fromkeys(name.rpartition(".")[0] or name for name in others)]
    warning = (
        f"transformers' own class does not have {listing(parts)}. They are in the order that the source's optimizer "
        "has, so if the model makes them in another, resume with neuronpar.load_into and not with the Trainer"
    )
    return found._replace(warnings=[*found.warnings, warning]) if parts[1:] else found


def own_groups(contents: Contents, fused: bool) -> list[list[Entry]]:
    """The source's groups, of the tensors that transformers has in memory."""
    assert contents.training
    every = modules.tensors(contents.model, fused, tied=False)
    starting = {tensor.pieces[0].name: contents.entries(tensor)[0] for tensor in every}
    return [
        [starting[name] for name in group.names if name in starting] for group in contents.training.groups
    ]


def files(run: Training, settings: Sequence[Settings], trainer: str = TRANSFORMERS) -> dict[str, Frame]:
    """Those that this trainer left, if they were kept, and otherwise the two that it needs."""
    kept = {name: one for name, one in run.files.get(trainer, {}).items() if _FILES.fullmatch(name)}
    if list(map(_peak, settings)) != [_peak(group.settings) for group in run.groups]:  # it has each group's
        kept.pop(SCHEDULER, None)
    scheduler = {**scheduler_state(run, settings), "lr_lambdas": [None] * len(settings)}
    made = {STATE: Frame(jsonfile.dumps(new_state(run.iteration))), SCHEDULER: torchzip.frame(scheduler)}
    return made | {name: Frame(content(one)) for name, one in kept.items()}


def _peak(settings: Settings) -> float:
    """The rate that a scheduler's factors apply to."""
    return float(settings.get("initial_lr", settings["lr"]))


def content(file: str | bytes) -> bytes:
    return file if isinstance(file, bytes) else storage.read_bytes(file, limits.PICKLE_BYTES)


def scheduler_state(run: Training, settings: Sequence[Settings]) -> dict[str, Any]:
    """Where one of torch's schedulers stands."""
    return {
        "base_lrs": list(map(_peak, settings)),
        "last_epoch": run.iteration,
        "_step_count": run.iteration + 1,
        "_last_lr": [one["lr"] for one in settings],
    }


def notes(run: Training, trainer: str = TRANSFORMERS) -> list[str]:
    """What the new job must be told."""
    decay = (
        "the source adds weight decay to the gradient, as Adam does; with AdamW the run will leave its curve"
    )
    return [*_on_schedule(run, trainer), *([decay] if run.decays_gradient else [])]


def _on_schedule(run: Training, trainer: str) -> list[str]:
    """The arguments that go on with it, and what does not go on."""
    if STATE in run.files.get(trainer, {}):
        return [
            "the trainer's own files are restored, so resume with the run's arguments but for any parallel sizes that "
            "changed. Keep its global batch size, which must divide over the data-parallel replicas"
        ]
    usual = run.usual
    stated = {"learning_rate": usual.get("max_lr") or _peak(usual)}
    if schedule := run.schedule:
        stated |= {**_style(schedule), "warmup_steps": schedule.warmup, "max_steps": schedule.total}
    flags = ", ".join(f"{name}={value!r}" for name, value in stated.items())
    batch = f", and a global batch of {run.samples // run.iteration}" if run.samples and run.iteration else ""
    shape = "" if schedule else "; the shape of its schedule is not known here"
    return [
        f"the run is at step {run.iteration}. To keep its schedule, give the training arguments {flags}{batch}{shape}",
        f"random-number streams and the order of the data are not carried, and {STATE} has 500 for the intervals of "
        "logging, evaluation and saving",
    ]


def _style(schedule: Schedule) -> dict[str, Any]:
    if schedule.min_lr and schedule.style in ("cosine", "linear"):
        cosine = schedule.style == "cosine"
        return {
            "lr_scheduler_type": "cosine_with_min_lr" if cosine else "polynomial",
            "lr_scheduler_kwargs": {"min_lr" if cosine else "lr_end": schedule.min_lr},
        }
    return {"lr_scheduler_type": "constant_with_warmup" if schedule.style == "constant" else schedule.style}
