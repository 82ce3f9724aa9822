"""Writing the universal form. ZeRO's own files would suit only one world size and one grouping of parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from neuronpar import dtypes
from neuronpar.errors import LayoutError, listing
from neuronpar.formats import pickles, torchzip
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.deepspeed import folder
from neuronpar.layouts.deepspeed.model_states import clients
from neuronpar.layouts.disk import Output
from neuronpar.layouts.in_memory import on_renaming
from neuronpar.layouts.optimizer import adam, trainer
from neuronpar.layouts.training import ESSENTIAL, Settings, Training
from neuronpar.models import Model
from neuronpar.models.companions import MOMENTS
from neuronpar.models.roles import is_learned
from neuronpar.plan import Entry, Frame

_WIDENED = (dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.FLOAT16)
_LONGEST_NAME = 255  # bytes, in a file system
_MEMBERS = "param_group_param_names"
_HOW = (
    'to load it, add "checkpoint": {"load_universal": true} to the DeepSpeed config and call '
    "engine.load_checkpoint(FOLDER, load_module_only=True). Frozen parameters keep the values that the job starts with"
)
_RESUME = (
    'to resume, add "checkpoint": {"load_universal": true} to the DeepSpeed config, and call '
    "engine.load_checkpoint(FOLDER) or give the Trainer resume_from_checkpoint"
)
_STAGE_3 = "for stage 3 on DeepSpeed before 0.20.4, write it with --zero-stage 3"


def output(model: Model, entries: Sequence[Entry], stage: int) -> Output:
    masters = _masters(entries)
    # For a load that asks for an optimizer too. With a group for each parameter, it fits any job's groups.
    optimizer = _optimizer([{} for _ in masters], 0)
    optimizer[_MEMBERS] = [[entry.name] for entry in masters]
    return _output(model, entries, masters, stage, 0, {"optimizer_state.pt": optimizer}, {}, _HOW)


def trained(contents: Contents, entries: Sequence[Entry], stage: int, groups: int | None) -> Output:
    """With a torch scheduler, the job must have as many groups as are written."""
    run = contents.training
    assert run
    masters = _masters(entries)
    settings, members, notes = _groups(run, masters, groups)
    every = [{**one, "params": [] if index else [0]} for index, one in enumerate(settings)]
    optimizer = _optimizer(every, torchzip.Scalar(run.step))
    if members:
        optimizer[_MEMBERS] = members
    files: dict[str, object] = {"optimizer_state.pt": optimizer}
    for entry in filter(run.trains, masters):
        files |= {
            f"{entry.name}/{kind}.pt": {"param": adam.in_float32(contents, kind, entry)} for kind in MOMENTS
        }
        if stage != 3:  # DeepSpeed 0.20.4 refuses a folder that has the step in both places
            files[f"{entry.name}/step.pt"] = torchzip.Scalar(run.step)
    if stage != 3:
        del optimizer["optimizer_state_dict"]
    # The first is of DeepSpeed's own schedulers, and the others are of torch's.
    position = {
        "last_batch_iteration": run.iteration - 1,
        "last_epoch": run.iteration,
        "lr_lambdas": [None] * len(every),
    }
    states = {"lr_scheduler": position, **({"global_samples": run.samples} if run.samples else {})}
    states |= clients(run.facts.get(folder.CLIENT, {}))
    found = _output(contents.model, entries, masters, stage, run.iteration, files, states, _RESUME)
    sources = [adam.complete(group.settings) for group in run.groups]
    lagging = f"{listing(run.lagging, 4)} took fewer than {run.step} steps, but DeepSpeed has one count"
    return replace(
        found,
        files={**trainer.files(run, (sources * len(every))[: len(every)]), **found.files},
        notes=[*found.notes, *notes, *trainer.notes(run)],
        warnings=[*found.warnings, *([lagging] if run.lagging else [])],
    )


def _groups(
    run: Training, masters: Sequence[Entry], count: int | None
) -> tuple[list[Settings], list[list[str]], list[str]]:
    """Each group's settings and members, and notes.

    Groups that name no members fit any job with as many, but can state only the settings that all of them share. A
    rate cannot be left to the job, whose scheduler is at its start, so groups that differ in it are the source's.
    """
    groups = [group for group in run.groups if group.names] or run.groups
    own = [adam.complete(group.settings) for group in groups]
    values = {key: [*dict.fromkeys(one[key] for one in own)] for key in (*ESSENTIAL, "initial_lr")}
    if (values["lr"][1:] or values["initial_lr"][1:]) and not count:
        kept = [{*group.names} for group in groups]
        members = [[entry.name for entry in masters if entry.pieces[0].name in names] for names in kept]
        note = f"the source's {len(own)} groups differ in their rates, so the job must have the same groups"
        return [{key: one[key] for key in values} for one in own], members, [note]
    count = count or len(own)
    notes = [
        f"it fits an optimizer of {count} group{'s' if count > 1 else ''}; for another number, give --groups"
    ]
    if apart := [f"{key} {listing(values[key])}" for key in ESSENTIAL if values[key][1:]]:
        notes.append(
            f"the job's groups keep their own settings where the source's differ: {'; '.join(apart)}"
        )
    return [{key: every[0] for key, every in values.items() if not every[1:]}] * count, [], notes


def _output(
    model: Model,
    entries: Sequence[Entry],
    masters: Sequence[Entry],
    stage: int,
    iteration: int,
    optimizer: Mapping[str, object],
    position: Mapping[str, object],
    how: str,
) -> Output:
    """`optimizer` has what the files beside the masters hold, and `position` more for the model states."""
    tag = f"{folder.TAG}{iteration}"
    saved = {f"{entry.name}/fp32.pt": {"param": entry._replace(dtype=dtypes.FLOAT32)} for entry in masters}
    files = {
        f"{tag}/{folder.UNIVERSAL}/{name}": torchzip.frame(one)
        for name, one in {**saved, **optimizer}.items()
    }
    states = {
        "module": {entry.name: entry for entry in entries if _may_be_buffer(entry, model)},
        "param_shapes": [{entry.name: pickles.size(entry.shape) for entry in masters}],
        "dp_world_size": 1,
        "mp_world_size": 1,
        "global_steps": iteration,
        "skipped_steps": 0,
        "lr_scheduler": None,
        **position,
    }
    # One file cannot have both names: DeepSpeed 0.20.4 takes either, and refuses a folder with the two.
    name = folder.RANK_MODEL_STATES.format(0) if stage == 3 else folder.MODEL_STATES
    files[f"{tag}/{name}"] = torchzip.frame(states)
    files[folder.LATEST_UNIVERSAL] = Frame(tag.encode())
    notes, warnings = on_renaming(model)
    notes = [how, *([] if stage == 3 else [_STAGE_3]), *notes]
    if any(entry.dtype is not dtypes.FLOAT32 for entry in masters):
        notes.append("the weights are widened to float32, the type of DeepSpeed's masters")
    return Output(files, [folder.LATEST_UNIVERSAL], notes=notes, warnings=warnings)


def _masters(entries: Sequence[Entry]) -> list[Entry]:
    floats = [entry for entry in entries if entry.dtype.castable or entry.name.endswith(".weight")]
    _require_fit(floats)
    return floats


def _require_fit(entries: Sequence[Entry]) -> None:
    if not entries:
        raise LayoutError("the model has no floating-point tensor for DeepSpeed to train")
    if other := [f"{entry.name} ({entry.dtype})" for entry in entries if entry.dtype not in _WIDENED]:
        raise LayoutError(
            f"DeepSpeed's masters are float32, which cannot stand for {listing(other, 3)}. Unless they are packed, "
            "cast them with --dtype fp32"
        )
    if odd := [entry.name for entry in entries if not _names_a_folder(entry.name)]:
        raise LayoutError(f"DeepSpeed names a folder after each parameter, which {listing(odd, 3)} cannot do")


def _names_a_folder(name: str) -> bool:
    plain = name.isprintable() and not any(part in name for part in ("/", "\\", "::"))
    return plain and name not in ("", ".", "..", "optimizer_state.pt") and len(name.encode()) <= _LONGEST_NAME


def _may_be_buffer(entry: Entry, model: Model) -> bool:
    """DeepSpeed takes buffers from `module`. With no table to tell them from parameters, a tensor is in both places."""
    if param := model.params.get(entry.pieces[0].name):
        return not is_learned(param.role)
    return not entry.dtype.castable or not (entry.name.endswith(".weight") or ".experts." in entry.name)


def _optimizer(groups: list[dict[str, object]], step: object) -> dict[str, object]:
    return {
        "ds_version": "0.20.0",
        "param_groups": groups,
        "optimizer_state_dict": {"state": {0: {"step": step}}, "param_groups": groups[:1]},
    }
