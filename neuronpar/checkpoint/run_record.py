"""What a trainer's checkpoint has no place for of another's run, kept beside it so that the way back restores it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.dtypes import FLOAT32
from neuronpar.errors import CheckpointError, if_usable, listing
from neuronpar.formats import jsonfile, safetensors
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.optimizer import adam
from neuronpar.layouts.training import ESSENTIAL, Group, Schedule, Training
from neuronpar.models import Model
from neuronpar.models.companions import MASTER, STATES
from neuronpar.plan import Entry, Frame, held_whole

FOLDER = "neuronpar_run"
RECORD = f"{FOLDER}/run.json"
# Among a run's kept files, the one that has `extra=`.
OURS, OUR_FILE = "neuronpar", "extra.pt"
EXTRA = f"{FOLDER}/{OURS}/{OUR_FILE}"
_EXTRAS = f"{FOLDER}/extras.safetensors"
_VERSION = 1


def states_of(contents: Contents, extras: Sequence[Entry], keeps_masters: bool) -> list[Entry]:
    """With `keeps_masters`, a float32 tensor that is cast to 16 bits is its own master, like the layout's weights."""
    if not extras:
        return []
    wide = {piece.name for one in contents.held if one.view.dtype is FLOAT32 for piece in one.pieces}
    narrowed = {one.name for one in extras if keeps_masters and one.name in wide and one.dtype.size == 2}
    return [
        contents.state(kind, one)
        for one in extras
        for kind in STATES
        if contents.has_state(kind, one) or (kind == MASTER and one.name in narrowed)
    ]


def frames(run: Training, model: Model, extras: Sequence[Entry]) -> dict[str, Frame]:
    """`extras` is the state of the tensors that the layout has no place for."""
    record = {
        "format_version": _VERSION,
        **{
            key: getattr(run, key)
            for key in ("step", "iteration", "samples", "replicas", "rounded_to", "in_order")
        },
        "schedule": run.schedule and run.schedule._asdict(),
        "fused_experts": model.spelling.fused_experts,
        "extras": bool(extras),
        "facts": run.facts,
        "steps": run.steps,
        "groups": [{**settings, "params": names} for settings, names in run.groups],
    }
    return {RECORD: Frame(jsonfile.dumps(record)), **({_EXTRAS: safetensors.frame(extras)} if extras else {})}


def kept_files(run: Training) -> dict[str, str | bytes]:
    return {
        f"{FOLDER}/{trainer}/{name}": one for trainer, own in run.files.items() for name, one in own.items()
    }


def restored(found: Trained, root: str, model: Model) -> Trained:
    """A run that went on in this folder has saved later steps, of which the record says nothing."""
    run, held = found
    if not storage.exists(path := storage.join(root, RECORD)):
        return _without_record(run, root), held
    record = jsonfile.read(path)
    if (version := record.get("format_version")) != _VERSION:
        raise CheckpointError(
            f"{path} has format_version {version!r}, and this neuronpar reads {_VERSION}; upgrade it"
        )
    try:
        # The tensors that the layout has may have taken fewer steps than a head beside them.
        own_step = max((record["steps"].get(name, record["step"]) for name in _stepped(run)), default=0)
        if run.step not in (record["step"], own_step):
            return _without_record(run, root), held
        own, run = run, _as_recorded(run, record, path)
        if (unknown := run.names - model.shapes.keys()) and own.names - run.names:
            raise LookupError(f"the model has no {listing(sorted(unknown), 4)}")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged ({error!r}); without it, the trainer's own files are read"
        ) from None
    files: dict[str, dict[str, str]] = {}
    for trainer, _, name in (one.partition("/") for one in storage.walk(storage.join(root, FOLDER))):
        if name:
            files.setdefault(trainer, {})[name] = storage.join(root, FOLDER, trainer, name)
    path = storage.join(root, _EXTRAS)
    extras = safetensors.read(path) if record.get("extras") or storage.exists(path) else {}
    run = replace(run, files=files, doubts=[*run.doubts, *_edited(own, run, root)])
    return run, [*held, *(held_whole(*one) for one in extras.items())]


def _stepped(run: Training) -> list[str]:
    return [name for name in run.names if run.steps.get(name, run.step)]


def _without_record(run: Training, root: str) -> Training:
    if not storage.exists(path := storage.join(root, _EXTRAS)):
        return run
    names = dict.fromkeys(name.rpartition(":")[0] for name in safetensors.read(path))
    doubt = (
        f"the optimizer's state of {listing(names, 4)} is left out. It is in {path}, which is used only with a "
        f"{RECORD} at the checkpoint's step, {run.step}"
    )
    return replace(run, doubts=[*run.doubts, doubt])


def _edited(own: Training, recorded: Training, root: str) -> list[str]:
    """A layout may regroup the weights, and leave out a setting or their decay, but it makes up no values."""
    changes = []
    for key in ESSENTIAL:
        values = [group.settings[key] for group in recorded.groups]
        written = [*values, 0, *([] if len(set(values)) == 1 else [adam.DEFAULTS.get(key)])]
        if new := [one.settings[key] for one in own.groups if one.names and one.settings[key] not in written]:
            changes.append(f"{key} {new[0]} against {values[0]}")
    warning = (
        f"the optimizer in {root} has other settings than {RECORD} recorded: {', '.join(changes)}. The recorded ones "
        "are used, so make the change there too"
    )
    return [warning] if changes else []


def _as_recorded(run: Training, record: dict[str, Any], path: str) -> Training:
    schedule, samples, replicas = record["schedule"], record["samples"], run.replicas or record["replicas"]
    return replace(
        run,
        groups=[
            Group(adam.settings(group, path), list(map(str, group["params"]))) for group in record["groups"]
        ],
        step=int(record["step"]),
        iteration=int(record["iteration"]),
        steps={name: int(step) for name, step in record["steps"].items()},
        in_order=bool(record["in_order"]),
        samples=samples and int(samples),
        replicas=replicas and int(replicas),
        schedule=schedule
        and Schedule(
            str(schedule["style"]), int(schedule["warmup"]), int(schedule["total"]), float(schedule["min_lr"])
        ),
        rounded_to=record["rounded_to"] if record["rounded_to"] in ("bfloat16", "float16") else None,
        facts={trainer: dict(own) for trainer, own in record["facts"].items()},
        warnings=(),
    )


def spelled(model: Model, root: str) -> Model:
    """With its experts apart again, if they were fused only for the Trainer to resume from."""
    with if_usable():
        if (
            model.spelling.fused_experts
            and jsonfile.read(storage.join(root, RECORD)).get("fused_experts") is False
        ):
            return model.having(spelling=model.spelling._replace(fused_experts=False))
    return model


def iteration_in(root: str) -> int | None:
    with if_usable():
        iteration = jsonfile.read(storage.join(root, RECORD)).get("iteration")
        return iteration if type(iteration) is int else None
    return None


def parts(root: str) -> list[str]:
    return [f"{FOLDER}/{name}" for name in storage.walk(storage.join(root, FOLDER))]
