"""What is written for transformers' Trainer and for optimum-neuron's: groups, small files and advice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from neuronpar.errors import LayoutError, listing
from neuronpar.formats import jsonfile, torchzip
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.optimizer import adam, modules, numbering
from neuronpar.layouts.optimizer.trainer_files import FILES, SCHEDULER, STATE, TRANSFORMERS, content
from neuronpar.layouts.training import Schedule, Settings, Training, names_in, peak
from neuronpar.plan import Entry, Frame


def new_state(step: int = 0) -> dict[str, Any]:
    """The least that it resumes from. It only compares the batch size, and saves only the callbacks listed."""
    callbacks: dict[str, object] = {
        name: {"args": {}, "attributes": {}} for name in ("TrainerControl", "EarlyStoppingCallback")
    }
    intervals = {f"{what}_steps": 500 for what in ("logging", "eval", "save")}
    return {"global_step": step, **intervals, "train_batch_size": 0, "stateful_callbacks": callbacks}


def can_group(contents: Contents) -> bool:
    assert contents.training
    return contents.training.in_order or modules.in_order(contents.model, False) is not None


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
    kept = {name: one for name, one in run.files.get(trainer, {}).items() if FILES.fullmatch(name)}
    if list(map(peak, settings)) != [peak(group.settings) for group in run.groups]:  # it has each group's
        kept.pop(SCHEDULER, None)
    scheduler = {**scheduler_state(run, settings), "lr_lambdas": [None] * len(settings)}
    made = {STATE: Frame(jsonfile.dumps(new_state(run.iteration))), SCHEDULER: torchzip.frame(scheduler)}
    return made | {name: Frame(content(one)) for name, one in kept.items()}


def scheduler_state(run: Training, settings: Sequence[Settings]) -> dict[str, Any]:
    """Where one of torch's schedulers stands."""
    return {
        "base_lrs": list(map(peak, settings)),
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
    stated = {"learning_rate": usual.get("max_lr") or peak(usual)}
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
