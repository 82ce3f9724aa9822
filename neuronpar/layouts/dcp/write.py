"""Writing a distributed checkpoint. Loading cuts its tensors anew, so it suits any number of ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from neuronpar.formats import distcp, jsonfile
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.dcp import chunks, folder, torchtitan
from neuronpar.layouts.dcp.chunks import Files, Holders
from neuronpar.layouts.disk import Output
from neuronpar.layouts.in_memory import on_renaming
from neuronpar.layouts.optimizer import adam, trainer, trainer_files
from neuronpar.layouts.training import Settings
from neuronpar.models import Model
from neuronpar.plan import Entry, Frame

Path = tuple[str | int, ...]


def for_transformers(model: Model, entries: Sequence[Entry]) -> Output:
    """The Trainer looks in a subfolder. A second index, at the top, lets `dcp.load` take the folder itself."""
    weights = _weights(entries)
    dealt = _dealt(weights, {})
    inner = f"{folder.TRAINER}/{folder.INDEX}"
    files = _frames(_within(folder.TRAINER, dealt), weights)
    files[inner] = _frames(dealt, weights)[folder.INDEX]
    files[trainer_files.STATE] = Frame(jsonfile.dumps(trainer.new_state()))
    note = (
        "load it with dcp.load({'model': state}, checkpoint_id=FOLDER), or as the Trainer's resume_from_checkpoint. "
        "The Trainer takes its logging, evaluation and saving intervals from trainer_state.json, where each is 500"
    )
    notes, warnings = on_renaming(model)
    return Output(files, [inner, folder.INDEX], notes=[note, *notes], warnings=warnings)


def trained_for_transformers(contents: Contents, entries: Sequence[Entry], fused: bool) -> Output:
    """The Trainer's index has the Trainer's groups, and the one at the top has the source's."""
    run = contents.training
    assert run
    own = adam.regrouped(run, list(filter(None, trainer.own_groups(contents, fused))), "torch").groups
    groups, warnings = trainer.groups(contents, fused) if trainer.can_group(contents) else (own, [])
    weights = _weights(entries)
    state: dict[Path, Any] = {
        ("optimizer", "state", entry.name, key): value
        for _, members in own
        for entry in members
        for key, value in adam.state_of(contents, entry).items()
    }
    parts = {
        folder.TRAINER: (_dealt(weights, contents.holders), weights),
        folder.OPTIMIZER: (_dealt(state, contents.holders), state | _groups(groups)),
    }
    every = {name: one for top, (dealt, _) in parts.items() for name, one in _within(top, dealt).items()}
    loops: dict[Path, Any] = {
        tuple(key.split(".")): one for key, one in run.facts.get(folder.LOOP, {}).items()
    }
    files = _frames(every, loops | weights | state | _groups(own))
    for top, (dealt, items) in parts.items():
        inner = _frames(dealt, items)
        files |= {f"{top}/{name}": frame for name, frame in inner.items() if name not in dealt}
    files |= trainer.files(run, [settings for settings, _ in groups])
    note = (
        "resume with the Trainer's resume_from_checkpoint under FSDP, with neuronpar.load_into(model, FOLDER, "
        "optimizer=optimizer), or with dcp.load({'model': ..., 'optimizer': ...}, checkpoint_id=FOLDER) for an "
        f"optimizer of {len(own)} group{'s' if own[1:] else ''} like the source's. Use these two keys, "
        "whatever the source had"
    )
    notes, renamed = on_renaming(contents.model)
    return Output(
        files,
        [*(f"{top}/{folder.INDEX}" for top in reversed(parts)), folder.INDEX],
        notes=[note, *trainer.notes(run), *notes],
        warnings=[*warnings, *renamed],
    )


def for_torchtitan(model: Model, entries: Sequence[Entry], release: str) -> Output:
    items = _titans_weights(model, entries, release)
    note = (
        "give the folder to torchtitan as the checkpoint's initial_load_path. It takes head counts and rotary "
        "settings from its own model flavor, which must agree with the config"
    )
    return Output(_frames(_dealt(items, {}), items), [folder.INDEX], notes=[note])


def trained_for_torchtitan(contents: Contents, entries: Sequence[Entry], release: str) -> Output:
    """It has settings for each parameter, and so no groups to change."""
    run = contents.training
    assert run
    items, changed = _titans_weights(contents.model, entries, release), []
    for entry in {entry.pieces[0].name: entry for entry in reversed(entries) if run.trains(entry)}.values():
        settings, others = run.settings_for([entry])
        changed += others
        for part, values in (
            ("state", adam.state_of(contents, entry)),
            ("param_groups", adam.complete(settings)),
        ):
            items.update(
                (("optimizer", f"{part}.{entry.name}.{key}"), value) for key, value in values.items()
            )
    position = {**trainer.scheduler_state(run, [run.usual]), "lr_lambdas": [None]}
    position |= {"_is_initial": False, "_get_lr_called_within_step": False}
    facts = {f"lr_scheduler.{key}": value for key, value in position.items()}
    facts |= {"train_state.step": run.iteration, "train_state.ntokens_seen": 0}
    items.update(
        (tuple(key.split(".", 1)), one)
        for key, one in {**facts, **run.facts.get(torchtitan.TRAINER, {})}.items()
    )
    note = (
        f"put the folder into torchtitan's checkpoint folder as step-{run.iteration}, and exclude the dataloader from "
        "loading, as its position is not carried. The model flavor must agree with the config"
    )
    warnings = adam.changed_group(run, changed, "torchtitan")
    return Output(
        _frames(_dealt(items, contents.holders), items), [folder.INDEX], notes=[note], warnings=warnings
    )


def _weights(entries: Sequence[Entry]) -> dict[Path, Any]:
    return {("model", entry.name): entry for entry in entries}


def _titans_weights(model: Model, entries: Sequence[Entry], release: str) -> dict[Path, Any]:
    return {(entry.name,): entry for entry in (*entries, *torchtitan.zero_biases(model, release))}


def _groups(groups: Sequence[tuple[Settings, Sequence[Entry]]]) -> dict[Path, Any]:
    return {
        ("optimizer", "param_groups", index, key): value
        for index, (settings, entries) in enumerate(groups)
        for key, value in {**settings, "params": [entry.name for entry in entries]}.items()
    }


def _key(path: Path) -> str:
    return ".".join(map(str, path))


def _within(top: str, files: Files) -> Files:
    return {f"{top}/{name}": own for name, own in files.items()}


def _frames(files: Files, items: Mapping[Path, object]) -> dict[str, Frame]:
    """The items that are no `Entry` get a file of their own, so that two indexes can share the others."""
    objects = {_key(path): value for path, value in items.items() if not isinstance(value, Entry)}
    every = {chunks.OBJECTS: [], **files} if objects else files
    return distcp.frames(every, objects, paths={_key(path): path for path in items})


def _dealt(items: Mapping[Path, object], holders: Holders) -> Files:
    return chunks.dealt({_key(path): one for path, one in items.items() if isinstance(one, Entry)}, holders)
